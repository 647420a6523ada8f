"""The ranges that clients and `daskstack scale` have requested for a model's groups. Pure."""

from collections.abc import Collection

from daskstack.agent.scaling.target import Bounds, agree
from daskstack.protocol.scheduler_controller import ScaleRequest
from daskstack.protocol.units import Shape


class ScaleRequests:
    """Each owner has at most one request for a group."""

    def __init__(self) -> None:
        self._requests: dict[tuple[str, str], ScaleRequest] = {}

    def __bool__(self) -> bool:
        return bool(self._requests)

    @property
    def timed(self) -> list[ScaleRequest]:
        return [request for request in self._requests.values() if request.until is not None]

    def add(self, request: ScaleRequest) -> None:
        self._requests[request.owner, request.group] = request

    def release(self, owner: str) -> None:
        self._requests = {key: one for key, one in self._requests.items() if one.owner != owner}

    def expire(self, now: float) -> None:
        self._requests = {
            key: one for key, one in self._requests.items() if one.until is None or one.until > now
        }

    def bounds(self, shape: Shape, busy_clients: Collection[str]) -> Bounds:
        """A busy client without a request counts as requesting the declared range, so none can starve it."""
        requested = {
            one.owner: Bounds(one.floor, one.ceiling)
            for one in self._requests.values()
            if one.group == shape.name
        }
        implied = [Bounds(shape.min, shape.max) for client in busy_clients if client not in requested]
        return agree(shape, [*requested.values(), *implied])
