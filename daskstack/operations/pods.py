"""A stack's namespace, through the user's own kubeconfig."""

import contextlib
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx
import kr8s

from daskstack.contract import CONTAINER, STACK_LABEL
from daskstack.errors import ConnectError
from daskstack.runtime.kube import open_api
from daskstack.runtime.outputs import Outputs

Object = dict[str, Any]

_VERSIONS = {"deployments": "apps/v1", "jobs": "batch/v1"}
_REQUEST_SECONDS = 30


class Namespace:
    def __init__(self, api: Any, name: str, stack: str) -> None:
        self._api, self.name, self._stack = api, name, stack

    @classmethod
    async def open(cls, outputs: Outputs) -> "Namespace":
        return cls(
            await open_api(outputs), outputs.document["kubernetes"]["namespace"], outputs.document["id"]
        )

    async def find(self, kind: str, labels: dict[str, str]) -> list[Object]:
        selector = ",".join(f"{key}={value}" for key, value in {STACK_LABEL: self._stack, **labels}.items())
        return list((await self.call("GET", kind, params={"labelSelector": selector}))["items"])

    async def call(self, method: str, path: str, body: Object | None = None, **options: Any) -> Object:
        content = json.dumps(body) if body else None
        with self._explained(f"{method} {path}"):
            async with self._request(
                method, path, content=content, timeout=_REQUEST_SECONDS, **options
            ) as response:
                return dict(response.json())

    async def log(self, pod: str, **query: Any) -> AsyncIterator[str]:
        query["container"] = CONTAINER
        with self._explained(f"read the log of {pod}"):
            async with self._request(
                "GET", f"pods/{pod}/log", params=query, stream=True, timeout=None
            ) as response:
                async for line in response.aiter_lines():
                    yield line

    def _request(self, method: str, path: str, **options: Any) -> Any:
        version = _VERSIONS.get(path.partition("/")[0], "v1")
        return self._api.call_api(method, version=version, url=path, namespace=self.name, **options)

    @contextlib.contextmanager
    def _explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except (kr8s.ServerError, kr8s.APITimeoutError, httpx.HTTPError, httpx.StreamError, OSError) as error:
            raise ConnectError(f"Kubernetes could not {action} in {self.name}: {error}") from None
