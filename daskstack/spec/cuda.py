"""The options of `dask cuda worker`. Sizes are those of each GPU."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import BeforeValidator

from daskstack.protocol.quantities import MIB
from daskstack.spec.base import Conflict, Section
from daskstack.spec.values import as_text, number_or_size


def _device_memory(value: object) -> float:
    amount = number_or_size(text := as_text(value))
    if not (0 < amount <= 1 or MIB <= amount < 2**50):
        raise ValueError(
            f"{text!r:.60} is neither a share of a GPU's memory, like 0.8, nor a size, like 20Gi."
        )
    return amount


# Up to 1, a share of the GPU's memory. Above, bytes.
DeviceMemory = Annotated[float, BeforeValidator(_device_memory)]


class CudaSpec(Section):
    rmm_managed_memory: bool = False
    rmm_async: bool = False
    rmm_pool_size: DeviceMemory | None = None
    rmm_maximum_pool_size: DeviceMemory | None = None
    device_memory_limit: DeviceMemory | None = None
    enable_cudf_spill: bool = False

    def conflicts(self) -> Iterator[Conflict]:
        if self.rmm_managed_memory and self.rmm_async:
            yield Conflict(("rmm_async",), "RMM has no asynchronous managed memory. Remove one of the two.")
        if self.rmm_maximum_pool_size and not self.rmm_pool_size:
            yield Conflict(("rmm_maximum_pool_size",), "this limits a pool. Give rmm_pool_size too.")
