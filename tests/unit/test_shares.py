"""A pool over time, with schedulers that do as they are told and a cluster that places pods in order."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, replace

import pytest

from daskstack.controller.sharing.shares import Shares
from daskstack.controller.sharing.tenants import Tenant
from daskstack.protocol.reports import SchedulerReport
from daskstack.protocol.scheduler_controller import Demand
from daskstack.protocol.shares import Allowance, Claim
from daskstack.protocol.units import NODE_COMING, UNSCHEDULABLE, Declaration, Instance, Shape, Trouble, Unit

REFUSED = Trouble("capacity", UNSCHEDULABLE, "0/1 nodes are available: 1 Insufficient nvidia.com/gpu.")
STEP = 2


@dataclass
class Model:
    need: int = 4
    gpus: int = 1
    share: float = 1
    idle: int = 0
    # The size of its reservation.
    reserves: int = 0
    # Workers with a task that does not end.
    stuck: int = 0
    # A scheduler of an earlier release makes no claim.
    is_old: bool = False


class World:
    def __init__(self, gpus, is_declared=True, trouble=REFUSED, **models):
        self.gpus, self.trouble, self.models, self.now = gpus, trouble, models, 0
        self._capacity = {"gpus": float(gpus)} if is_declared else {}
        self.shares, self._units, self._numbers = Shares(), {}, itertools.count()
        self.gpu_seconds, self.starts = Counter(), Counter()

    def play(self, seconds):
        for _ in range(seconds // STEP):
            self.now += STEP
            tenants = [self._tenant(name, model) for name, model in self.models.items()]
            self.shares.review(tenants, self.now)
            for name, model in self.models.items():
                self._scale(name, model)
            self._place()
        return self.workers

    @property
    def workers(self):
        return {name: sum(bool(one.node) for one in unit.instances) for name, unit in self._units.items()}

    def allowance(self, name):
        return self.shares.allowances([self._units[name]]).get("gpu")

    def _tenant(self, name, model):
        shape = Shape("gpu", gpus=model.gpus, pool="gpu", capacity=self._capacity, share=model.share)
        unit = self._units.setdefault(name, Unit(name, Declaration.of_group(name, shape)))
        reserved = model.reserves * (self.workers[name] >= model.reserves)
        wanted = model.need + model.idle
        claim = Claim(wanted, model.need, model.reserves - reserved, reserved, start_seconds=3)
        claims = {} if model.is_old else {"gpu": claim}
        demand = Demand({"gpu": wanted}, frozenset(), False, SchedulerReport("", 1, {}), claims=claims)
        return Tenant.of(unit, shape, demand)

    def _scale(self, name, model):
        unit, wanted = self._units[name], model.need + model.idle
        allowance = None if model.is_old else self.allowance(name)
        asked = min(wanted, allowance.ceiling + allowance.trial) if allowance else wanted
        asked = max(asked, min(model.stuck, self.workers[name]))
        unit.replicas = int(min(asked, max(self.shares.most_replicas([unit])[name], unit.replicas)))
        model.idle = min(model.idle, max(unit.replicas - model.need, 0))
        pods = sorted(unit.instances, key=lambda one: not one.node)[: unit.replicas]
        unit.instances = pods + [
            Instance(f"{next(self._numbers):06}") for _ in range(unit.replicas - len(pods))
        ]

    def _place(self):
        free = self.gpus - sum(count * self.models[name].gpus for name, count in self.workers.items())
        pods = [
            (one.name, unit, at) for unit in self._units.values() for at, one in enumerate(unit.instances)
        ]
        for _, unit, at in sorted(pods, key=lambda pod: pod[0]):
            pod, gpus = unit.instances[at], self.models[unit.name].gpus
            if pod.node:
                self.gpu_seconds[unit.name] += gpus * STEP
            elif gpus <= free:
                unit.instances[at], free = Instance(pod.name, "running", True, node="node"), free - gpus
                self.starts[unit.name] += 1
            else:
                unit.instances[at] = replace(pod, trouble=self.trouble)


either = pytest.mark.parametrize("is_declared", [True, False], ids=["declared", "learnt"])


@either
def test_a_model_borrows_all_and_gives_back_what_a_newcomer_is_due(is_declared):
    world = World(4, is_declared, first=Model())
    assert world.play(10) == {"first": 4}
    world.models["second"] = Model(share=3)
    assert world.play(14) == {"first": 1, "second": 3}
    world.models["second"].need = 0
    assert world.play(6) == {"first": 4, "second": 0}


@either
def test_idle_workers_yield_only_what_another_needs(is_declared):
    world = World(4, is_declared, first=Model())
    world.play(10)
    world.models |= {"first": Model(need=0, idle=4), "second": Model(need=3)}
    assert world.play(14) == {"first": 1, "second": 3}


@pytest.mark.parametrize(("is_declared", "seed"), [(True, 0), (False, 1)])
def test_more_models_than_gpus_take_long_turns_by_their_weights(is_declared, seed):
    chance = random.Random(seed)
    models = {f"m{n}": Model(need=chance.randint(1, 4), share=chance.choice([1, 2])) for n in range(9)}
    world = World(2, is_declared, **models)
    world.play(5000)
    whole = sum(model.share for model in models.values())
    for name, model in models.items():
        assert world.gpu_seconds[name] == pytest.approx(10_000 * model.share / whole, rel=0.12)
        assert world.gpu_seconds[name] / world.starts[name] > 45


@either
def test_a_worker_as_large_as_the_pool_gets_its_share_of_the_time(is_declared):
    world = World(4, is_declared, a=Model(), b=Model(), large=Model(need=1, gpus=4))
    world.play(3000)
    assert world.gpu_seconds["large"] == pytest.approx(4000, rel=0.15)


def test_a_long_task_holds_up_only_its_own_gpu():
    world = World(2, long=Model(need=1, stuck=1))
    world.play(10)
    world.models |= {name: Model() for name in "abc"}
    world.play(2000)
    assert all(world.gpu_seconds[name] == pytest.approx(2000 / 3, rel=0.25) for name in "abc")


@either
def test_reservations_that_do_not_both_fit_follow_each_other(is_declared):
    world = World(4, is_declared, busy=Model())
    world.play(10)
    world.models |= {"a": Model(need=3, reserves=3), "b": Model(need=3, reserves=3)}
    workers = world.play(300)
    first, second = sorted("ab", key=workers.get, reverse=True)
    assert workers == {first: 3, second: 0, "busy": 1}
    assert world.allowance(second).is_behind_reservation
    world.models[first] = Model(need=0)
    assert world.play(300) == {first: 0, second: 3, "busy": 1}


def test_a_reservation_hears_when_the_cluster_will_never_hold_it():
    world = World(4, False, a=Model(need=5, reserves=5))
    world.play(10)
    assert world.allowance("a") is None
    world.play(40)
    assert world.allowance("a").most == 4


def test_a_learnt_capacity_grows_with_the_cluster():
    world = World(2, False, a=Model(), b=Model())
    assert world.play(20) == {"a": 1, "b": 1}
    world.gpus = 6
    assert world.play(30) == {"a": 3, "b": 3}


def test_nobody_queues_while_nodes_are_coming():
    world = World(1, False, Trouble("progress", NODE_COMING), a=Model(), b=Model())
    world.play(300)
    assert world.allowance("a") is None and world.allowance("b") is None


def test_a_worker_that_fits_on_no_node_stops_holding_others_back():
    world = World(4, False, busy=Model(), huge=Model(need=1, gpus=8))
    world.play(200)
    before = world.gpu_seconds["busy"]
    world.play(200)
    assert world.gpu_seconds["busy"] - before == 800
    # So its job gets the cluster's own words, and its start_timeout applies.
    assert world.allowance("huge") is None


def test_a_scheduler_of_an_earlier_release_keeps_what_it_has_and_grows_only_into_its_share():
    world = World(4, new=Model(need=2), old=Model(is_old=True))
    assert world.play(20) == {"new": 2, "old": 2}
    world.models["third"] = Model()
    assert world.play(20) == {"new": 1, "old": 2, "third": 1}


def test_a_waiter_is_told_its_place_and_the_first_holders():
    world = World(6, **{name: Model(need=1, stuck=1) for name in "abcdef"})
    world.play(4)
    world.models["late"] = Model(need=1)
    world.play(4)
    told = world.allowance("late")
    assert replace(told, holders=[], waiters=[]) == Allowance(
        0, capacity={"gpus": 6}, place=1, queue_length=2, more_holders=2
    )
    # The one that has been asked to leave comes first.
    assert [str(one) for one in told.holders] == [f"{name} (1 worker)" for name in "fabc"]
    assert world.shares.status["gpu"].queue == ["late", "f"]


@pytest.mark.parametrize(
    ("holds", "waits", "expected"),
    [
        pytest.param({"a": "x", "b": "y"}, {"a": "y", "b": "x"}, {"b"}, id="each for the other"),
        pytest.param({"a": "x", "b": "y"}, {"a": "y", "b": "x", "c": "x"}, {"b"}, id="and a bystander"),
        pytest.param({"a": "x", "b": "y", "c": "z"}, {"a": "y", "b": "z", "c": "x"}, {"c"}, id="a ring"),
        pytest.param({"a": "x", "b": "y", "c": "z"}, {"a": "y", "b": "z"}, set(), id="a chain"),
        pytest.param({"a": "x", "b": "y", "c": "y"}, {"a": "y", "b": "x"}, set(), id="a holder at work"),
    ],
)
def test_one_model_of_a_deadlock_is_told_to_give_up(holds, waits, expected):
    def tenant(model, pool, claim):
        shape = Shape(pool, gpus=1, pool=pool, capacity={"gpus": list(holds.values()).count(pool)})
        return Tenant(
            Unit(model + pool, Declaration.of_group(model, shape), claim.reserved),
            shape,
            claim,
            claim.reserved,
        )

    tenants = [tenant(model, pool, Claim(1, 1, reserved=1)) for model, pool in holds.items()]
    tenants += [tenant(model, pool, Claim(1, 1, is_blocked=True)) for model, pool in waits.items()]
    shares = Shares()
    shares.review(tenants, 0)
    told = {
        one.model for one in tenants for each in shares.allowances([one.unit]).values() if each.is_deadlocked
    }
    assert told == expected
