"""A Kubernetes pod that a group's pods start from, as users of dask-kubernetes have them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from daskstack.errors import SpecError
from daskstack.protocol.quantities import parse_disk
from daskstack.spec.values import as_data, as_text
from daskstack.spec.yaml_reader import read_document

_PROGRAM = re.compile(r"(?:\S*/)?(?:python\S* -m )?dask[- ](?P<cuda>cuda[- ])?worker")
_LONGEST_PROGRAM = 5
DISK_RESOURCE = "ephemeral-storage"
# How a worker finds its scheduler, names itself and listens. daskstack does that its own way.
_WIRING = (
    *("--name", "--host", "--protocol", "--scheduler-file", "--nanny", "--no-nanny"),
    *("--dashboard", "--no-dashboard", "--dashboard-address", "--bokeh", "--no-bokeh"),
    *("--tls-ca-file", "--tls-cert", "--tls-key"),
)
_SIZES = {"cpu": "cpu", "memory": "memory", "nvidia.com/gpu": "gpus"}
# Kubernetes wants text here, and people write numbers.
_TEXT_KEYS = (
    *("labels", "annotations", "nodeSelector", "matchLabels", "limits", "requests"),
    *("args", "command", "image", "value", "values"),
)
_NAMED_LISTS = {"spec": ("volumes", "initContainers"), "container": ("env", "volumeMounts")}


@dataclass(frozen=True)
class PodTemplate:
    """`keys` are the group's keys that the pod implies."""

    pod: dict[str, Any]
    keys: dict[str, Any]
    # What starts the worker, such as `tini --`, and the worker's options that no key stands for.
    command: list[str]
    options: list[str]

    @classmethod
    def read(cls, value: object) -> "PodTemplate":
        if isinstance(value, PodTemplate):
            return value
        pod = _pod(_load(Path(value)) if isinstance(value, str | Path) else value)
        container = pod["spec"]["containers"][0]
        command = container.get("command", [])
        words = [*command, *container.get("args", [])]
        start, end, is_cuda = _find_program(words)
        keys = _sizes(container) | {key: container[key] for key in ("image",) if key in container}
        if is_cuda:
            keys["worker"] = "cuda"
        options = list(_other_options(words[end:], keys))
        return cls(pod, keys, words[:start], options)

    @property
    def disk_limit(self) -> int | None:
        """Not among `keys`: the group's `disk` is also a request, and the pod's own may be lower."""
        with suppress(KeyError, ValueError):
            return parse_disk(self.pod["spec"]["containers"][0]["resources"]["limits"][DISK_RESOURCE])
        return None


def _load(path: Path) -> Any:
    try:
        if path.exists() and not path.is_file():
            raise OSError(0, "it is not a file")
        document = read_document(path, path.name)
        if document.problems:
            raise SpecError(document.problems)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. Name a pod's YAML file.") from None
    except SpecError as error:
        raise ValueError(str(error.problems[0])) from None
    return document.data


def _pod(data: object) -> dict[str, Any]:
    """The metadata and spec of a Pod, of a pod template, or of a bare pod spec."""
    if not isinstance(data, Mapping):
        raise ValueError("expected the name of a pod's YAML file, or the pod itself.")
    if data.get("kind") not in (None, "Pod"):
        raise ValueError(
            f"its kind is {data['kind']!r:.60}, not Pod. For the operator's objects, use `daskstack import`."
        )
    pod = _typed({"metadata": data.get("metadata") or {}, "spec": data.get("spec", data)})
    spec = pod.setdefault("spec", {})
    if not _is_named_list(
        spec.get("containers") if isinstance(spec, dict) else None, first_may_lack_one=True
    ):
        raise ValueError("the pod needs spec.containers: a list that starts with the worker's container.")
    worker = spec["containers"][0]
    for holder, keys in ((spec, _NAMED_LISTS["spec"]), (worker, _NAMED_LISTS["container"])):
        for key in keys:
            if holder.get(key) and not _is_named_list(holder[key]):
                raise ValueError(f"the pod's {key} must be a list of maps that each have a name.")
    for holder, key, kind in _expected_kinds(pod):
        if not isinstance(holder.get(key, kind()), kind):
            raise ValueError(f"the pod's {key} must be a {'list' if kind is list else 'map'}.")
    for word in (*worker.get("command", ()), *worker.get("args", ())):
        as_text(word)
    return dict(pod)


def _expected_kinds(pod: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str, type]]:
    """Outer values come first, so that each is known to be a map before it is looked into."""
    spec, worker = pod["spec"], pod["spec"]["containers"][0]
    yield pod, "metadata", dict
    yield from ((pod["metadata"], key, dict) for key in ("labels", "annotations"))
    yield from ((spec, key, dict) for key in ("nodeSelector", "securityContext"))
    yield from ((spec, key, list) for key in ("tolerations", "imagePullSecrets"))
    yield from ((worker, key, list) for key in ("command", "args", "ports"))
    yield from ((worker, key, dict) for key in ("resources", "securityContext", "lifecycle"))
    yield from ((worker.get("resources", {}), key, dict) for key in ("limits", "requests"))


def _is_named_list(items: object, *, first_may_lack_one: bool = False) -> bool:
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        return False
    need_names = items[1:] if first_may_lack_one else items
    return all(isinstance(item.get("name"), str) for item in need_names)


def _typed(value: Any, *, is_text: bool = False) -> Any:
    if isinstance(value, Mapping):
        items = ((as_text(key), item) for key, item in value.items() if item is not None)
        return {key: _typed(item, is_text=is_text or key in _TEXT_KEYS) for key, item in items}
    if isinstance(value, list | tuple):
        return [_typed(item, is_text=is_text) for item in value]
    typed = as_text(value) if is_text else as_data(value)
    return as_text(typed) if isinstance(typed, str) else typed


def _sizes(container: dict[str, Any]) -> dict[str, Any]:
    resources = container.get("resources", {})
    amounts = resources.get("requests", {}) | resources.get("limits", {})
    return {key: amounts[name] for name, key in _SIZES.items() if name in amounts}


def _find_program(words: list[str]) -> tuple[int, int, bool]:
    """Where the worker's own name starts and ends among the words, and whether it is dask-cuda's."""
    for start in range(len(words)):
        for end in range(start + 1, start + _LONGEST_PROGRAM + 1):
            is_split = not any(" " in word for word in words[start:end])
            if is_split and (match := _PROGRAM.fullmatch(" ".join(words[start:end]))):
                return start, end, bool(match["cuda"])
    if words:
        raise ValueError(
            "the pod's first container does not run `dask worker` or `dask cuda worker`. "
            "Give its args one word to an item, without a shell, or leave them out."
        )
    return 0, 0, False


def _other_options(words: list[str], keys: dict[str, Any]) -> Iterator[str]:
    """Turns the options that size a worker into `keys`, and yields the rest."""
    processes = int(keys["gpus"]) if keys.get("worker") and str(keys.get("gpus")).isdecimal() else 1
    starts = [index for index, word in enumerate(words) if word.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(words)], strict=False):
        flag, _, attached = words[start].partition("=")
        # The scheduler's address may stand anywhere.
        values = [word for word in words[start + 1 : end] if not re.match(r"\$\(DASK_SCHED|tcp:|tls:", word)]
        value = attached or " ".join(values)
        if flag == "--nthreads":
            keys["threads"] = int(value) * processes if value.isdecimal() else value
        elif flag == "--memory-limit":
            if processes == 1 and value not in ("auto", "0"):
                keys.setdefault("memory", value)
        elif flag == "--resources":
            pairs = (pair.partition("=") for pair in value.replace(",", " ").split())
            keys["resources"] = {name: _times(amount, processes) for name, _, amount in pairs}
        elif flag in ("--nworkers", "--nprocs"):
            if value != "1":
                raise ValueError(f"the pod has {flag} {value}, and a worker is one process. Remove it.")
        elif flag not in _WIRING:
            yield from (words[start], *values)


def _times(amount: str, factor: int) -> float | str:
    try:
        return float(amount) * factor
    except ValueError:
        return amount


Template = Annotated[
    PodTemplate,
    PlainValidator(PodTemplate.read, json_schema_input_type=str | dict[str, Any]),
    PlainSerializer(lambda template: template.pod),
]
