"""The version of daskstack that last deployed a stack, kept in Pulumi's state so that an older one stops.

Pulumi stores a dynamic provider by its import path, so moving one needs the old path kept.
"""

import os
import secrets
from typing import Any

import pulumi
from packaging.version import Version
from pulumi import dynamic

import daskstack
from daskstack.protocol.constants import DOWNGRADE_VARIABLE


class ReleaseProvider(dynamic.ResourceProvider):
    def check(self, _olds: dict[str, Any], news: dict[str, Any]) -> dynamic.CheckResult:
        deployed, ours = _olds.get("daskstack", "0"), news["daskstack"]
        if Version(deployed) <= Version(ours) or os.environ.get(DOWNGRADE_VARIABLE) == "1":
            return dynamic.CheckResult(news, [])
        reason = (
            f"daskstack {deployed} deployed this stack, and this is the older {ours}. Upgrade it. "
            f"To downgrade the stack, add --allow-downgrade, or for plain Pulumi set {DOWNGRADE_VARIABLE}=1."
        )
        return dynamic.CheckResult(news, [dynamic.CheckFailure("daskstack", reason)])

    def create(self, props: dict[str, Any]) -> dynamic.CreateResult:
        return dynamic.CreateResult(secrets.token_hex(8), props)

    def update(self, _id: str, _olds: dict[str, Any], _news: dict[str, Any]) -> dynamic.UpdateResult:
        return dynamic.UpdateResult(_news)


class Release(dynamic.Resource, module="daskstack", name="Release"):
    def __init__(self, name: str, opts: pulumi.ResourceOptions) -> None:
        # Retained, because there is nothing to delete, and a release without this module could not try.
        own = pulumi.ResourceOptions(retain_on_delete=True)
        super().__init__(ReleaseProvider(), name, {"daskstack": daskstack.__version__}, opts.merge(own))
