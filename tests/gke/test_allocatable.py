import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskstack.plan.gke import catalog
from daskstack.plan.gke.allocatable import allocatable_disk, allocatable_memory, allocatable_millicores
from daskstack.protocol.quantities import GIB

# Real nodes, as (vCPUs, nominal GiB, allocatable millicores, allocatable GiB). The first is the example in
# Google's "Plan node sizes", and the rest are from 2i2c-org/infrastructure.
OBSERVED = {
    "n2-standard-4": (4, 16, 3920, 12.873),
    "n1-standard-2": (2, 7.5, 1930, 5.479),
    "n1-standard-8": (8, 30, 7910, 25.885),
    "n2-highmem-4": (4, 32, 3920, 27.734),
    "n2-standard-16": (16, 64, 15890, 57.259),
    "n2-highmem-16": (16, 128, 15890, 116.545),
    "n2-highmem-32": (32, 256, 31850, 240.079),
}


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("name", OBSERVED)
def test_allocatable_is_never_above_what_real_nodes_had_nor_far_below(name, streaming):
    vcpus, nominal, millicores, gib = OBSERVED[name]
    machine = catalog.find_machine(name)
    assert (machine.vcpus, machine.memory) == (vcpus, nominal * GIB)
    assert allocatable_millicores(machine.vcpus) == millicores
    assert 0.97 * gib <= allocatable_memory(machine.memory, image_streaming=streaming) / GIB <= gib


def test_the_disk_is_not_above_that_of_googles_example_nor_far_below():
    assert 0.97 * 47_060_071_478 <= allocatable_disk(100 * GIB) <= 47_060_071_478


def test_a_shared_core_leaves_940_millicores():
    machine = catalog.find_machine("e2-medium")
    assert allocatable_millicores(machine.vcpus, shared=machine.shares_cores) == 940


@given(st.integers(GIB, 12000 * GIB), st.integers(0, 100 * GIB), st.booleans())
def test_more_memory_never_leaves_less(nominal, more, streaming):
    less, greater = (
        allocatable_memory(size, image_streaming=streaming) for size in (nominal, nominal + more)
    )
    assert 0 < less <= greater < nominal + more


def test_every_built_in_gpu_is_in_the_gpu_table():
    built_in = {machine.gpu for machine in catalog.machines().values()} - {None}
    assert built_in == {name for name, gpu in catalog.gpus().items() if not gpu.n1_limits}


@given(st.from_regex(r"([a-z0-9]{1,3}-)?custom-[0-9]{1,5}-[0-9]{1,9}(-ext)?", fullmatch=True))
def test_a_custom_name_gives_its_own_shape_or_nothing(name):
    machine, fault = catalog.find_machine(name), catalog.custom_fault(name)
    if machine:
        assert f"custom-{machine.vcpus}-{machine.memory // 2**20}" in name
    else:
        assert fault is None
