"""Each model's memory as a ConfigMap, which goes with the Deployment of its scheduler."""

import json

from daskstack.controller.kubernetes.api import Api, ApiError
from daskstack.controller.kubernetes.copies import owned_metadata
from daskstack.protocol.constants import ROLE_LABEL, STACK_LABEL

_ROLE = "memory"


async def read(api: Api, stack: str) -> dict[str, str]:
    query = {"labelSelector": f"{STACK_LABEL}={stack},{ROLE_LABEL}={_ROLE}"}
    found = (one.get("data", {}) for one in json.loads(await api.call("GET", "configmaps", query))["items"])
    return {data.get("model", ""): data.get("memory", "") for data in found}


async def write(api: Api, stack: str, scheduler: str, model: str, text: str) -> None:
    """`scheduler` is the name of its Deployment."""
    name, content = f"{scheduler}-{_ROLE}", {"data": {"model": model, "memory": text}}
    try:
        await api.call("PATCH", f"configmaps/{name}", body=content)
    except ApiError as error:
        if error.status != 404:
            raise
        owner = json.loads(await api.call("GET", f"deployments/{scheduler}"))
        # A Deployment that is being deleted waits for what it owns.
        if "deletionTimestamp" not in owner["metadata"]:
            metadata = owned_metadata(name, {STACK_LABEL: stack, ROLE_LABEL: _ROLE}, owner)
            await api.call("POST", "configmaps", body={"metadata": metadata, **content})
