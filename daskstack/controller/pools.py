"""What the instances of all models tell of each pool's nodes. Pure: the time is passed in."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping

from daskstack.protocol.scheduler_controller import PoolState
from daskstack.protocol.units import Unit, worker_units

# GKE's default. Where nodes go sooner, the first pod that waits for one shows it.
EMPTY_NODE_SECONDS = 600


class Pools:
    """The controller may not read Nodes, so it goes by where the stack's pods run, and have run."""

    def __init__(self) -> None:
        # By pool, the placeholders that have a node.
        self.warm: Callable[[], Mapping[str, int]] = dict
        # By pool, when each node last had a worker.
        self._last_used: dict[str, dict[str, float]] = defaultdict(dict)
        self._most_per_node: Counter[str] = Counter()
        self._room: Counter[str] = Counter()
        self._contended: set[str] = set()
        self._units_on: dict[str, set[str]] = {}
        # By unit, its workers that have a node.
        self._placed: Counter[str] = Counter()

    def observe(self, units: Iterable[Unit], now: float) -> None:
        workers: dict[str, Counter[str]] = defaultdict(Counter)
        self._units_on, self._placed, self._contended = defaultdict(set), Counter(), set()
        for unit in units:
            shape = unit.declaration.shape
            for instance in unit.live:
                self._units_on[instance.node].add(unit.name)
                if shape and instance.node:
                    workers[shape.pool][instance.node] += 1
                    self._placed[unit.name] += 1
                    self._last_used[shape.pool][instance.node] = now
                elif shape and instance.step == "node":
                    self._contended.add(shape.pool)
        vacancies: Counter[str] = Counter()
        for pool, nodes in self._last_used.items():
            longest = 0 if pool in self._contended else EMPTY_NODE_SECONDS
            for node in [node for node, at in nodes.items() if now - at > longest]:
                del nodes[node]
            most = max(self._most_per_node[pool], *workers[pool].values(), 0) if nodes else 0
            self._most_per_node[pool] = most
            vacancies[pool] = most * len(nodes) - workers[pool].total()
        # A placeholder may stand in one of those vacancies, so the two are not added.
        self._room = vacancies | Counter(self.warm())

    def states(self, units: Iterable[Unit]) -> dict[str, PoolState]:
        """For the pools of one generation's units, as of the latest `observe`."""
        groups, states = worker_units(units), {}
        for pool in {shape.pool for _, shape in groups}:
            own = [unit for unit, shape in groups if shape.pool == pool]
            nodes = {one.node for unit in own for one in unit.live} - {""}
            shared = frozenset(node for node in nodes if len(self._units_on.get(node, ())) > 1)
            is_contended = pool in self._contended
            places = sum(self._placed[unit.name] for unit in own) + (0 if is_contended else self._room[pool])
            states[pool] = PoolState(places, is_contended, shared)
        return states
