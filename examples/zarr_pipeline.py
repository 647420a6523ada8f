"""Reads a zarr store, transforms on `cpu`, infers on `gpu`, reduces on `highmem`, and writes zarr.

python zarr_pipeline.py ENV MODEL INPUT.zarr OUTPUT.zarr

The input has a variable `temperature`, in kelvin, with a dimension `time`. Workers must be able to
reach both stores, so on a cluster they belong in a bucket.
"""

import sys
from typing import Any

import numpy as np
import xarray as xr

import daskstack


@daskstack.on("gpu")
def frost_risk(celsius: Any) -> Any:
    """A model of one logistic unit. A real one would move the block to the device here, and back."""
    return 1 / (1 + np.exp(0.8 * celsius))


def main(env: str, model: str, source: str, destination: str) -> None:
    with daskstack.connect(env, model), daskstack.report() as report:
        celsius = xr.open_zarr(source, consolidated=False)["temperature"] - 273.15
        risk = xr.apply_ufunc(frost_risk, celsius, dask="parallelized", output_dtypes=[float])
        with daskstack.on("highmem"):
            worst = risk.max("time")
        worst.to_dataset(name="frost_risk").to_zarr(destination, mode="w", consolidated=False)
    print(report)


if __name__ == "__main__":
    main(*sys.argv[1:])
