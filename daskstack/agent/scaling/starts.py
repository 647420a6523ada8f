"""How long a worker takes to start, and when those that are starting will be here. Pure."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from daskstack.protocol.memory import RECENT_STARTS, Start, recent, usual
from daskstack.protocol.units import NODE_COMING, STEPS, Instance, Shape, Step, earlier_step

# Until a start has been seen. A pull may be only a look at the registry, so it is slow once it has lasted.
ASSUMED_SECONDS: dict[Step, float] = {"node": 90, "image": 5, "process": 5}
# From here on, a second start costs more than a few workers too many.
SLOW_SECONDS = 15
# A start that has been in trouble for longer, as in a queue for nodes, says nothing of other starts.
_TROUBLE_SECONDS = 30


class StartTimes:
    """A model's recent starts, by pool. A group without a pool counts as one."""

    def __init__(self) -> None:
        self.recalled: Mapping[str, list[Start]] = {}
        self.learnt: dict[str, list[Start]] = {}

    def of(self, shape: Shape) -> list[Start]:
        pool = shape.pool or shape.name
        return self.learnt.get(pool) or self.recalled.get(pool, [])

    def add(self, shape: Shape, start: Start) -> None:
        self.learnt = self.learnt | {shape.pool or shape.name: recent([*self.of(shape), start])}

    def expected(self, shape: Shape, step: Step) -> float:
        """Nodes of different pools take about as long, so another pool's is better than a guess."""
        pools = [self.of(shape), *(self._all() if step == "node" else ())]
        known = (usual(starts, step) for starts in pools)
        return next((seconds for seconds in known if seconds is not None), ASSUMED_SECONDS[step])

    def adds_nodes(self, shape: Shape, *, is_node_awaited: bool) -> bool:
        """Whether a new worker may need a new node. A pool that is not known is taken to be like the rest."""
        if shape.adds_nodes:
            return True
        if starts := self.of(shape):
            return _needed_node(starts)
        return is_node_awaited or any(map(_needed_node, self._all()))

    def has_had_room(self, shape: Shape) -> bool:
        latest = self.of(shape)[-RECENT_STARTS:]
        return bool(latest) and not _needed_node(latest)

    def _all(self) -> Iterable[list[Start]]:
        return {**self.recalled, **self.learnt}.values()


@dataclass
class _Starting:
    since: float
    # False for one that began under an earlier scheduler, or has crashed.
    is_timed: bool
    # The first that it has waited for.
    step: Step = "process"
    # False in the moment before Kubernetes has found it a node, or none.
    is_considered: bool = False
    # Whether a node is being added for it. Otherwise it waits for room, or shares another pod's new node.
    has_node_coming: bool = False
    is_in_trouble: bool = False
    trouble_seconds: float = 0

    @property
    def is_held_up(self) -> bool:
        return self.trouble_seconds > _TROUBLE_SECONDS


@dataclass(frozen=True)
class Outlook:
    """A group's starts at one step."""

    # How long a new start would take, and one on a node that has room.
    seconds: float
    seconds_with_room: float
    # The seconds until each starting instance is here.
    arrivals: tuple[float, ...] = ()
    # Whether there are such instances, and each of their starts is slow.
    is_slow_in_coming: bool = False
    # Those whose slow start is more than half over.
    nearly_there: int = 0
    # What was measured of starts like the oldest that is under way, or else the latest. 0 if nothing was.
    usual_seconds: float = 0


class Starts:
    """Follows one group's instances from their creation until they join."""

    def __init__(self, times: StartTimes) -> None:
        self._times = times
        self._starting: dict[str, _Starting] = {}
        self._followed_at: float | None = None
        # When the latest start of each step was measured.
        self._measured_at: dict[Step, float] = {}

    @property
    def awaits_node(self) -> bool:
        return any(one.step == "node" for one in self._starting.values())

    def follow(self, shape: Shape, starting: Iterable[Instance], joined: Collection[str], now: float) -> None:
        before, self._starting = self._starting, {}
        for instance in starting:
            one = before.pop(instance.name, None) or _Starting(now, is_timed=self._followed_at is not None)
            if one.is_in_trouble and self._followed_at is not None:
                one.trouble_seconds += now - self._followed_at
            trouble = instance.trouble
            one.is_in_trouble = trouble is not None and trouble.outlook != "progress"
            one.is_considered = bool(instance.node or trouble) or instance.phase != "pending"
            one.is_timed &= not instance.restarts
            one.step = earlier_step(one.step, instance.step)
            one.has_node_coming |= trouble is not None and trouble.reason == NODE_COMING
            self._starting[instance.name] = one
        for name, one in before.items():
            if name in joined:
                self._measure(shape, one, now)
        self._followed_at = now

    def outlook(self, shape: Shape, now: float, *, is_node_awaited: bool) -> Outlook:
        """`is_node_awaited` is whether an instance of any of the model's groups waits for a node."""
        times = self._times
        expected = {step: times.expected(shape, step) for step in STEPS}
        needs_node = self.awaits_node or times.adds_nodes(shape, is_node_awaited=is_node_awaited)
        seconds = max(expected["process"], expected["node"] if needs_node else 0)
        arrivals, totals, nearly_there = [], [], 0
        for one in self._starting.values():
            waited, due = now - one.since, expected[one.step]
            # One that is overdue by t is taken to need t more.
            totals.append(waited + abs(due - waited))
            is_in_doubt = needs_node and not one.is_considered
            arrivals.append(abs((expected["node"] if is_in_doubt else due) - waited))
            if not one.is_held_up:
                seconds = max(seconds, totals[-1])
            if due >= SLOW_SECONDS and not one.is_in_trouble:
                nearly_there += due / 2 <= waited < min(2 * due, shape.start_timeout)
        measured = times.of(shape)
        like = [one.step for one in self._starting.values()] or [one.step for one in measured[-1:]]
        return Outlook(
            seconds,
            seconds_with_room=expected["process"],
            arrivals=tuple(arrivals),
            is_slow_in_coming=min(totals, default=0) >= SLOW_SECONDS,
            nearly_there=nearly_there,
            usual_seconds=(usual(measured, like[0]) or 0) if like else 0,
        )

    def _measure(self, shape: Shape, one: _Starting, now: float) -> None:
        # Starts that overlap count once, or one odd moment would outvote all others.
        is_first = one.since >= self._measured_at.get(one.step, one.since)
        if is_first and one.is_timed and not one.is_held_up and one.has_node_coming == (one.step == "node"):
            self._times.add(shape, Start(round(now - one.since, 2), one.step))
            self._measured_at[one.step] = now


def _needed_node(starts: Iterable[Start]) -> bool:
    return any(one.step == "node" for one in starts)
