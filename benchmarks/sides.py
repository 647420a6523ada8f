"""The contenders of the operator benchmark, behind one interface."""

from abc import ABC, abstractmethod
from typing import Any

from benchmarks.floor import Floor
from benchmarks.start import GROUPS, RESOURCES

# Every side has these worker groups, and a worker runs one task at a time.
LANES: dict[str, dict[str, Any]] = {
    "cpu": GROUPS["cpu"] | {"max": 4},
    "gpu": GROUPS["gpu"] | {"max": 2},
    "highmem": GROUPS["highmem"] | {"max": 1},
    "eight": GROUPS["cpu"] | {"max": 8},
}
# How often the operator looks for idle workers. It has no idle timeout to match.
IDLE_SECONDS = 5


class Side(ABC):
    name: str

    @abstractmethod
    def client(self, lane: str) -> Any: ...

    @abstractmethod
    def labels(self, lane: str) -> dict[str, str]:
        """Those of the lane's worker pods."""

    @abstractmethod
    def scale(self, lane: str, workers: int) -> None:
        """Fix the lane's size, as a user would by hand."""

    @abstractmethod
    def adapt(self, lane: str) -> None:
        """Let the lane follow its work, from zero to its `max`."""

    @abstractmethod
    def close(self) -> None: ...

    def resources(self, lane: str) -> Any:
        """What sends a task to the lane."""
        return None

    def expect(self, lane: str, tasks: int) -> None:  # noqa: B027
        """Told as work comes and ends, for a side that cannot notice."""


class DaskstackSide(Side):
    name = "daskstack"

    def __init__(self, stack: Any) -> None:
        self._clients = {model: stack.connect(model, set_as_default=False) for model in ("trace", "eight")}

    @staticmethod
    def stack_file(cluster: Any, namespace: str) -> Any:
        groups = {name: shape | {"idle_timeout": IDLE_SECONDS} for name, shape in LANES.items()}
        models = {"trace": {"groups": ["cpu", "gpu", "highmem"]}, "eight": {"groups": ["eight"]}}
        return cluster.stack(namespace, groups=groups, models=models)

    def client(self, lane: str) -> Any:
        return self._clients[self._model(lane)]

    def labels(self, lane: str) -> dict[str, str]:
        return {"daskstack/model": self._model(lane), "daskstack/group": lane}

    def scale(self, lane: str, workers: int) -> None:
        self.client(lane).cluster.scale(workers, group=lane)

    def adapt(self, lane: str) -> None:
        self.client(lane).cluster.adapt(group=lane, minimum=0, maximum=LANES[lane]["max"])

    def close(self) -> None:
        for client in self._clients.values():
            client.close()

    def resources(self, lane: str) -> Any:
        return RESOURCES.get(lane)

    @staticmethod
    def _model(lane: str) -> str:
        return "eight" if lane == "eight" else "trace"


class FloorSide(Side):
    """Knows of its work at once, and keeps no worker beyond it."""

    name = "floor"

    def __init__(self, cluster: Any, namespace: str) -> None:
        self._floor = Floor(cluster, namespace, LANES)

    def client(self, lane: str) -> Any:
        return self._floor.client

    def labels(self, lane: str) -> dict[str, str]:
        return {"floor": lane}

    def scale(self, lane: str, workers: int) -> None:
        self._floor.scale(lane, workers)

    def adapt(self, lane: str) -> None:
        pass

    def close(self) -> None:
        self._floor.client.close()

    def resources(self, lane: str) -> Any:
        return {lane: 1}

    def expect(self, lane: str, tasks: int) -> None:
        self.scale(lane, min(tasks, LANES[lane]["max"]))
