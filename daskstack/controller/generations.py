"""Which of a model's generations a job gets, and when one is outdated. Pure."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from daskstack.controller.platform import Template
from daskstack.protocol.client_controller import Wake
from daskstack.protocol.messages import WITH_GENERATIONS
from daskstack.protocol.units import Unit

# The generation that runs in the units which Pulumi made.
OWN = ""
# Each may have its groups' `max` of workers.
MOST_GENERATIONS = 8


@dataclass(frozen=True)
class Candidate:
    name: str
    is_awake: bool = False
    is_used: bool = False
    is_outdated: bool = False
    is_ending: bool = False
    workers: int = 0
    # As in `Demand`. None while no scheduler is attached.
    codes: Collection[str] | None = None
    # Whether other wakes are on their way to it: with code, and from clients that cannot ask for any.
    awaits_code: bool = False
    awaits_old_client: bool = False


def is_old_client(wake: Wake) -> bool:
    """It runs the image's code, and cannot tell the scheduler so."""
    return wake.version < WITH_GENERATIONS


def is_outdated(units: Iterable[Unit], templates: Iterable[Template]) -> bool:
    declared = {one.declaration.shape and one.declaration.shape.name: one.revision for one in templates}
    return {unit.group: unit.revision for unit in units} != declared


def is_half_deployed(templates: Iterable[Template]) -> bool:
    """Whether an `up` has changed some of a model's units, and not yet the rest."""
    revisions = {one.model_revision for one in templates}
    with_image = {one for one in revisions if "-" in one}
    return len({one.partition("-")[0] for one in revisions}) > 1 or len(with_image) > 1


def choose(wake: Wake, candidates: Collection[Candidate]) -> str | None:
    """The generation to try, which may have to end and start again first. None calls for a new one.

    Only a scheduler can compare files, and knows whether it is busy this instant. So it has the last word.
    """
    if any(one.name == wake.generation and not one.is_ending for one in candidates):
        return wake.generation
    warmest_first = sorted(candidates, key=lambda one: (not one.is_awake, -one.workers, one.name))
    current = [one for one in warmest_first if not one.is_outdated and not one.is_ending]
    unasked = [one for one in current if one.name not in wake.refused_by and not _is_barred(wake, one)]
    tiers = (
        [one for one in unasked if wake.code is None or wake.code in (one.codes or ())],
        # These may turn out to have the same files.
        [one for one in unasked if one.is_used and (wake.code or one.codes is None)],
        [one for one in current if not one.is_used],
        [one for one in candidates if one.name == OWN and (one.is_ending or not one.is_used)],
    )
    return next((tier[0].name for tier in tiers if tier), None)


def _is_barred(wake: Wake, candidate: Candidate) -> bool:
    return candidate.awaits_code if is_old_client(wake) else bool(wake.code) and candidate.awaits_old_client
