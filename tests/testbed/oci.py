"""Packing a directory as an OCI image archive, which containerd imports without a registry."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_MEDIA_TYPE = "application/vnd.oci.image.{}"
_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def write_archive(
    rootfs: Path,
    archive: Path,
    *,
    names: Sequence[str],
    config: Mapping[str, object],
    base: Path | None = None,
) -> None:
    """Write one image, known by each of `names`. `config` holds `Env`, `Cmd` and the like.

    `rootfs` is laid over the image in the archive `base`, which a node must have loaded before.
    """
    with tarfile.open(archive, "w") as tar:
        # Uncompressed, because every node unpacks it every time a bed starts.
        layers = read_manifest(base)["layers"] if base else []
        layers.append(_add_blob(tar, "layer.v1.tar", _layer(rootfs)))
        image = {
            "os": "linux",
            "architecture": _GO_ARCHITECTURES[platform.machine()],
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": _MEDIA_TYPE.format("manifest.v1+json"),
            "config": _add_blob(tar, "config.v1+json", _encode(image)),
            "layers": layers,
        }
        descriptor = _add_blob(tar, "manifest.v1+json", _encode(manifest))
        tags = [{**descriptor, "annotations": {"io.containerd.image.name": name}} for name in names]
        _add_file(tar, "index.json", _encode({"schemaVersion": 2, "manifests": tags}))
        _add_file(tar, "oci-layout", _encode({"imageLayoutVersion": "1.0.0"}))


def read_manifest(archive: Path) -> Any:
    digest = json.loads(_read_file(archive, "index.json"))["manifests"][0]["digest"]
    return json.loads(read_blob(archive, digest))


def read_blob(archive: Path, digest: str) -> bytes:
    return _read_file(archive, f"blobs/{digest.replace(':', '/')}")


def _read_file(archive: Path, name: str) -> bytes:
    with tarfile.open(archive) as tar:
        file = tar.extractfile(name)
        assert file is not None
        return file.read()


def _layer(rootfs: Path) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(rootfs, arcname=".", filter=_readable_by_all)
    return buffer.getvalue()


def _readable_by_all(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """Keep the builder's umask from locking a non-root container out of its own files."""
    member.uid = member.gid = 0
    member.mode |= 0o555 if member.mode & 0o100 else 0o444
    return member


def _add_blob(tar: tarfile.TarFile, kind: str, data: bytes) -> dict[str, object]:
    digest = hashlib.sha256(data).hexdigest()
    _add_file(tar, f"blobs/sha256/{digest}", data)
    return {"mediaType": _MEDIA_TYPE.format(kind), "digest": f"sha256:{digest}", "size": len(data)}


def _add_file(tar: tarfile.TarFile, name: str, data: bytes) -> None:
    member = tarfile.TarInfo(name)
    member.size = len(data)
    tar.addfile(member, io.BytesIO(data))


def _encode(document: object) -> bytes:
    return json.dumps(document).encode()
