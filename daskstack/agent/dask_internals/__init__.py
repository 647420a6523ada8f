"""The only code in schedulers and workers that uses Dask's private parts. `contract` lists them."""
