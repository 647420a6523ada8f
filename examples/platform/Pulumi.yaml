name: ml-platform
description: A GKE cluster and Dask models from daskstack's components, beside a bucket
runtime: python
