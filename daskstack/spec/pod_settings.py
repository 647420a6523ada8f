"""What a stack, a model and a group may each say about their pods. The nearest wins."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, PlainValidator, model_validator

from daskstack.spec.base import Section
from daskstack.spec.dask_config import overlay, read_dask_config
from daskstack.spec.values import (
    Count,
    Data,
    Deferred,
    DnsLabel,
    LabelKey,
    LabelValue,
    ObjectName,
    Text,
    as_text,
    is_deferred,
    matching,
)

# Each of these follows from the stack file, and a second value would break routing, scaling or TLS.
_OWN_FLAGS = {
    "--nthreads": "Set the group's threads instead",
    "--memory-limit": "Set the group's memory instead",
    "--resources": "Set the group's resources instead",
    **dict.fromkeys(
        ("--nworkers", "--nprocs"), "A worker is one process: declare a smaller group with a larger max"
    ),
    **dict.fromkeys(
        ("--name", "--nanny", "--host", "--protocol", "--dashboard-address", "--scheduler-file"), "Remove it"
    ),
    **dict.fromkeys(("--tls-ca-file", "--tls-cert", "--tls-key"), "Remove it"),
}
VOLUME_SOURCES = ("claim", "config_map", "secret", "source")

_check_image = matching(
    r"[A-Za-z0-9][-A-Za-z0-9_.:/@+]*", "an image. Write it like registry.example.com/team/model:1.2"
)


class SecretRef(Section):
    """One key of a Kubernetes Secret in the stack's namespace."""

    secret: ObjectName
    key: Annotated[str, BeforeValidator(matching(r"[-\w.]+", "a Secret's key"))]
    optional: bool = False


class ConfigRef(Section):
    """A value or a secret from `pulumi config`."""

    config: Annotated[str, BeforeValidator(matching(r"([-\w.]+:)?[-\w.]+", "a key of Pulumi's config"))]


class Toleration(Section):
    key: LabelKey | None = None
    operator: Literal["Equal", "Exists"] | None = None
    value: LabelValue | None = None
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    toleration_seconds: Count | None = None

    @model_validator(mode="after")
    def _exists_takes_no_value(self) -> "Toleration":
        if self.operator == "Exists" and self.value:
            raise ValueError("the operator Exists takes no value. Remove one of the two.")
        if self.key is None and self.operator != "Exists":
            raise ValueError("give the taint's key, or the operator Exists to tolerate every taint.")
        return self


class Volume(Section):
    """A volume and where it is mounted. `source` takes any volume source in Kubernetes' own spelling."""

    mount_path: Annotated[str, BeforeValidator(matching(r"/[^\n:]+", "an absolute path, like /data"))]
    sub_path: Text | None = None
    read_only: bool = False
    claim: ObjectName | None = None
    config_map: ObjectName | None = None
    secret: ObjectName | None = None
    source: Data | None = None

    @model_validator(mode="after")
    def _one_source(self) -> "Volume":
        if sum(bool(getattr(self, key)) for key in VOLUME_SOURCES) != 1:
            raise ValueError("give exactly one of claim, config_map, secret and source.")
        return self


def _image(value: object) -> object:
    return value if is_deferred(value) else _check_image(value)


def _variable(value: object) -> object:
    if is_deferred(value) or isinstance(value, SecretRef | ConfigRef):
        return value
    if isinstance(value, Mapping):
        return (ConfigRef if "config" in value else SecretRef).model_validate(value)
    return "" if value is None else as_text(value)


def _not_reserved(name: str) -> str:
    if name.lower().startswith(("daskstack_", "daskstack/", "daskstack-")):
        raise ValueError(f"names that start with {name[:10]} are daskstack's own. Choose another.")
    return name


def _variables(value: object) -> object:
    # The message leaves the value out, since it may be a token.
    if not isinstance(value, Mapping):
        raise ValueError("expected a map of names and values, like {MODEL_CACHE: /tmp/models}.")
    return value


def _dump_variable(value: object) -> Any:
    return value.model_dump() if isinstance(value, SecretRef | ConfigRef) else value


def _worker_argument(value: object) -> str:
    argument = as_text(value)
    flag = argument.partition("=")[0].partition(" ")[0]
    if flag in _OWN_FLAGS:
        raise ValueError(f"daskstack sets {flag} itself. {_OWN_FLAGS[flag]}.")
    if re.match(r"--[-\w]+\s", argument):
        raise ValueError(f"an item is one argument. Write {flag}=VALUE, or give the value as the next item.")
    return argument


def _entrypoint(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError(
            "expected a list with one word to an item, like [tini, --], or [] for no entrypoint."
        )
    if value and not (program := as_text(value[0])).strip():
        raise ValueError("the first word names a program, so it cannot be empty. Write [] for no entrypoint.")
    if value and re.match(r"[^/\s]+\s|\S+\s+[-/]", program):
        raise ValueError(
            f"an item is one word, and no shell splits {program!r:.60}. Put commas between them."
        )
    return value


def _secret_name(value: object) -> object:
    return value["name"] if isinstance(value, Mapping) and set(value) == {"name"} else value


Image = Annotated[
    str | Deferred, PlainValidator(_image, json_schema_input_type=str), PlainSerializer(lambda image: image)
]
VariableName = Annotated[
    str,
    BeforeValidator(matching(r"[A-Za-z_][-A-Za-z0-9_.]*", "a variable's name. Use letters, digits and '_'")),
    AfterValidator(_not_reserved),
]
Variable = Annotated[
    str | SecretRef | ConfigRef | Deferred,
    PlainValidator(_variable, json_schema_input_type=str | SecretRef | ConfigRef),
    PlainSerializer(_dump_variable),
]
PullSecret = Annotated[ObjectName, BeforeValidator(_secret_name, json_schema_input_type=str | dict[str, str])]


class PodSettings(Section):
    image: Image | None = None
    # None keeps the image's own.
    entrypoint: Annotated[list[Text], BeforeValidator(_entrypoint)] | None = None
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] | None = None
    image_pull_secrets: list[PullSecret] = []
    env: Annotated[dict[VariableName, Variable], BeforeValidator(_variables)] = {}
    dask_config: Annotated[dict[str, Any], BeforeValidator(read_dask_config)] = {}
    node_selector: dict[LabelKey, LabelValue] = {}
    tolerations: list[Toleration] = []
    volumes: dict[Annotated[DnsLabel, AfterValidator(_not_reserved)], Volume] = {}
    labels: dict[Annotated[LabelKey, AfterValidator(_not_reserved)], LabelValue] = {}
    annotations: dict[LabelKey, Text] = {}
    service_account: ObjectName | None = None
    worker_args: list[Annotated[str, BeforeValidator(_worker_argument)]] = []

    def _merged(self, key: str, own: Any, nearer: Any) -> Any:
        return overlay(own, nearer) if key == "dask_config" else super()._merged(key, own, nearer)


def nearest(*levels: PodSettings) -> PodSettings:
    """The settings in force, from the farthest level to the nearest."""
    settings = _NO_SETTINGS
    for level in levels:
        settings = settings.overridden_by(level)
    return settings


_NO_SETTINGS = PodSettings.model_construct()
