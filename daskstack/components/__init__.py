"""Pulumi components. `DaskStack` builds a whole stack; the others add to one."""

from daskstack.components.model import ModelCluster, WorkerGroup
from daskstack.components.program import load_current_spec
from daskstack.components.stack import DaskStack

__all__ = ["DaskStack", "ModelCluster", "WorkerGroup", "load_current_spec"]
