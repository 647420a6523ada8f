"""Placement and load among more workers and tasks than the agent looks at. The workers are fakes."""

import asyncio
from collections import Counter

import pytest
from distributed import Scheduler

from benchmarks.scale.cases import Bench, Run, until
from benchmarks.scale.fakes import Cost
from daskstack import on
from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.routing import slices
from daskstack.agent.routing.rebalance import rebalance
from daskstack.agent.scaling.forecast import Capacity
from daskstack.marks import Mark

FOR_EVER = Cost(seconds=3600)


@pytest.fixture
def play():
    """Runs a scenario on a scheduler with 40 workers in `cpu` and 40 in `gpu`, which have yet to join."""

    async def run(scenario, tasks):
        async with Scheduler(
            host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0"
        ) as one:
            await one.extensions["stealing"].stop()
            bench = Bench(Run("test", 80, tasks, has_agent=True), one)
            await bench.start(gpus=40)
            try:
                await asyncio.wait_for(scenario(bench, one), 90)
            finally:
                await bench.close()

    return lambda scenario, tasks: asyncio.run(run(scenario, tasks))


def gpus(bench):
    return [bench.scheduler.workers[at] for at, one in bench.workers.items() if one.shape.name == "gpu"]


def assigned(scheduler):
    return sum(len(worker.processing) for worker in scheduler.workers.values())


def test_routed_tasks_spread_evenly_though_each_weighs_only_a_few_workers(play):
    async def scenario(bench, scheduler):
        weighed, objective = Counter(), scheduler.worker_objective
        scheduler.worker_objective = lambda task, worker: (
            weighed.update([task.key]) or objective(task, worker)
        )
        bench.costs["only"] = FOR_EVER
        await bench.add_workers()
        await bench.submit({"only": True})
        await until(lambda: assigned(scheduler) == 1200)
        loads = [len(worker.processing) for worker in gpus(bench)]
        assert (sum(loads), max(weighed.values())) == (1200, 3)
        assert max(loads) - min(loads) <= 1

    play(scenario, 1200)


@pytest.mark.parametrize("is_held", [False, True])
def test_root_tasks_fill_the_default_group_evenly_though_none_weighs_many_workers(play, monkeypatch, is_held):
    monkeypatch.setattr(Mark, "in_use", is_held)
    weighed, weigh_all = [], Scheduler.decide_worker_rootish_queuing_enabled
    monkeypatch.setattr(
        Scheduler,
        "decide_worker_rootish_queuing_enabled",
        lambda self: weighed.append(len(self.idle_task_count)) or weigh_all(self),
    )

    async def scenario(bench, scheduler):
        chosen, decide = [], scheduler.decide_worker_rootish_queuing_enabled
        scheduler.decide_worker_rootish_queuing_enabled = lambda: chosen.append(one := decide()) or one
        bench.costs["only"] = FOR_EVER
        await bench.add_workers()
        await bench.submit({"only": False})
        await until(lambda: (len(scheduler.queued), assigned(scheduler)) == (520, 80))
        cpus = set(scheduler.workers.values()) - set(gpus(bench))
        assert [set(chosen[:40]), set(chosen[40:80])] == [cpus, cpus]
        assert max(weighed) == 19

    play(scenario, 600)


def test_no_task_goes_to_a_worker_that_has_stopped_running_or_lost_its_resource(play):
    async def scenario(bench, scheduler):
        bench.costs |= {"early": FOR_EVER, "late": FOR_EVER}
        await bench.add_workers()
        await bench.submit({"early": True}, resources={"GPU": 1})
        await until(lambda: assigned(scheduler) == 40)
        stopped, deprived, *others = gpus(bench)
        scheduler_ops.set_accepting_work(scheduler, stopped, False)
        await bench.submit({"late": True}, resources={"GPU": 1}, tasks=39)
        await until(lambda: assigned(scheduler) == 79)
        scheduler.resources["GPU"][deprived.address] = 0
        bench.costs["last"] = FOR_EVER
        await bench.submit({"last": True}, resources={"GPU": 1}, tasks=76)
        await until(lambda: assigned(scheduler) == 155)
        assert [len(one.processing) for one in (stopped, deprived, *others)] == [1, 2] + [4] * 38

    play(scenario, 40)


def test_a_backlog_is_placed_over_many_turns_of_the_loop_and_by_priority(play, monkeypatch):
    async def scenario(bench, scheduler):
        bench.costs["only"] = FOR_EVER
        await bench.submit({"only": True})
        await until(lambda: bench.agent._load.ready({"cpu": 40, "gpu": 40}).unplaced == {"gpu": 600})
        monkeypatch.setattr(slices, "SLICE_SECONDS", 0)
        joining, counts = asyncio.create_task(bench.add_workers()), set()
        while scheduler.unrunnable:
            counts.add(len(scheduler.unrunnable))
            await asyncio.sleep(0)
        await joining
        assert counts == set(range(1, 601))
        order = [
            scheduler.tasks[one[0]].priority for one in scheduler.transition_log if one[2] == "processing"
        ]
        assert order == sorted(order)

    play(scenario, 600)


def test_a_large_graph_counts_for_no_group_until_it_is_routed(play, monkeypatch):
    async def scenario(bench, scheduler):
        monkeypatch.setattr(slices, "SLICE_SECONDS", 0)
        submitting, seen = asyncio.create_task(bench.submit({"only": True})), [{}]
        while seen[-1] != {"gpu": 600}:
            seen.append(bench.agent._load.ready({"cpu": 40, "gpu": 40}).unplaced)
            await asyncio.sleep(0)
        await submitting
        assert {group for counts in seen for group in counts} == {"gpu"}

    play(scenario, 600)


def test_a_last_step_with_very_many_inputs_is_expected_when_they_all_are_done(play):
    async def scenario(bench, scheduler):
        load = bench.agent._load
        await bench.submit({"part": False})
        total = await asyncio.to_thread(bench.client.submit, on("gpu")(sum), bench.futures)
        await until(lambda: total.key in scheduler.tasks and len(load.tasks) == 3001)
        await bench.agent.steps.take()
        # 3,000 untimed tasks of 0.05 s on one worker.
        (last,) = load.upcoming({"cpu": Capacity(1), "gpu": Capacity(1)})["gpu"]
        assert last.ready_in == pytest.approx(150)

    play(scenario, 3000)


def test_rebalancing_gives_each_new_worker_one_waiting_task(play):
    async def scenario(bench, scheduler):
        bench.costs["only"] = FOR_EVER
        await bench.add_workers()
        late = gpus(bench)[10:]
        for worker in late:
            scheduler_ops.set_accepting_work(scheduler, worker, False)
        await bench.submit({"only": True})
        await until(lambda: assigned(scheduler) == 100)
        for worker in late:
            scheduler_ops.set_accepting_work(scheduler, worker, True)
        rebalance(scheduler, bench.agent.registry, bench.agent._router)
        await until(lambda: all(worker.processing for worker in late))
        await bench.agent.steps.take()
        assert [len(worker.processing) for worker in late] == [1] * 30
        assert sum(len(worker.processing) for worker in gpus(bench)) == 100

    play(scenario, 100)


def test_nothing_is_kept_of_a_pipeline_that_has_been_forgotten(play):
    async def scenario(bench, scheduler):
        bench.costs["load"] = Cost(result_bytes=2**24)
        await bench.add_workers()
        await bench.submit({"load": False, "infer": True})
        await bench.finish()
        await asyncio.to_thread(bench.client.close)
        await until(lambda: not scheduler.tasks)
        router = bench.agent._router
        assert (len(bench.agent._load.tasks), router._seen, router._by_task) == (0, {}, {})
        assert not router.has_routed_tasks and not router.backpressure.is_active

    play(scenario, 1200)
