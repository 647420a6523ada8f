"""A Job, and ConfigMaps with its script and its code, for a stack whose controller starts no jobs."""

import base64
from collections.abc import Mapping, Sequence

from daskstack.plan.kubernetes import kinds
from daskstack.protocol import job_manifest as manifests
from daskstack.protocol.job_manifest import SCRIPT, Manifest, file_name
from daskstack.protocol.job_records import JobSpec

# A ConfigMap holds 1 MiB.
LARGEST_FILE = 900_000


def job_files(name: str, script: bytes, archive: bytes) -> dict[str, dict[str, bytes]]:
    """The content of the Job's ConfigMaps, by their names. The code's archive goes in parts."""
    parts = (archive[start : start + LARGEST_FILE] for start in range(0, len(archive), LARGEST_FILE))
    code = {f"{name}-{number}": {file_name(number + 1): one} for number, one in enumerate(parts)}
    return {name: {SCRIPT: script}} | code


def job_manifest(
    scheduler: Manifest,
    name: str,
    arguments: Sequence[str],
    cores: float,
    memory: int,
    grace_seconds: int,
    *,
    config_maps: Sequence[str] = (),
    script_in_code: str = "",
) -> Manifest:
    """The scheduler's own pod, with its image, variables, volumes and identity, but running the script."""
    spec = JobSpec("", SCRIPT, list(arguments), script_in_code=script_in_code, cores=cores, memory=memory)
    files = [(one, file_name(position)) for position, one in enumerate(config_maps)]
    job = manifests.job_manifest(scheduler["spec"]["template"], name, spec, files)
    job["spec"]["template"]["spec"]["terminationGracePeriodSeconds"] = grace_seconds
    # Owned by the scheduler, so that `destroy` takes a detached job with it.
    owners = [_owner(scheduler, kinds.DEPLOYMENT)]
    return {
        "metadata": {"name": name, "labels": job["metadata"]["labels"], "ownerReferences": owners},
        # A pod that started before its script exists would wait for the kubelet's next retry.
        "spec": job["spec"] | {"suspend": True},
    }


def files_manifest(job: Manifest, name: str, files: Mapping[str, bytes]) -> Manifest:
    """`job` is the Job as the API server returned it."""
    owners = [_owner(job, kinds.JOB)]
    return {
        "metadata": {"name": name, "labels": job["metadata"]["labels"], "ownerReferences": owners},
        "binaryData": {file: base64.b64encode(content).decode() for file, content in files.items()},
    }


def _owner(owner: Manifest, kind: kinds.Kind) -> Manifest:
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": kind.api_version, "kind": kind.name, **identity}
