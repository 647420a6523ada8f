"""The parts of Kubernetes' pod spec that the chart and the operator share."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic.alias_generators import to_snake

from daskstack.importing.draft import Draft, number
from daskstack.importing.source import Value, is_false
from daskstack.protocol.quantities import parse_bytes, parse_cores
from daskstack.spec.pod_template import DISK_RESOURCE
from daskstack.spec.values import as_data

VARIABLE_REFERENCE = re.compile(r"\$\(\w+\)")

_OLDEST_DASK_YEAR = 2025
_WIRING = ("DASK_SCHEDULER_ADDRESS", "DASK_WORKER_NAME")
# Volume sources that a stack file has a key for: that key, and the field with the object's name.
_SHORT_SOURCES = {
    "persistentVolumeClaim": ("claim", "claimName"),
    "configMap": ("config_map", "name"),
    "secret": ("secret", "secretName"),
}


def carry_image(draft: Draft, image: str, source: Value) -> None:
    release = re.fullmatch(r"(?:ghcr\.io/dask|daskdev)/dask:([0-9]{1,4})\..*", image)
    if draft.put("image", image, source) and release and int(release[1]) < _OLDEST_DASK_YEAR:
        source.note(f"daskstack needs Dask {_OLDEST_DASK_YEAR}.1 or later. Choose a newer tag.")


def carry_placement(draft: Draft, pod: Value) -> None:
    draft.copy_map("node_selector", pod["nodeSelector"])
    for toleration in pod["tolerations"].items():
        given: dict[str, object] = {
            to_snake(key): one.text() for key, one in toleration.entries().items() if one
        }
        if seconds := toleration["tolerationSeconds"]:
            given["toleration_seconds"] = number(seconds.text())
        draft.put("tolerations", [given], toleration)
    draft.copy_text("service_account", pod["serviceAccountName"])
    if "priority_class" in draft.kind.model_fields:
        draft.copy_text("priority_class", pod["priorityClassName"])


def carry_pull_secrets(draft: Draft, secrets: Value) -> None:
    for secret in secrets.items():
        name = secret if isinstance(secret.data, str) else secret["name"]
        draft.put("image_pull_secrets", [name.text()], secret)


def carry_resources(draft: Draft, resources: Value) -> None:
    for name, key, parse in (
        ("cpu", "cpu", parse_cores),
        ("memory", "memory", parse_bytes),
        ("nvidia.com/gpu", "gpus", float),
        (DISK_RESOURCE, "disk", parse_bytes),
    ):
        if key not in draft.kind.model_fields:
            continue
        limit, request = resources["limits"][name], resources["requests"][name]
        if not (draft.copy_number(key, limit) and request):
            if draft.copy_number(key, request) and key == "disk":
                request.note("disk is also a limit, past which a worker is evicted. Raise it if need be.")
        elif not is_same(parse, limit.text(), request.text()):
            request.note(f"a pod requests what it is limited to, so this became {limit.text()}.")
    if "cpu_limit" in draft.kind.model_fields and "cpu" in draft.keys:
        # The namespace's quota may demand it.
        draft.copy_number("cpu_limit", resources["limits"]["cpu"])


def is_same(parse: Callable[[Any], float], one: object, other: object) -> bool:
    with suppress(ValueError):
        return parse(one) == parse(other)
    return False


def carry_env(draft: Draft, env: Value) -> None:
    for variable in env.items():
        name, reference = variable["name"].text(), variable["valueFrom"]["secretKeyRef"]
        if name in _WIRING:
            variable.leave(f"daskstack connects and names workers itself, so {name} is left out.")
        elif reference:
            secret = {"secret": reference["name"].text(), "key": reference["key"].text()}
            draft.put("env", {name: secret | _flag("optional", reference["optional"])}, variable)
        elif variable["valueFrom"]:
            variable.leave(f"{name} is left out: a variable is text, or a Secret's key.")
        elif VARIABLE_REFERENCE.search(variable["value"].text().replace("$$", "")):
            variable.leave(f"{name} is left out: $(NAME) is not expanded. Write its value in full.")
        else:
            # Kubernetes reads $$ as $, while a stack file's text is literal.
            draft.put("env", {name: variable["value"].text().replace("$$", "$")}, variable)


def carry_volumes(draft: Draft, volumes: Value, mounts: Value) -> None:
    by_name = {str(volume["name"].data): volume for volume in volumes.items()}
    for mount in mounts.items():
        name = mount["name"].text()
        if name not in by_name:
            mount.leave(f"left out: no volume is named {name!r}.")
        elif name in draft.keys.get("volumes", {}):
            mount.leave("left out: a volume has one mount_path. Declare it again under another name.")
        else:
            place = {to_snake(key): mount[key].text() for key in ("mountPath", "subPath") if mount[key]}
            volume = place | _flag("read_only", mount["readOnly"]) | _volume_source(by_name[name])
            draft.put("volumes", {name: volume}, mount)


def _volume_source(volume: Value) -> dict[str, Any]:
    source = {kind: options or {} for kind, options in volume.take().items() if kind != "name"}
    for kind, (key, name_field) in _SHORT_SOURCES.items():
        if list(source) == [kind] and list(volume[kind].entries()) == [name_field]:
            return {key: volume[kind][name_field].text()}
    try:
        # Kubernetes takes a volume with no source for an empty folder.
        return {"source": as_data(source) or {"emptyDir": {}}}
    except ValueError as error:
        volume.refuse(str(error))


def _flag(key: str, source: Value) -> dict[str, Any]:
    text = source.text()
    return {key: True if text.lower() == "true" else text} if text and not is_false(text) else {}
