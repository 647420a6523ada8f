"""The only code in clients and tasks that uses Dask's private parts. `contract` lists them."""
