"""The running Pulumi program: its stack file, and what its stacks share."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import pulumi

from daskstack.host.project import Project
from daskstack.plan.review import load_reviewed
from daskstack.spec import StackSpec

T = TypeVar("T")

# By root resource, since the Automation API runs many programs in one process.
_shared: WeakKeyDictionary[pulumi.Resource, dict[Hashable, Any]] = WeakKeyDictionary()


def shared_by_program(key: Hashable, make: Callable[[], T]) -> T:
    """What `make` returned for the first caller with this key."""
    root = pulumi.runtime.get_root_resource()
    values = _shared.setdefault(root, {}) if root else {}
    if key not in values:
        values[key] = make()
    return cast(T, values[key])


def load_current_spec() -> StackSpec:
    """The stack file of the environment that Pulumi is running: `stacks/<stack>.yaml`."""
    env = pulumi.get_stack()
    # DaskStack tells the warnings.
    project = Project.find()
    plan, _ = load_reviewed(project.stack_file(env), env, project=project.root)
    return plan.spec
