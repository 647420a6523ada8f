"""Proves that a RAPIDS image computes on its GPU: a frame of 0 to 19, in two partitions, sums to 190."""

import daskstack


def total() -> int:
    """Runs on a worker, since the job's own pod has no GPU to build the frame on."""
    import cudf
    import dask_cudf

    frame = dask_cudf.from_cudf(cudf.DataFrame({"value": range(20)}), npartitions=2)
    # The scheduler has no GPU either, so it must never unpickle these partitions.
    return int(frame["value"].sum().compute(scheduler="synchronous"))


if __name__ == "__main__":
    with daskstack.connect() as client:
        result = client.submit(total, resources={"GPU": 1}).result()
    print(f"The sum is {result}.")
    raise SystemExit(0 if result == 190 else "It should be 190.")
