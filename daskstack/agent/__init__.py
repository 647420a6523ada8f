"""Runs inside schedulers and workers: routing, demand and draining. Needs only Dask."""
