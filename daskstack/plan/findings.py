"""What the checks find, and how they write sizes."""

from collections.abc import Iterable
from dataclasses import dataclass

from daskstack.errors import Problem, SpecError
from daskstack.plan.gke.nodes import Size
from daskstack.protocol.quantities import GIB, MIB
from daskstack.spec.yaml_reader import KeyPath


@dataclass(frozen=True)
class Finding:
    path: KeyPath
    message: str
    # Otherwise it is a warning.
    refuses: bool = True


def settle(findings: Iterable[Finding]) -> list[Problem]:
    """Raise every refusal in one SpecError, or else return the warnings. Each is told once."""
    distinct = dict.fromkeys(findings)
    if refusals := [Problem(one.path, one.message) for one in distinct if one.refuses]:
        raise SpecError(refusals)
    return [Problem(one.path, one.message) for one in distinct]


def describe(size: Size) -> str:
    """As a stack file would have it. Rounded down, so that a size which fits still fits when pasted."""
    memory = f"{size.memory * 10 // GIB / 10:g}Gi" if size.memory >= GIB else f"{size.memory // MIB}Mi"
    return f"cpu: {size.millicores / 1000:g}, memory: {memory}" + (
        f", gpus: {size.gpus}" if size.gpus else ""
    )
