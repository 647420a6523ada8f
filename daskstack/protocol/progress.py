"""How far a start has come, as a scheduler tells it and as users read it."""

from dataclasses import dataclass

from daskstack.errors import count
from daskstack.protocol.messages import Message
from daskstack.protocol.units import Step

# The Dask event topic of `ProgressReport`. Only subscribers get one, and Dask's event log keeps none.
PROGRESS_TOPIC = "daskstack-progress"
STEP_WORDS: dict[Step, str] = {
    "node": "waiting for a node",
    "image": "pulling the image",
    "process": "starting",
}


@dataclass(frozen=True)
class Progress:
    """The start of a group's missing workers, or without `group`, of a scheduler."""

    # Such as "pulling the image".
    doing: str
    seconds: float = 0
    # 0 if no start like it has been measured.
    usual_seconds: float = 0
    # What is amiss, in Kubernetes' words. Empty while the start takes its ordinary course.
    trouble: str = ""
    group: str = ""
    serving: int = 0
    wanted: int = 0
    tasks: int = 0


@dataclass(frozen=True)
class ProgressReport(Message):
    """All of a model's starts. It comes when they change, and before any sentence about them."""

    OP = "progress"
    starts: list[Progress]


def headcount(group: str, serving: int, wanted: int, tasks: int = 0) -> str:
    """How each sentence about a group's wait begins."""
    return f"{group}: {serving} of {wanted} workers" + (f", {count(tasks, 'task')} waiting" if tasks else "")


def describe_step(doing: str, seconds: float | None, usual_seconds: float, detail: str = "") -> str:
    """Such as "waiting for a node, 42 s (usually 95 s)"."""
    so_far = "" if seconds is None else f", {int(seconds)} s"
    usual = f" (usually {max(round(usual_seconds), 1)} s)" if usual_seconds else ""
    return f"{doing}{so_far}{usual}" + (f". {detail}" if detail else "")
