"""The target `gke`: a cluster, its node pools, and models' access to Google Cloud."""
