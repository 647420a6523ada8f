"""The controller on Kubernetes: it watches pods and sets the replicas of Deployments."""
