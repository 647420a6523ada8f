"""Pulumi components. `DaskStack` builds a whole stack; the others add to one, or hold one."""

from importlib import import_module
from typing import TYPE_CHECKING

from daskstack.components.model import ModelCluster, WorkerGroup
from daskstack.components.program import load_current_spec
from daskstack.components.schedule import ScheduledJob
from daskstack.components.stack import DaskStack

if TYPE_CHECKING:
    from daskstack.components.gke.cluster import GkeCluster
    from daskstack.components.gke.pool import NodePool

__all__ = [
    "DaskStack",
    "GkeCluster",
    "ModelCluster",
    "NodePool",
    "ScheduledJob",
    "WorkerGroup",
    "load_current_spec",
]

# Loaded on first use, so that the other targets do not wait for Google's SDK.
_ON_GKE = {"GkeCluster": "cluster", "NodePool": "pool"}


def __getattr__(name: str) -> object:
    if name not in _ON_GKE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.gke.{_ON_GKE[name]}"), name)
