"""Logs and jobs on a cluster, through the user's own kubeconfig."""
