"""The mounted code as a ConfigMap can hold it, kept in Pulumi's state until its source changes.

Builds of zlib compress differently, and other bytes would be a new version of every model.
Pulumi stores a dynamic provider by its import path, so moving one needs the old path kept.
"""

import base64
import secrets
from typing import Any

import pulumi
from pulumi import dynamic

from daskstack.components.code_archive import code_digest, code_files


class CompressedCodeProvider(dynamic.ResourceProvider):
    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        return dynamic.CreateResult(secrets.token_hex(8), props)

    def diff(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.DiffResult:
        return dynamic.DiffResult(changes=_olds["digest"] != _news["digest"])

    def update(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_news)


class CompressedCode(dynamic.Resource, module="daskstack", name="CompressedCode"):
    # By name, in Base64.
    files: pulumi.Output[dict[str, str]]

    def __init__(self, name: str, opts: pulumi.ResourceOptions) -> None:
        files = {file: base64.b64encode(data).decode() for file, data in code_files(compressed=True).items()}
        # Retained, because there is nothing to delete, and a release without this module could not try.
        opts = opts.merge(pulumi.ResourceOptions(retain_on_delete=True))
        super().__init__(CompressedCodeProvider(), name, {"digest": code_digest(), "files": files}, opts)
