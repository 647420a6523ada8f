# A cluster that exists, with node pools named cpu, highmem and gpu. KUBECONFIG says which cluster.
extends: models.yaml
target: kubernetes
kubernetes: {namespace: dask-staging}

groups:
  cpu: {max: 10}
