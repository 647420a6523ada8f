"""The store of a stack on a cluster: a ConfigMap for each item."""

import base64
import json
from collections.abc import AsyncIterator

from daskstack.controller.kubernetes.api import Api, ApiError, Object
from daskstack.controller.kubernetes.copies import owned_metadata
from daskstack.controller.store import Store
from daskstack.protocol.constants import CONTROLLER, ROLE_LABEL, STACK_LABEL

# The key of an item's content in its ConfigMap.
KEY = "content"
# Each may be close to 1 MB, and the controller's pod is small.
_PAGE = 20


class MapStore(Store):
    def __init__(self, api: Api, stack: str) -> None:
        self._api, self._stack = api, stack
        self._account: Object | None = None

    def map_name(self, shelf: str, name: str) -> str:
        """With dots, which no other name has, so that the stacks `a` and `a-jobs` can share a namespace."""
        return f"{self._stack}.{shelf}.{name}"

    async def read_all(self, shelf: str) -> AsyncIterator[tuple[str, bytes]]:
        query = {"labelSelector": self._selector(shelf), "limit": _PAGE, "continue": ""}
        while True:
            page = json.loads(await self._api.call("GET", "configmaps", query))
            for item in page["items"]:
                yield item["metadata"]["name"].rpartition(".")[2], _content(item)
            query["continue"] = page["metadata"].get("continue")
            if not query["continue"]:
                return

    async def read(self, shelf: str, name: str) -> bytes | None:
        try:
            return _content(json.loads(await self._api.call("GET", self._path(shelf, name))))
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def write(self, shelf: str, name: str, content: bytes) -> None:
        body = {"binaryData": {KEY: base64.b64encode(content).decode()}}
        try:
            await self._api.call("PATCH", self._path(shelf, name), body=body)
        except ApiError as error:
            if error.status != 404:
                raise
            labels = {STACK_LABEL: self._stack, ROLE_LABEL: shelf}
            metadata = owned_metadata(self.map_name(shelf, name), labels, await self.owner())
            await self._api.call("POST", "configmaps", body={"metadata": metadata, **body})

    async def delete(self, shelf: str, name: str) -> None:
        await self._api.change("DELETE", self._path(shelf, name))

    async def owner(self) -> Object:
        """The controller's ServiceAccount, which only `destroy` removes. It has its Deployment's name."""
        if self._account is None:
            query = {"labelSelector": self._selector(CONTROLLER)}
            if not (found := json.loads(await self._api.call("GET", "deployments", query))["items"]):
                raise OSError("the controller's Deployment has gone")
            path = f"serviceaccounts/{found[0]['metadata']['name']}"
            self._account = json.loads(await self._api.call("GET", path))
        return self._account

    def _selector(self, role: str) -> str:
        return f"{STACK_LABEL}={self._stack},{ROLE_LABEL}={role}"

    def _path(self, shelf: str, name: str) -> str:
        return f"configmaps/{self.map_name(shelf, name)}"


def _content(config_map: Object) -> bytes:
    return base64.b64decode(config_map.get("binaryData", {}).get(KEY, ""))
