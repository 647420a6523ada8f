"""What jobs would take, and cost, if whoever asks for their workers knew the future.

The floor asks for nothing before a job is submitted, and then for each worker just in time. It takes the
quickest schedule, and of those the cheapest. Between jobs it keeps a node where that costs less than a
new one. It plans one job at a time, so on a trace it is a yardstick and not a proven bound.
"""

import itertools
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from benchmarks.cold.workloads import GROUPS, Job

# A scheduler hands out no more than a thousand tasks a second, however many workers it has.
DISPATCH_SECONDS = 0.001
# The part of a cold start that is the pull of a model's image, which any node without that image needs.
PULL_SHARE = 0.3


@dataclass(frozen=True)
class Rules:
    # From asking for a worker that needs a node to having it. The node is billed from the asking.
    start: float
    # How long a node stays, and is billed, once it is empty. GKE's default.
    removal_delay: float = 600
    workers_per_node: int = 1


@dataclass(frozen=True)
class Floor:
    # Of each job, from its submission to its end.
    seconds: tuple[float, ...]
    node_seconds: float
    # Of each job, in all groups.
    workers: tuple[int, ...]


@dataclass(eq=False)
class _Node:
    # When its first task begins, and when the last task of each of its places for a worker ends.
    first_use: float = math.inf
    free_at: dict[int, float] = field(default_factory=dict)
    images: set[str] = field(default_factory=set)

    @property
    def last_use(self) -> float:
        return max(self.free_at.values())


# A place for one worker, and for each place the span from its first task to the end of its last.
_Place = tuple[_Node, int]
_Uses = dict[_Place, tuple[float, float]]


def floor(jobs: Iterable[Job], rules: Rules) -> Floor:
    """Of jobs in order of time, on pools that have no node at first."""
    pools: dict[str, list[_Node]] = {group: [] for group in GROUPS}
    ended: dict[str, float] = {}
    seconds, workers, bill = [], [], 0.0
    for job in jobs:
        now = max(job.at, ended.get(job.model, 0))
        places = {
            one.group: _places(pools[one.group], one.group, job.model, now, rules) for one in job.stages
        }
        ended[job.model], uses = _best_schedule(job, places, rules)
        seconds.append(ended[job.model] - now)
        workers.append(len(uses))
        bill += _added_cost(uses, rules)
        for group, offered in places.items():
            for node, number in filter(uses.__contains__, offered):
                first, node.free_at[number] = uses[node, number]
                node.first_use = min(node.first_use, first)
                node.images.add(job.model)
                pools[group] += [] if node in pools[group] else [node]
    return Floor(tuple(seconds), bill, tuple(workers))


def _places(nodes: list[_Node], group: str, image: str, now: float, rules: Rules) -> dict[_Place, float]:
    """When each place can first work, the soonest first. Those of one node stay together where they can."""
    kept = [node for node in nodes if now - node.last_use <= rules.removal_delay + rules.start]
    kept.sort(key=lambda node: -node.last_use)
    numbers = range(rules.workers_per_node)
    pulled = {node: now + (image not in node.images) * PULL_SHARE * rules.start for node in kept}
    places = {
        (node, number): max(pulled[node], node.free_at.get(number, node.first_use))
        for node in kept
        for number in numbers
    }
    for node in (_Node() for _ in range(GROUPS[group])):
        places |= {(node, number): now + rules.start for number in numbers}
    return dict(sorted(places.items(), key=lambda entry: entry[1])[: GROUPS[group]])


def _best_schedule(
    job: Job, places: Mapping[str, Mapping[_Place, float]], rules: Rules
) -> tuple[float, _Uses]:
    def with_counts(counts: tuple[int, ...]) -> tuple[float, _Uses]:
        chosen = zip(places.items(), counts, strict=True)
        return _schedule(job, {group: dict(list(every.items())[:n]) for (group, every), n in chosen})

    counts = itertools.product(*(range(1, len(every) + 1) for every in places.values()))
    end, uses = min(
        map(with_counts, counts),
        key=lambda plan: (round(plan[0], 3), round(_added_cost(plan[1], rules), 3), len(plan[1])),
    )
    if job.interrupted_after is not None:
        end = min(end, min(first for first, _ in uses.values()) + job.interrupted_after)
    return end, {place: (first, min(last, end)) for place, (first, last) in uses.items() if first < end}


def _schedule(job: Job, free_at: dict[str, dict[_Place, float]]) -> tuple[float, _Uses]:
    """Each task goes, as it becomes ready and the longest first, to the place that is free soonest."""
    uses: _Uses = {}
    ends: list[float] = []
    for stage, before in job.with_inputs():
        tasks, free = range(len(stage.seconds)), free_at[stage.group]
        ready = [max((ends[one] for one in stage.inputs(task, before)), default=0) for task in tasks]
        ends, dispatched = [0.0] * len(tasks), -math.inf
        for task in sorted(tasks, key=lambda one: (ready[one], -stage.seconds[one])):
            place = min(free, key=free.__getitem__)
            begin = max(ready[task], free[place])
            dispatched = max(dispatched, begin) + DISPATCH_SECONDS
            free[place] = ends[task] = max(begin + stage.seconds[task], dispatched)
            uses[place] = uses.get(place, (begin,))[0], ends[task]
    return max(ends), uses


def _added_cost(uses: _Uses, rules: Rules) -> float:
    spans: dict[_Node, tuple[float, float]] = {}
    for (node, _), (first, last) in uses.items():
        earliest, latest = spans.get(node, (first, last))
        spans[node] = min(first, earliest), max(last, latest)
    cost = 0.0
    for node, (first, last) in spans.items():
        afresh = rules.start + last - first + rules.removal_delay
        cost += min(afresh, max(last - node.last_use, 0)) if node.free_at else afresh
    return cost
