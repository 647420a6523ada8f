"""Reading and writing `recorded/`, which holds what an earlier release left behind.

The state's secrets stay encrypted, under a passphrase that protects nothing. What belongs to one machine
or one cluster is kept as `{{name}}`.
"""

import base64
import json
import re
import shutil
import sys
from pathlib import Path

from daskstack.deploy.pulumi_stack import PulumiStack
from daskstack.host.project import Project
from daskstack.protocol.constants import CODE_ARCHIVE, PRELOAD_SCRIPT

FOLDER = Path(__file__).with_name("recorded")
PROJECT = FOLDER / "project"
API = FOLDER / "api.json"
ENVIRONMENTS = ("dev", "staging", "prod")
# Kubernetes' provider makes one up for each object. With one for all, one command restores them.
FIELD_MANAGER = "pulumi-kubernetes-recorded"
ADVICE = "If users can afford this, run `make record-upgrade` and tell them what to do."

# Where the source was, when it ran, and Kubernetes' own bookkeeping.
_NOISE = ("sourcePosition", "stackTrace", "created", "modified", "managedFields")
_EARLIER_CODE = base64.b64encode(b"the code of an earlier release").decode()


def lay_out(workspace, **keys):
    """Make the workspace a copy of the recorded project, with `keys` added to its environment's file."""
    shutil.copytree(PROJECT, workspace.root, dirs_exist_ok=True)
    project = Project(workspace.root)
    project.stack_file(workspace.env).rename(project.stack_file("example"))
    # Or the fixtures would one day be due for renewal, which replaces Secrets.
    workspace.write_stack({"extends": "example.yaml", "certificates": {"validity": "100y"}} | keys)
    project.state.mkdir(parents=True)
    project.passphrase_file.write_text("fixture")


def restore(workspace, places=None, **keys):
    """Give the workspace the recorded project and state. Returns the state's resources."""
    lay_out(workspace, **keys)
    text = _state_file(workspace.env).read_text()
    for name, value in _places(workspace, places).items():
        text = text.replace("{{" + name + "}}", value)
    file = workspace.root / "state.json"
    file.write_text(text)
    PulumiStack(Project(workspace.root), workspace.env).create()
    workspace.pulumi("stack", "import", "--file", file)
    return json.loads(text)["deployment"]["resources"]


def resources(env):
    return json.loads(_state_file(env).read_text())["deployment"]["resources"]


def outputs_files(env="*"):
    """Of every version of the format, the oldest first."""
    return sorted(FOLDER.glob(f"outputs/v*/{env}.json"), key=lambda file: (int(file.parent.name[1:]), file))


def save(workspace, places=None):
    """Keep the state and the outputs of a stack that is up."""
    state = json.loads(workspace.pulumi("stack", "export").stdout, object_hook=_trimmed)
    outputs = workspace.outputs["daskstack"]
    files = {
        _state_file(workspace.env): state,
        FOLDER / f"outputs/v{outputs['version']}/{workspace.env}.json": (
            outputs | {"tls": outputs["tls"] | {"key": "{{key}}"}}
        ),
    }
    for file, content in files.items():
        text = re.sub(r"pulumi-kubernetes-[0-9a-f]{8}", FIELD_MANAGER, json.dumps(content, indent=1)) + "\n"
        for name, value in _places(workspace, places).items():
            text = text.replace(value, "{{" + name + "}}")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)


def places_in(bed, hardware):
    return {
        "kubeconfig": str(bed.kubeconfig),
        "api_server": hardware.dns_endpoint,
        "cluster_authority": hardware.authority,
    }


def losses(workspace):
    """What `up` would replace or delete."""
    # Kubernetes' provider replaces these two for any new content, and no workload goes with them.
    harmless = [
        ("replace", "kubernetes:core/v1:ConfigMap", f"{workspace.env}-code"),
        ("replace", "kubernetes:core/v1:Secret", f"{workspace.env}-outputs"),
    ]
    return [one for one in workspace.changes() if one[0] in ("replace", "delete") and one not in harmless]


def _state_file(env):
    return FOLDER / "state" / f"{env}.json"


def _places(workspace, places):
    return {"project": str(workspace.root), "python": sys.executable} | (places or {})


def _trimmed(entries):
    return {
        key: _EARLIER_CODE if key.endswith((CODE_ARCHIVE, PRELOAD_SCRIPT)) else value
        for key, value in entries.items()
        if key not in _NOISE
    }
