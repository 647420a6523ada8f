import pytest

from daskstack.plan.gke.catalog import find_machine
from daskstack.plan.gke.cost import estimate, instance_prices
from daskstack.plan.gke.quota import quotas
from tests.gke.stacks import plan_of, refusal_of, stack, warnings_of

N2, N2_SPOT, SYSTEM, FEE = 0.3885, 0.1842, 0.134, 0.10


def test_an_idle_stack_costs_one_system_node_and_the_fee():
    costs = estimate(plan_of(stack({"spot": True, "max_nodes": 20})))
    assert costs.total.rest_usd == pytest.approx(SYSTEM + FEE)
    assert costs.total.max_usd == pytest.approx(20 * N2_SPOT + 10 * SYSTEM + FEE)
    assert costs.models["model"].rest_usd == 0


def test_pools_pay_for_whole_nodes_and_models_for_their_share():
    costs = estimate(plan_of(stack({"max_nodes": 5}, {"per_node": 2, "min": 3, "max": 100})))
    scheduler = SYSTEM / 11
    assert (costs.pools["main"].rest_nodes, costs.pools["main"].rest_usd) == (2, 2 * N2)
    assert costs.models["model"].rest_usd == pytest.approx(1.5 * N2 + scheduler, abs=1e-3)
    assert costs.models["model"].max_usd == pytest.approx(5 * N2 + scheduler, abs=1e-3)


def test_a_worker_or_scheduler_costs_its_share_of_a_node():
    prices = instance_prices(plan_of(stack(group={"per_node": 2})))
    assert prices == pytest.approx({("model", "work"): N2 / 2, ("model", None): SYSTEM / 11})


def test_attached_gpus_add_to_the_machines_price():
    pool = {"machine": "n1-standard-8", "gpu": {"type": "nvidia-tesla-v100", "count": 2}}
    assert estimate(plan_of(stack(pool))).pools["main"].node_usd == pytest.approx(0.38 + 2 * 2.48)


def test_a_custom_machine_costs_a_little_more_than_its_listed_twin():
    assert find_machine("n2-custom-8-32768").usd == pytest.approx(1.05 * N2, rel=1e-3)


def test_the_budget_refuses_what_could_exceed_it():
    assert warnings_of(stack(gke={"max_hourly_usd": 5.33})) == []
    assert "costs $5.33 an hour, which is over $5.32. The pool 'main' takes" in refusal_of(
        stack(gke={"max_hourly_usd": 5.32})
    )


def test_a_missing_price_is_never_taken_as_zero():
    pool = {"machine": "a3-megagpu-8g"}
    assert estimate(plan_of(stack(pool))).total.max_usd is None
    assert "Set hourly_usd" in refusal_of(stack(pool, gke={"max_hourly_usd": 1000}))
    assert "$1001.44" in refusal_of(stack(pool | {"hourly_usd": 100}, gke={"max_hourly_usd": 1000}))


def test_quota_covers_full_pools_and_the_spare_node_of_an_upgrade():
    pools = {
        "main": {"machine": "n2-standard-8", "max_nodes": 4},
        "spot": {"machine": "g2-standard-24", "max_nodes": 2, "spot": True},
        "large": {"machine": "a3-highgpu-8g", "max_nodes": 1},
    }
    assert quotas(plan_of(stack(pools=pools)).pools.values()) == {
        "CPUS": 44,
        "CPUS_ALL_REGIONS": 44 + 40 + 48 + 208,
        "CPUS_PER_VM_FAMILY (A3)": 208,
        "GPUS_ALL_REGIONS": 12,
        "GPUS_PER_GPU_FAMILY (NVIDIA_H100)": 8,
        "N2_CPUS": 40,
        "PREEMPTIBLE_CPUS": 48,
        "PREEMPTIBLE_NVIDIA_L4_GPUS": 4,
    }
