"""The few calls that the controller makes to Kubernetes, on the HTTP client that Dask's images have."""

import asyncio
import contextlib
import json
import logging
import os
import re
import ssl
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlencode

from tornado.httpclient import HTTPClientError
from tornado.simple_httpclient import SimpleAsyncHTTPClient

from daskstack.controller.kubernetes import streams
from daskstack.loops import Backoff

logger = logging.getLogger(__name__)

Object = dict[str, Any]

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_GROUPS = {
    "deployments": "apis/apps/v1",
    "replicasets": "apis/apps/v1",
    "jobs": "apis/batch/v1",
    "cronjobs": "apis/batch/v1",
}
_REQUEST_SECONDS = 15
# Also the longest that a watch can be dead without our knowing.
_WATCH_SECONDS = 60
_LONGEST_RETRY_SECONDS = 3
_PAGE = 100
_CONNECTIONS = 40
# The rest are for lists and watches.
_CHANGES_AT_ONCE = 24


class ApiError(OSError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Kubernetes answered {status}: {message}")
        self.status = status
        # The server's own sentence, from an answer that may have been cut short.
        found = re.search(r'"message":\s*"((?:[^"\\]|\\.)*)', message)
        self.explanation = found[1].replace('\\"', '"') if found else message


class Api:
    def __init__(self, server: str, namespace: str, token_file: Path, context: ssl.SSLContext | None) -> None:
        self._server, self._namespace, self._token_file, self._context = (
            server,
            namespace,
            token_file,
            context,
        )
        self._http = SimpleAsyncHTTPClient(force_instance=True, max_clients=_CONNECTIONS, max_body_size=2**40)
        # Tornado has a queue of its own, but a request's timeout runs while it waits there.
        self._turns = asyncio.Semaphore(_CHANGES_AT_ONCE)

    @classmethod
    def in_cluster(cls) -> "Api":
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        context = ssl.create_default_context(cafile=_ACCOUNT / "ca.crt")
        # Python 3.13 turned this on, and the authorities of many clusters do not pass it.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return cls(server, (_ACCOUNT / "namespace").read_text().strip(), _ACCOUNT / "token", context)

    async def call(
        self,
        method: str,
        path: str,
        query: dict[str, Any] | None = None,
        body: Object | None = None,
        stream: Callable[[bytes], None] | None = None,
    ) -> bytes:
        try:
            response = await self._http.fetch(
                self._url(path, query),
                method=method,
                headers={
                    **self._identity(),
                    "Content-Type": "application/merge-patch+json"
                    if method == "PATCH"
                    else "application/json",
                },
                body=json.dumps(body) if body else None,
                ssl_options=self._context,
                connect_timeout=_REQUEST_SECONDS,
                request_timeout=_REQUEST_SECONDS + (_WATCH_SECONDS if stream else 0),
                streaming_callback=stream,
            )
        except HTTPClientError as error:
            answer = error.response
            if answer and (pause := answer.headers.get("Retry-After", "")).isdigit():
                await asyncio.sleep(min(int(pause), _REQUEST_SECONDS))
            text = answer.body.decode(errors="replace")[:500] if answer and answer.body else str(error)
            raise ApiError(error.code, text) from None
        return response.body

    async def change(
        self, method: str, path: str, patch: Object | None = None, query: dict[str, Any] | None = None
    ) -> None:
        """Patch or delete an object, which may be gone already."""
        try:
            async with self._turns:
                await self.call(method, path, query, patch)
        except ApiError as error:
            if error.status != 404:
                raise

    async def stream(self, path: str, query: dict[str, Any], *, is_slow: bool) -> AsyncGenerator[bytes, None]:
        """The body of a GET, on a connection of its own. One that `is_slow` may be silent for any time."""
        body = streams.get(
            self._url(path, query), self._identity(), self._context, _REQUEST_SECONDS, is_slow=is_slow
        )
        try:
            async with contextlib.aclosing(body):
                async for chunk in body:
                    yield chunk
        except streams.StatusError as error:
            raise ApiError(error.status, f"cannot read {path}") from None

    def _url(self, path: str, query: dict[str, Any] | None) -> str:
        group = _GROUPS.get(path.partition("/")[0], "api/v1")
        return f"{self._server}/{group}/namespaces/{self._namespace}/{path}?{urlencode(query or {})}"

    def _identity(self) -> dict[str, str]:
        # Read every time, because the kubelet rotates it.
        token = self._token_file.read_text().strip()
        return {"Authorization": f"Bearer {token}", "User-Agent": "daskstack-controller"}


class Mirror:
    """Follows the objects of one kind, through outages and expired watches."""

    def __init__(
        self, api: Api, kind: str, selector: dict[str, str], on_object: Callable[[Object, bool], None]
    ) -> None:
        """`on_object` gets each object, and whether it still exists."""
        self._api, self._kind, self._selector, self._on_object = api, kind, selector, on_object
        self._names: set[str] = set()
        self._version: str | None = None
        self._partial_line = b""

    async def start(self) -> None:
        await self._retrying(self._list)

    async def follow(self) -> NoReturn:
        try:
            while True:
                await self._retrying(self._watch if self._version else self._list)
        finally:
            self._version = None  # a failed watch may have skipped objects, so a restart must list them

    async def _retrying(self, attempt: Callable[[], Any]) -> None:
        backoff = Backoff(0.1, _LONGEST_RETRY_SECONDS)
        while True:
            try:
                await attempt()
                return
            except (OSError, ValueError) as error:
                logger.warning("Cannot read %s, will retry: %s", self._kind, error)
                await backoff.wait()
                # What was missed meanwhile may be gone from the server's history.
                attempt = self._list

    async def _list(self) -> None:
        stale, page_token = set(self._names), ""
        while True:
            query = self._selector | {"limit": _PAGE, "continue": page_token}
            page = json.loads(await self._api.call("GET", self._kind, query))
            for item in page["items"]:
                stale.discard(item["metadata"]["name"])
                self.take(item, exists=True)
            if not (page_token := page["metadata"].get("continue")):
                break
        for name in stale:
            self.take({"metadata": {"name": name}}, exists=False)
        self._version = page["metadata"]["resourceVersion"]

    async def _watch(self) -> None:
        self._partial_line = b""
        query = self._selector | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._version,
            "timeoutSeconds": _WATCH_SECONDS,
        }
        await self._api.call("GET", self._kind, query, stream=self._take_chunk)
        await asyncio.sleep(0.05)  # a server that ends every watch at once must not make us spin

    def _take_chunk(self, chunk: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        for line in lines:
            event: Object = json.loads(line) if line.startswith(b'{"type"') else {"type": "ERROR"}
            if event["type"] == "ERROR":
                self._version = None
            elif self._version:
                self._version = event["object"]["metadata"]["resourceVersion"]
                if event["type"] != "BOOKMARK":
                    self.take(event["object"], exists=event["type"] != "DELETED")

    def take(self, item: Object, *, exists: bool) -> None:
        """Also for an object that the caller has just made."""
        (self._names.add if exists else self._names.discard)(item["metadata"]["name"])
        self._on_object(item, exists)
