"""The target `kubernetes`: Deployments in a cluster that exists."""
