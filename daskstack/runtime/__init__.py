"""What ML jobs use. Needs only Dask and, from outside a cluster, kr8s; never Pulumi's SDK."""
