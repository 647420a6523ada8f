"""Turns planned Kubernetes objects into Pulumi resources."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import pulumi
from pydantic.alias_generators import to_snake

from daskstack.plan.kubernetes import kinds
from daskstack.plan.kubernetes.objects import KubeObject, Objects

# What creates pods, or hands out an address, must wait for what those use.
_WITH_PREREQUISITES = (kinds.CRON_JOB, kinds.DEPLOYMENT, kinds.INGRESS)


def create(planned: KubeObject, options: pulumi.ResourceOptions) -> Any:
    kind = planned.kind
    fields = {to_snake(key): value for key, value in planned.manifest.items()}
    if planned.is_scaled:
        options = options.merge(pulumi.ResourceOptions(ignore_changes=["spec.replicas"]))
    if planned.is_retained:
        options = options.merge(pulumi.ResourceOptions(retain_on_delete=True))
    if kind.is_custom:
        custom = import_module("pulumi_kubernetes.apiextensions").CustomResource
        return custom(planned.name, api_version=kind.api_version, kind=kind.name, **fields, opts=options)
    group, _, version = kind.api_version.rpartition("/")
    module = import_module(f"pulumi_kubernetes.{group.partition('.')[0] or 'core'}.{version}")
    return getattr(module, kind.name)(planned.name, **fields, opts=options)


def create_all(
    objects: Objects, options: pulumi.ResourceOptions, prerequisites: Sequence[pulumi.Resource]
) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for key, planned in objects.items():
        after = [made[other] for other in planned.after]
        if planned.kind in _WITH_PREREQUISITES:
            after += prerequisites
        made[key] = create(planned, options.merge(pulumi.ResourceOptions(depends_on=after)))
    return made
