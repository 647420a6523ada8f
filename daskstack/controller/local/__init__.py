"""The controller on one machine: it starts processes where it would set replicas."""
