"""A stack's namespace, through the user's own kubeconfig."""

import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from http import HTTPStatus
from typing import Any, TypeVar

import httpx
import kr8s

from daskstack.errors import ConnectError
from daskstack.loops import Backoff
from daskstack.operations.log_order import Line
from daskstack.plan.kubernetes.kinds import Kind
from daskstack.protocol.constants import CONTAINER, STACK_LABEL
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.stamped_lines import MICROSECONDS, format_second, read_line
from daskstack.runtime.news import say
from daskstack.runtime.transport.kube_api import KubeApi, RefusedError

Object = dict[str, Any]
T = TypeVar("T")

# The answers for the log of a pod that is gone, and of a container that has not started.
_NO_LOG = (HTTPStatus.NOT_FOUND, HTTPStatus.BAD_REQUEST)
# Long enough for the upgrade of a control plane that has one replica.
_OUTAGE_SECONDS = 15 * 60


class OutageError(ConnectError):
    """The API server cannot be reached, or is failing. That may pass."""


async def through_outages(request: Callable[..., Awaitable[T]], *arguments: Any, **options: Any) -> T:
    """Repeats a request while the API server is away, as pods go on without it."""
    deadline, has_complained = time.monotonic() + _OUTAGE_SECONDS, False
    backoff = Backoff(0.25, 2)
    while True:
        try:
            return await request(*arguments, **options)
        except OutageError as error:
            if time.monotonic() > deadline:
                raise
            if not has_complained:
                say(f"waiting for the API server. {error}")
                has_complained = True
        await backoff.wait()


class Namespace:
    def __init__(self, api: KubeApi, stack: str) -> None:
        self._api, self.name, self._stack = api, api.namespace, stack

    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, outputs: Outputs) -> AsyncIterator["Namespace"]:
        async with contextlib.aclosing(await KubeApi.open(outputs)) as api:
            yield cls(api, outputs.id)

    @classmethod
    @contextlib.asynccontextmanager
    async def at(cls, place: Mapping[str, str], stack: str) -> AsyncIterator["Namespace"]:
        async with contextlib.aclosing(await KubeApi.at(place)) as api:
            yield cls(api, stack)

    async def find(self, kind: Kind, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in {STACK_LABEL: self._stack, **labels}.items())
        return list((await self.call("GET", kind, params={"labelSelector": selector}))["items"])

    async def call(
        self, method: str, kind: Kind, name: str | None = None, *, body: Object | None = None, **options: Any
    ) -> Object:
        """Raises OutageError if it may work later, and otherwise RefusedError."""
        path = f"{kind.plural}/{name}" if name else kind.plural
        options |= {"version": kind.api_version, "content": json.dumps(body) if body else None}
        with self._explained(f"{method} {path}"):
            async with self._api.request(method, path, **options) as response:
                return dict(response.json())

    async def log(self, pod: str, **query: Any) -> AsyncIterator[str]:
        query["container"] = CONTAINER
        with self._explained(f"read the log of {pod}"):
            async with self._api.request(
                "GET", f"pods/{pod}/log", params=query, stream=True, timeout=None
            ) as response:
                # Not httpx's own lines, which also end at the carriage returns of a progress bar.
                rest = ""
                async for text in response.aiter_text():
                    *lines, rest = (rest + text).split("\n")
                    for line in lines:
                        yield line
                if rest:
                    yield rest

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        failure = f"Kubernetes could not {action} in {self.name}"
        try:
            yield
        except RefusedError as error:
            if (
                error.status >= HTTPStatus.INTERNAL_SERVER_ERROR
                or error.status == HTTPStatus.TOO_MANY_REQUESTS
            ):
                raise OutageError(f"{failure}: {error}") from None
            raise RefusedError(f"{failure}: {error}", error.status) from None
        except (kr8s.APITimeoutError, httpx.HTTPError, httpx.StreamError, OSError) as error:
            raise OutageError(f"{failure}: {str(error) or type(error).__name__}") from None


class Log:
    """The log of one run of a pod's container. Each reading goes on where the last one ended or broke."""

    def __init__(self, namespace: Namespace, pod: str, tail: int | None = None, since: float = 0) -> None:
        self._namespace, self._pod, self._tail, self._since = namespace, pod, tail, since
        self._latest = ""

    async def read(self, **query: Any) -> AsyncIterator[Line]:
        shown_until = self._latest
        if shown_until:
            query["sinceTime"] = shown_until
        else:
            query |= {} if self._tail is None else {"tailLines": self._tail}
            query |= {"sinceTime": format_second(int(self._since))} if self._since else {}
        try:
            async for line in self._namespace.log(self._pod, timestamps="true", **query):
                stamp, _, text = line.partition(" ")
                # The server rounds `sinceTime` down to a second.
                if stamp > shown_until:
                    self._latest = stamp
                    # The kubelet's own complaints have no time.
                    microseconds = read_line(f"{stamp} ".encode())[0]
                    moment = time.time() if microseconds is None else microseconds / MICROSECONDS
                    if moment >= self._since:
                        yield Line(moment, self._pod, text)
        except OutageError:
            pass  # the pod's status tells whether to read again
        except RefusedError as error:
            if error.status not in _NO_LOG:
                raise
