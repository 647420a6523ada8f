"""Proves that a RAPIDS image computes on its GPU: a frame of 0 to 19, in two partitions, sums to 190."""

from distributed import worker_client

import daskstack


def total() -> int:
    """Runs on a worker, since the job's own pod has no GPU to build the frame on."""
    import cudf
    import dask_cudf

    frame = dask_cudf.from_cudf(cudf.DataFrame({"value": range(20)}), npartitions=2)
    # The scheduler unpickles this graph, which is why it has a GPU too.
    with worker_client() as client:
        return int(client.compute(frame["value"].sum()).result())


if __name__ == "__main__":
    with daskstack.connect() as client:
        # It asks for no GPU resource, which it would keep from the tasks that it waits for.
        result = client.submit(total).result()
    print(f"The sum is {result}.")
    raise SystemExit(0 if result == 190 else "It should be 190.")
