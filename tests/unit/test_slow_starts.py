"""The policy for starts that take minutes, on a fake clock."""

import math
import random

import pytest

from daskstack.agent.instances.pods import choose_pods
from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.agent.instances.scale_down import Candidate, choose_to_drain, sparing_paid
from daskstack.agent.scaling.demand import Batch, TaskLoad, Upcoming, Workforce, workers_needed
from daskstack.agent.scaling.forecast import Capacity, Step, forecast
from daskstack.agent.scaling.starts import Outlook, Starts, StartTimes
from daskstack.protocol.memory import Start, Timing
from daskstack.protocol.units import Instance, Shape, Trouble

CPU = Shape("cpu", max=16, pool="cpu")
NO_ROOM = Trouble("capacity", "Unschedulable")
NODE_COMING = Trouble("progress", "TriggeredScaleUp")
AT_LIMIT = Trouble("capacity", "NotTriggerScaleUp")
PULLING = Trouble("progress", "Pulling")
SCOUTS_AWAIT_NODES = Outlook(90, 5, (89, 89), is_slow_in_coming=True)
NEXT_NEEDS_NODE = Outlook(90, 5)


def tasks(count, seconds, elapsed=0):
    return Batch(count, 1, Timing(seconds, 60 if seconds else 0), elapsed)


def need(*batches, outlook=NEXT_NEEDS_NODE, serving=0, room=0, upcoming=()):
    load = TaskLoad()
    for batch in batches:
        load.add(batch)
    return workers_needed(CPU, load, upcoming, Workforce(serving, outlook, CPU.max, room))


@pytest.mark.parametrize(("count", "expected"), [(1, 1), (8, 8), (400, 16), (500, 4), (10_000, 4)])
def test_untimed_tasks_wait_for_no_scouts_that_are_slow_in_coming(count, expected):
    assert need(tasks(count, None), outlook=SCOUTS_AWAIT_NODES) == expected
    assert need(tasks(count, None), outlook=Outlook(90, 5, (4, 89))) == min(count, 2)


def test_a_worker_that_is_here_is_the_scout_unless_it_is_taken():
    assert need(tasks(8, None), serving=1) == 1
    assert need(tasks(1, 3600), tasks(8, None), serving=1) == 3


def test_known_tasks_get_the_workers_that_they_can_use():
    assert need(tasks(8, 40)) == need(tasks(8, 40), outlook=Outlook(300, 5)) == 8
    assert need(tasks(10_000, 0.005)) == 1
    assert need(tasks(1, 3600), tasks(10_000, 0.001)) == 2


def test_no_worker_is_started_for_tasks_that_will_be_done_or_under_way_by_then():
    assert need(tasks(8, 40), serving=2) == 4
    assert need(tasks(6, 40), serving=2) == 2
    assert need(tasks(4, 100), serving=2) == 4
    assert need(tasks(4, 100, elapsed=60), serving=2) == 2


def test_room_on_nodes_that_are_up_is_used_for_work_that_is_too_short_for_a_new_node():
    assert [need(tasks(8, 10), serving=2, room=room) for room in (0, 3, 50)] == [2, 5, 8]


def test_no_node_is_added_for_work_that_the_room_will_have_done_by_then():
    assert [need(tasks(8, 40), room=room) for room in (0, 4)] == [8, 4]


def test_a_later_stage_is_asked_for_one_start_ahead_of_its_inputs():
    def stage(ready_in, done_in=math.inf):
        return [Upcoming(1, Timing(20, 60), ready_in, done_in)] * 4

    assert [need(upcoming=stage(seconds)) for seconds in (91, 90)] == [0, 4]
    assert need(upcoming=stage(10, done_in=90), serving=1) == 1


def test_untimed_tasks_that_wait_for_others_get_the_workers_that_they_could_use_at_once():
    fan_out = [Upcoming(1, Timing(), 89, 89.5)] * 8
    chain = [Upcoming(1, Timing(), 89, 89.5, depth) for depth in range(1, 9)]
    assert need(tasks(1, None), outlook=SCOUTS_AWAIT_NODES, upcoming=fan_out) == 8
    assert need(tasks(1, None), outlook=SCOUTS_AWAIT_NODES, upcoming=chain) == 1
    assert need(tasks(1, 5), serving=8, upcoming=chain) == 1


def test_workers_on_their_way_stay_while_they_have_work_or_are_nearly_there():
    assert need(tasks(8, 5), outlook=Outlook(300, 5, (200,) * 8)) == 8
    assert need(outlook=Outlook(300, 5, (200,) * 8)) == 0
    assert need(outlook=Outlook(300, 5, (20,) * 8, nearly_there=8)) == 8


def test_the_forecast_runs_tasks_side_by_side_and_finishes_chains_first():
    steps = {}
    for number in range(4):
        steps["load", number] = Step("cpu", 1, 20, [])
        steps["clean", number] = Step("cpu", 1, 10, [("load", number)])
        steps["train", number] = Step("gpu", 1, 5, [("clean", number)])
    forecast(steps, steps.get, {"cpu": Capacity(0, (90, 90)), "gpu": Capacity(1)})
    trains = [(steps["train", number].ready_in, steps["train", number].done_in) for number in range(4)]
    assert trains == [(120, 125), (120, 130), (150, 155), (150, 160)]


@pytest.mark.parametrize("seed", range(30))
def test_no_forecast_starts_a_task_before_its_inputs_or_without_a_worker(seed):
    dice, steps = random.Random(seed), {}
    for number in range(60):
        after = dice.sample(range(number), min(number, dice.randint(0, 3)))
        steps[number] = Step(dice.choice("ab"), dice.choice([0.25, 0.5, 1]), dice.randint(1, 30), after)
    capacities = {name: Capacity(dice.randint(0, 2), (dice.randint(1, 90),)) for name in "ab"}
    forecast(reversed(steps), steps.get, capacities)
    for step in steps.values():
        began, capacity = step.done_in - step.seconds, capacities[step.group]
        assert step.ready_in == max((steps[one].done_in for one in step.after), default=0) <= began < math.inf
        running = (one for one in steps.values() if one.done_in - one.seconds <= began < one.done_in)
        workers = capacity.serving + (capacity.arrivals[0] <= began)
        assert sum(one.share for one in running if one.group == step.group) <= workers


class Group:
    def __init__(self, shape=CPU, **recalled):
        self.shape, self.times, self.now = shape, StartTimes(), 0
        self.times.recalled, self.starts = recalled, Starts(self.times)
        self.starts.follow(shape, [], (), 0)

    def wait(self, *spells, pods="a"):
        """Each spell is a trouble, and for how long the pods have it."""
        for trouble, seconds in spells:
            for passed in (0, seconds):
                self.now += passed
                self.starts.follow(self.shape, [Instance(one, trouble=trouble) for one in pods], (), self.now)
        return self.outlook()

    def start(self, *spells, pods="a"):
        self.wait(*spells, pods=pods)
        self.starts.follow(self.shape, [], set(pods), self.now)
        return self.outlook()

    def outlook(self, is_node_awaited=False):
        return self.starts.outlook(self.shape, self.now, is_node_awaited=is_node_awaited)


def test_before_any_start_the_target_and_then_the_first_pod_say_what_to_assume():
    assert Group().outlook() == Outlook(5, 5)
    assert Group(Shape("cpu", adds_nodes=True)).outlook() == Outlook(90, 5)
    assert Group().outlook(is_node_awaited=True) == Outlook(90, 5)
    assert Group(gpu=[Start(200, "node")]).outlook() == Outlook(200, 5)
    assert Group().wait((NO_ROOM, 1)) == Outlook(90, 5, (89,), is_slow_in_coming=True)
    assert Group(Shape("cpu", adds_nodes=True)).wait((None, 1)) == Outlook(90, 5, (89,))
    assert not Group().wait((PULLING, 9)).is_slow_in_coming
    assert Group().wait((None, 10)).is_slow_in_coming


def test_starts_with_and_without_a_new_node_are_kept_apart_and_a_wave_counts_once():
    group = Group()
    group.start((NO_ROOM, 10), (NODE_COMING, 100), (PULLING, 20), pods="abcdefgh")
    assert group.start((None, 3)) == Outlook(130, 3, usual_seconds=3)
    assert group.times.learnt == {"cpu": [Start(130, "node"), Start(3)]}
    assert group.wait((NODE_COMING, 30)) == Outlook(130, 3, (100,), True, usual_seconds=130)


def test_one_odd_start_misleads_nobody_and_a_lasting_change_is_learnt_from_two():
    group = Group(cpu=[Start(2)] * 3)
    assert [group.start((None, seconds)).seconds for seconds in (200, 2, 2, 60, 60)] == [2, 2, 2, 2, 60]


def test_the_pull_of_a_new_image_counts_only_for_starts_that_pull():
    group = Group(cpu=[Start(2)])
    assert group.start((PULLING, 200), (None, 2)).seconds == 2
    assert group.wait((PULLING, 50)) == Outlook(202, 2, (152,), True, usual_seconds=202)


@pytest.mark.parametrize(
    "spells",
    [
        [(AT_LIMIT, 900), (NODE_COMING, 90)],
        [(NO_ROOM, 20), (None, 2)],
        [(Trouble("failing", "ImagePullBackOff"), 600), (None, 2)],
    ],
)
def test_time_in_a_queue_or_in_trouble_is_not_learnt(spells):
    group = Group()
    group.start(*spells)
    assert group.times.learnt == {}


def test_a_start_that_began_under_an_earlier_scheduler_is_not_learnt():
    times = StartTimes()
    starts = Starts(times)
    starts.follow(CPU, [Instance("a", trouble=NODE_COMING)], (), 0)
    starts.follow(CPU, [], {"a"}, 4)
    assert times.learnt == {}


def test_a_start_is_nearly_there_from_its_half_until_it_is_long_overdue():
    group = Group(cpu=[Start(300, "node")])
    assert [group.wait((NODE_COMING, seconds)).nearly_there for seconds in (149, 1, 449, 1)] == [0, 1, 1, 0]
    assert Group(cpu=[Start(300, "node")]).wait((AT_LIMIT, 200)).nearly_there == 0


def test_the_pods_that_have_come_the_least_far_are_cancelled_first():
    pods = [Instance("pulling", trouble=PULLING), Instance("creating"), Instance("new", trouble=NODE_COMING)]
    records = [InstanceRecord(pod.name, "cpu", State.STARTING, pod=pod) for pod in pods]
    assert [choose_pods(wanted, records).delete for wanted in (2, 1)] == [{"new"}, {"new", "pulling"}]


# Each worker's name begins with its node's.
NAMES = ["a1", "a2", "b1", "b2", "c1", "c2", "c3", "d1"]
WORKERS = [Candidate(name, tasks=name == "a1", node=name[0]) for name in NAMES]


@pytest.mark.parametrize(
    ("surplus", "shared", "expected"),
    [(1, "", "d1"), (3, "", "d1 b1 b2"), (2, "d", "b1 b2"), (3, "bd", "c1 c2 c3")],
)
def test_workers_go_so_that_whole_nodes_empty(surplus, shared, expected):
    assert choose_to_drain(CPU, WORKERS, surplus, 0, set(shared)).to_drain == expected.split()


def test_only_workers_whose_nodes_stay_in_use_are_spared():
    outcome = sparing_paid(choose_to_drain(CPU, WORKERS, 7, 0, {"d"}), WORKERS, {"d"})
    assert outcome.to_drain == ["b1", "b2", "c1", "c2", "c3"]
    assert outcome.reason == "keeping 2 more: their nodes are in use anyway, and a new node is slow"
    processes = [Candidate("one"), Candidate("two")]
    assert sparing_paid(choose_to_drain(CPU, processes, 1, 0), processes, ()).to_drain == ["one"]
