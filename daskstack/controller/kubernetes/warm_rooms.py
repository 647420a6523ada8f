"""Scales the placeholders that keep `warm`, and has the awake models' images pulled onto their nodes."""

import asyncio
import json
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from daskstack.controller.kubernetes import pulls
from daskstack.controller.kubernetes.api import Api, ApiError, Mirror, Object
from daskstack.controller.kubernetes.pod_status import read_replica_failure
from daskstack.controller.platform import source_name
from daskstack.controller.warm import RETRY_SECONDS, Pull, plan_pulls
from daskstack.loops import first_to_end, supervise
from daskstack.protocol import constants
from daskstack.protocol.messages import from_data
from daskstack.protocol.units import Unit, UnitKind, worker_units
from daskstack.protocol.warm import Claim, Room, placeholders

logger = logging.getLogger(__name__)

# Well within a cluster autoscaler's 10 s, so that it adds no node for a placeholder that is about to go.
_TICK_SECONDS = 0.25
_AFTER_FAILURE_SECONDS = 3


@dataclass(frozen=True)
class _Group:
    """A model's group that has `warm`, as the latest `up` declared it."""

    room: str
    warm: int
    source: Object
    images: str


class WarmRooms:
    """Keeps nothing that the Deployments and pods do not tell a new controller."""

    def __init__(self, api: Api, stack: str, units: Callable[[], list[Unit]]) -> None:
        """`units` gives those of all models, and must be complete before `start`."""
        self._api, self._units = api, units
        self._rooms: dict[str, Room] = {}
        self._deployments: dict[str, Object] = {}
        self._groups: dict[str, _Group] = {}
        # By pod: the room and node of a placeholder that has one, and a scheduler's unit and time of birth.
        self._placed: dict[str, tuple[str, str]] = {}
        self._schedulers: dict[str, tuple[str, str]] = {}
        self._pulls: dict[str, Pull] = {}
        # The pulls whose pods the API server would not take.
        self._refused: set[str] = set()
        self._is_used = asyncio.Event()
        ours = f"{constants.STACK_LABEL}={stack}"
        roles = ",".join((constants.WARM_ROLE, constants.PULL_ROLE, UnitKind.SCHEDULER.value))
        self._declared = Mirror(
            api, "deployments", {"labelSelector": f"{ours},{constants.ROOM_LABEL}"}, self.take_deployment
        )
        self._pods = Mirror(
            api, "pods", {"labelSelector": f"{ours},{constants.ROLE_LABEL} in ({roles})"}, self.take_pod
        )

    def start(self) -> "asyncio.Task[None]":
        return supervise("The care of warm room", self._run)

    def scheduled(self) -> dict[str, int]:
        """By pool, the placeholders that have a node."""
        return Counter(self._rooms[room].pool for room, _ in self._placed.values() if room in self._rooms)

    def take_deployment(self, deployment: Object, exists: bool) -> None:
        metadata = deployment["metadata"]
        name, annotations = metadata["name"], metadata.get("annotations", {})
        self._rooms.pop(name, None)
        self._groups.pop(name, None)
        before = self._deployments.pop(name, {})
        if not exists or "deletionTimestamp" in metadata:
            return
        try:
            if text := annotations.get(constants.ROOM_ANNOTATION):
                self._rooms[name], self._deployments[name] = from_data(Room, json.loads(text)), deployment
                self._is_used.set()
                if (failure := read_replica_failure(deployment)) and not read_replica_failure(before):
                    logger.warning("%s cannot keep room: %s", name, failure)
            # A generation's copy has the label but not this, and goes by its source.
            elif text := annotations.get(constants.WARM_ANNOTATION):
                source = pulls.source_of(deployment["spec"]["template"]["spec"])
                room = metadata["labels"][constants.ROOM_LABEL]
                self._groups[name] = _Group(room, int(text), source, pulls.digest(source))
        except ValueError as error:
            logger.warning("Keeping no room for %s, whose annotations were edited: %s", name, error)

    def take_pod(self, pod: Object, exists: bool) -> None:
        metadata = pod["metadata"]
        name, labels = metadata["name"], metadata.get("labels", {})
        self._placed.pop(name, None)
        self._schedulers.pop(name, None)
        self._refused.discard(name)
        before = self._pulls.pop(name, None)
        if not exists or "deletionTimestamp" in metadata:
            return
        if (role := labels[constants.ROLE_LABEL]) == constants.PULL_ROLE:
            self._pulls[name], fault = pulls.read(pod, before.since if before else time.monotonic())
            if fault and self._pulls[name] != before:
                logger.warning("%s cannot pull ahead: %s", name, fault)
        elif pod["status"].get("phase") in ("Succeeded", "Failed"):
            return
        elif role != constants.WARM_ROLE:
            self._schedulers[name] = labels[constants.UNIT_LABEL], metadata["creationTimestamp"]
        elif node := pod["spec"].get("nodeName"):
            self._placed[name] = labels[constants.ROOM_LABEL], node

    async def tend(self, now: float) -> None:
        units = self._units()
        awake = sorted(self._awake_groups(units), key=lambda one: one[0], reverse=True)
        claims = [Claim(group.room, group.warm, headroom) for _, group, headroom in awake]
        # A ResourceQuota counts placeholders, and a pod that it keeps from being made can preempt none.
        if any(unit.replicas and unit.blocked and unit.blocked.outlook == "capacity" for unit in units):
            claims = []
        for name, count in placeholders(self._rooms, claims).items():
            if (deployment := self._deployments.get(name)) and deployment["spec"]["replicas"] != count:
                logger.info("%s: %d -> %d", name, deployment["spec"]["replicas"], count)
                await self._api.change("PATCH", f"deployments/{name}/scale", {"spec": {"replicas": count}})
                deployment["spec"]["replicas"] = count
        await self._pull_ahead([group for _, group, _ in awake], now)

    async def _run(self) -> None:
        # All of them first: a room that is seen before its groups would be emptied.
        await self._declared.start()
        await first_to_end(self._declared.follow(), self._once_used())

    async def _once_used(self) -> None:
        await self._is_used.wait()
        await self._pods.start()
        await first_to_end(self._pods.follow(), self._keep_tending())

    async def _keep_tending(self) -> NoReturn:
        while True:
            try:
                await self.tend(time.monotonic())
            except OSError as error:
                logger.warning("Cannot keep warm room, will retry: %s", error)
                await asyncio.sleep(_AFTER_FAILURE_SECONDS)
            await asyncio.sleep(_TICK_SECONDS)

    def _awake_groups(self, units: list[Unit]) -> Iterator[tuple[str, _Group, int]]:
        """For each awake generation's: when it woke, and how many workers it may still add."""
        born = dict(self._schedulers.values())
        # A scheduler that has no pod yet is the newest, as "now" sorts after any date.
        woken = {
            (unit.declaration.model, unit.declaration.generation): born.get(unit.name, "now")
            for unit in units
            if unit.replicas and unit.kind is UnitKind.SCHEDULER
        }
        for unit, shape in worker_units(units) if woken else ():
            generation = unit.declaration.generation
            since = woken.get((unit.declaration.model, generation))
            if since and (group := self._groups.get(source_name(unit.name, generation))):
                yield since, group, shape.max - unit.replicas

    async def _pull_ahead(self, groups: list[_Group], now: float) -> None:
        rooms_on: dict[str, list[str]] = defaultdict(list)
        for room, node in sorted(set(self._placed.values())):
            rooms_on[node] += [room] if room in self._rooms else []
        wanted = {
            node: [group.images for group in groups if self._is_served(group, rooms)]
            for node, rooms in rooms_on.items()
        }
        sources = {group.images: group.source for group in groups}
        begin, remove = plan_pulls(wanted, sources, self._pulls, now)
        # Made before the first wait, during which a room may go.
        pods = [pulls.pod(self._deployments[rooms_on[node][0]], node, sources[one]) for node, one in begin]
        for name in remove:
            if name not in self._refused:
                await self._api.change("DELETE", f"pods/{name}")
            self._refused.discard(name)
            self._pulls.pop(name, None)
        for pod in pods:
            await self._begin(pod, now)

    def _is_served(self, group: _Group, rooms: list[str]) -> bool:
        own = self._rooms.get(group.room)
        return own is not None and any(self._rooms[room].holds(own) for room in rooms)

    async def _begin(self, pod: Object, now: float) -> None:
        name, (pull, _) = pod["metadata"]["name"], pulls.read(pod, now)
        try:
            await self._api.call("POST", "pods", body=pod)
        except ApiError as error:
            if error.status == 409:
                return  # the watch has yet to bring it, or its predecessor to go
            if not 400 <= error.status < 500:
                raise
            logger.warning("%s cannot pull ahead, will retry in %d s: %s", name, RETRY_SECONDS, error)
            pull = Pull(pull.node, pull.images, "refused", now)
            self._refused.add(name)
        self._pulls.setdefault(name, pull)
