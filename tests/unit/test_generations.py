"""Which generation a job gets, and what the controller does with a model's units around an `up`."""

import asyncio
import contextlib
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskstack.controller import model as model_module
from daskstack.controller import reconciler, wakes
from daskstack.controller.generations import MOST_GENERATIONS, OWN, Candidate, choose, is_half_deployed
from daskstack.controller.memories import Memories
from daskstack.controller.model import Model
from daskstack.controller.platform import Platform, Template, copied, copy_name, in_force
from daskstack.controller.sharing.shares import Shares
from daskstack.protocol.client_controller import Fate, Wake
from daskstack.protocol.reports import SUPERSEDED, SchedulerReport
from daskstack.protocol.scheduler_controller import Demand
from daskstack.protocol.units import Declaration, Ending, Instance, Shape, Unit

IDLE = Candidate(OWN, is_awake=True, codes=["a"])
BUSY = replace(IDLE, is_used=True)
OLD_CLIENT = Wake("model", version=1)


@pytest.mark.parametrize(
    ("wake", "candidates", "expected"),
    [
        (Wake("model", "a"), [replace(IDLE, codes=["b"]), replace(BUSY, name="x")], "x"),
        (Wake("model", "b"), [IDLE], OWN),
        (Wake("model", "b"), [Candidate(OWN), replace(IDLE, name="x")], "x"),
        (Wake("model", "b"), [IDLE, replace(IDLE, name="x", workers=3)], "x"),
        (Wake("model", "b"), [BUSY], OWN),
        (Wake("model", "b", refused_by=frozenset([OWN])), [BUSY], None),
        (Wake("model", ""), [BUSY], None),
        (Wake("model", ""), [replace(BUSY, codes=None)], OWN),
        (Wake("model", None), [BUSY], OWN),
        (Wake("model", "a"), [replace(BUSY, is_outdated=True)], None),
        (Wake("model", "a"), [replace(IDLE, is_outdated=True)], OWN),
        (Wake("model", "a", OWN), [replace(BUSY, is_outdated=True), replace(BUSY, name="x")], OWN),
        (Wake("model", "a", OWN), [replace(BUSY, is_ending=True), replace(BUSY, name="x")], "x"),
        (OLD_CLIENT, [replace(BUSY, codes=[""], awaits_code=True)], None),
        (Wake("model", "a"), [replace(BUSY, codes=[""], awaits_old_client=True)], None),
    ],
)
def test_a_job_gets_its_own_code_or_else_the_warmest_unused_generation(wake, candidates, expected):
    assert choose(wake, candidates) == expected


CODES, NAMES = st.sampled_from(["", "a", "b"]), st.sampled_from([OWN, "x", "y"])
FLAGS = dict.fromkeys(("is_awake", "is_used", "is_outdated", "is_ending"), st.booleans())
CANDIDATES = st.builds(Candidate, NAMES, codes=st.none() | st.lists(CODES, min_size=1), **FLAGS)


@given(st.lists(CANDIDATES, unique_by=lambda one: one.name), CODES, st.frozensets(NAMES))
def test_a_new_job_never_joins_old_work_and_no_generation_starts_beside_an_unused_one(found, code, refused):
    name = choose(Wake("model", code, refused_by=refused), found)
    assert name == choose(Wake("model", code, refused_by=refused), found[::-1])
    if name is None:
        assert all(one.is_used or one.is_outdated or one.is_ending for one in found)
        return
    (chosen,) = (one for one in found if one.name == name)
    assert not chosen.is_used or chosen.is_ending or not (chosen.is_outdated or name in refused)


def test_a_held_unit_takes_new_limits_but_not_the_shape_of_workers_that_it_lacks():
    before = Declaration.of_group("model", Shape("cpu", min=1, max=2))
    after = Declaration.of_group("model", Shape("cpu", min=1, max=9))
    assert in_force(before, "1", Template(after, "1")) == after
    assert in_force(before, "1", Template(after, "2")) == before
    assert in_force(copied(before, "x", ""), "1", Template(after, "1")).shape == Shape("cpu", min=0, max=9)


@pytest.mark.parametrize(
    ("revisions", "expected"),
    [
        (["a-1", "a-1", "a"], False),
        (["", ""], False),
        (["a-1", "a-2"], True),
        (["a-1", "b"], True),
        (["a", ""], True),
    ],
)
def test_a_model_is_half_deployed_while_its_units_differ_in_what_they_share(revisions, expected):
    declaration = Declaration.of_scheduler("model")
    assert is_half_deployed([Template(declaration, "", one) for one in revisions]) == expected


class Instant(Platform):
    """Its instances start and stop at once."""

    def __init__(self):
        super().__init__()
        self.declared, self.running, self.refusal = {}, {}, None
        self.model = Model("model", self, Memories(), Shares())
        self.up("1")

    def up(self, revision, *names, update_timeout=math.inf):
        declarations = {
            "scheduler": Declaration.of_scheduler("model", "tls://own:1", 60, update_timeout),
            "cpu": Declaration.of_group("model", Shape("cpu")),
        }
        for name in names or declarations:
            self.declared[name] = Template(declarations[name], revision, revision)
            if not self.running.setdefault(name, Unit(name, declarations[name])).is_held:
                self.running[name].revision = revision
        self.model.units_changed()

    async def start(self): ...
    async def watch(self): ...
    async def kill(self, unit, names): ...
    async def read_memories(self): ...
    async def write_memory(self, model, text): ...

    def units(self, model):
        return list(self.running.values())

    def templates(self, model):
        return list(self.declared.values())

    async def resize(self, unit, replicas, retire):
        unit.replicas, unit.instances = replicas, [Instance(unit.name, "running")] * replicas
        self.model.units_changed()

    async def hold(self, unit):
        unit.is_held = True
        self.model.units_changed()

    async def release(self, unit):
        if unit.declaration.generation:
            del self.running[unit.name]
        else:
            unit.is_held, unit.revision = False, self.declared[unit.name].revision
        self.model.units_changed()

    async def copy(self, model, generation):
        if self.refusal:
            raise OSError(self.refusal)
        for source, one in self.declared.items():
            name, declaration = (
                copy_name(source, generation),
                copied(one.declaration, generation, "tls://x:1"),
            )
            self.running[name] = Unit(name, declaration, revision=one.revision, is_held=True)
            await self.resize(self.running[name], int(source == "scheduler"), ())

    def report(self, generation, *, is_used):
        name = copy_name("scheduler", generation) if generation else "scheduler"
        demand = Demand({}, frozenset(), False, SchedulerReport(name, 0, {}), is_used=is_used)
        self.model.generations[generation].hear(demand)

    async def serve(self, stack):
        """A job joins the model's own generation, and keeps it busy."""
        async with contextlib.aclosing(wakes.follow(self.model, Wake("model"))) as steps:
            await anext(steps)
            await settle()
            stack.enter_context(self.model.generations[OWN].attached(self, "process"))
            self.report(OWN, is_used=True)
            while not (await anext(steps)).ready:
                pass

    async def first_answer(self, wake):
        async with contextlib.aclosing(wakes.follow(self.model, wake)) as steps:
            return await anext(steps)


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(reconciler, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(reconciler.Reconciler, "probe", lambda self: asyncio.sleep(0))

    async def serve(scenario):
        platform = Instant()
        with contextlib.ExitStack() as attachment:
            await asyncio.wait_for(platform.serve(attachment), 60)
            await asyncio.wait_for(scenario(platform, attachment), 60)

    return lambda scenario: asyncio.run(serve(scenario))


def sizes(platform):
    return {name: (unit.revision, unit.replicas) for name, unit in platform.running.items()}


def test_an_old_version_stays_while_it_is_used_even_if_its_scheduler_has_yet_to_attach(run):
    async def scenario(platform, attachment):
        platform.up("2")
        attachment.close()
        await settle()
        assert sizes(platform) == {"scheduler": ("1", 1), "cpu": ("1", 0)}
        platform.report(OWN, is_used=False)
        await settle()
        assert sizes(platform) == {"scheduler": ("2", 0), "cpu": ("2", 0)}

    run(scenario)


def test_an_old_version_ends_at_the_timeout_that_the_latest_up_gave(run):
    async def scenario(platform, _):
        platform.up("2", update_timeout=3600)
        assert [one.ends_in for one in platform.model.status().generations] == [3600]
        platform.up("2", update_timeout=0)
        await settle()
        assert sizes(platform)["scheduler"] == ("2", 0)
        assert await platform.model.fate("process") == Fate("ended", Ending("", SUPERSEDED))

    run(scenario)


def test_going_back_to_the_running_version_calls_the_update_off(run):
    async def scenario(platform, _):
        platform.up("2")
        platform.up("1")
        assert (await platform.first_answer(Wake("model"))).ready and len(platform.running) == 2

    run(scenario)


def test_no_generation_is_made_of_a_half_deployed_model_until_its_up_has_surely_failed(run, monkeypatch):
    async def scenario(platform, _):
        platform.up("2", "scheduler")
        assert (await platform.first_answer(Wake("model"))).reason == "an `up` is changing the model"
        assert len(platform.running) == 2
        monkeypatch.setattr(model_module, "HALF_DEPLOYED_SECONDS", 0)
        assert (await platform.first_answer(Wake("model"))).address == "tls://x:1"

    run(scenario)


def test_a_job_is_told_why_no_generation_can_start(run):
    async def scenario(platform, _):
        def with_other_code():
            return Wake("model", "other", refused_by=frozenset(platform.model.generations))

        platform.refusal = "exceeded quota"
        assert (await platform.first_answer(with_other_code())).reason.endswith("busy: exceeded quota")
        platform.refusal = None
        for _ in range(MOST_GENERATIONS - 1):
            platform.report((await platform.first_answer(with_other_code())).generation, is_used=True)
        assert "runs 8 versions" in (await platform.first_answer(with_other_code())).reason

    run(scenario)


def test_a_copy_that_was_cut_short_is_removed(run):
    async def scenario(platform, _):
        declaration = copied(platform.declared["scheduler"].declaration, "x", "tls://x:1")
        platform.running["scheduler-x"] = Unit("scheduler-x", declaration, 1, revision="1", is_held=True)
        platform.model.units_changed()
        await settle()
        assert list(platform.running) == ["scheduler", "cpu"]

    run(scenario)
