"""What a deployment tells the code that runs in it: labels, variables, and declared shapes.

`plan` and `components` write these; the controller, the agent and the runtime read them.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any, TypeVar

STACK_LABEL = "daskstack/stack"
MODEL_LABEL = "daskstack/model"
GROUP_LABEL = "daskstack/group"
ROLE_LABEL = "daskstack/role"
UNIT_LABEL = "daskstack/unit"
DECLARATION_ANNOTATION = "daskstack/declaration"

CODE_VARIABLE = "DASKSTACK_CODE"
CONTROLLER_VARIABLE = "DASKSTACK_CONTROLLER"
DRAIN_VARIABLE = "DASKSTACK_DRAIN_SECONDS"
ENV_VARIABLE = "DASKSTACK_ENV"
GPU_FAULT_VARIABLE = "DASKSTACK_GPU_FAULT"
GROUP_VARIABLE = "DASKSTACK_GROUP"
INSTANCE_VARIABLE = "DASKSTACK_INSTANCE"
MODEL_VARIABLE = "DASKSTACK_MODEL"
OUTPUTS_VARIABLE = "DASKSTACK_OUTPUTS"
TLS_VARIABLE = "DASKSTACK_TLS"

CODE_ARCHIVE = "daskstack.zip"
PRELOAD_SCRIPT = "daskstack_preload.py"
CA_FILE, CERT_FILE, KEY_FILE = "ca.crt", "tls.crt", "tls.key"

# The roles that certificates name.
CLIENT, CONTROLLER, MODEL = "client", "controller", "model"

CONTAINER = "dask"
CONTROLLER_PORT = 8790
METRICS_PORT = 8791
SCHEDULER_PORT = 8786
HTTP_PORT = 8787
READY_PATH = "/daskstack/ready"

# The Dask event topic on which a scheduler tells its clients why they wait.
NEWS_TOPIC = "daskstack"
# And the one on which it tells them what a group's workers have installed.
ENVIRONMENT_TOPIC = "daskstack-environment"

T = TypeVar("T")


@dataclass(frozen=True)
class Shape:
    """A worker group: what one of its workers offers, and how the group may scale."""

    name: str
    default: bool = False
    cores: float = 1
    threads: int = 1
    memory: int = 2**30
    gpus: int = 0
    resources: dict[str, float] = field(default_factory=dict)
    # Dask processes in one worker. Threads and resources are those of each process.
    processes: int = 1
    min: int = 0
    max: int = 10
    idle_timeout: float = 60
    start_timeout: float = 1200
    drain_timeout: float = 300
    fallback: str | None = None

    @property
    def size(self) -> tuple[int, int, float]:
        """Orders groups from the cheapest worker to the dearest."""
        return self.gpus, self.memory, self.cores


@dataclass(frozen=True)
class Declaration:
    """What the controller knows of a unit: a model's scheduler, or one of its groups."""

    model: str
    shape: Shape | None = None
    address: str = ""
    idle_timeout: float = math.inf

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Declaration":
        data = json.loads(text)
        shape = data.get("shape") and from_fields(Shape, data["shape"])
        return from_fields(cls, data | {"shape": shape})


def certificate_name(model: str) -> str:
    """The common name in a model's certificate, which may be 64 characters at most."""
    return model if len(model) < 64 else hashlib.sha256(model.encode()).hexdigest()


def from_fields(cls: type[T], data: Mapping[str, Any]) -> T:
    """Build a dataclass from the keys that it knows: during an update, two releases run side by side."""
    known = {field.name for field in fields(cls)}  # type: ignore[arg-type]
    return cls(**{key: value for key, value in data.items() if key in known})
