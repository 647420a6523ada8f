"""Leads a wake to a generation, and tells its caller how that comes along."""

import contextlib
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from daskstack.controller.generations import MOST_GENERATIONS, choose, is_old_client
from daskstack.controller.model import Model
from daskstack.controller.reconciler import Reconciler
from daskstack.controller.status import wake_progress
from daskstack.loops import Backoff
from daskstack.protocol.client_controller import Wake, WakeProgress
from daskstack.protocol.reports import STOPPED
from daskstack.protocol.units import scheduler_unit

_FULL = (
    f"the model runs {MOST_GENERATIONS} versions of its code and settings at once, which is the most. "
    "This job starts when those of one have ended"
)
_LONGEST_RETRY_SECONDS = 3


async def follow(model: Model, wake: Wake) -> AsyncGenerator[WakeProgress, None]:
    """Yields after every change. Ends with the model, or with the generation once that was ready."""
    chosen: Reconciler | None = None
    was_ready, backoff = False, Backoff(0.5, _LONGEST_RETRY_SECONDS)
    await model.probe()
    with contextlib.ExitStack() as keeping:
        async for _ in model.changes.follow():
            if model.declared is None:
                return
            name = chosen.name if chosen and was_ready else choose(wake, model.candidates(wake))
            if name is None and not (obstacle := _why_no_copy(model)):
                try:
                    name = await model.add_generation()
                except OSError as error:
                    obstacle = f"cannot start a scheduler beside those that are busy: {error}"
            generation = None if name is None else model.generations.get(name)
            is_pinned = name is not None and name == wake.generation
            if generation and not (was_ready or is_pinned) and _must_start_over(model, generation, wake):
                generation, obstacle = None, "taking up a new version"
            elif generation is None and name is not None:
                obstacle = "starting"
            if was_ready and (generation is None or generation.is_ending):
                return
            if generation is not chosen:
                keeping.close()
                if chosen := generation:
                    keeping.enter_context(chosen.kept_awake(wake))
            progress = _progress(model, generation) if generation else WakeProgress("", False, obstacle)
            was_ready |= progress.ready
            yield progress
            if generation is None and name is None:
                await backoff.wait()


def _why_no_copy(model: Model) -> str:
    if model.is_half_deployed:
        return "an `up` is changing the model"
    if model.copying:
        return "starting"
    return _FULL if len(model.generations) >= MOST_GENERATIONS else ""


def _must_start_over(model: Model, generation: Reconciler, wake: Wake) -> bool:
    demand = generation.attention.demand
    if is_old_client(wake) and demand and "" not in demand.codes and generation.is_unused(time.monotonic()):
        model.end(generation, STOPPED)
    has_other_code = is_old_client(wake) and demand is not None and "" not in demand.codes
    is_changing = generation.is_ending or generation.outdated_since is not None or model.is_half_deployed
    return is_changing or has_other_code


def _progress(model: Model, generation: Reconciler) -> WakeProgress:
    units = generation.units
    if (scheduler := scheduler_unit(units)) is None:
        return WakeProgress("", ready=False)
    progress = wake_progress(scheduler, generation.report, generation.health, time.monotonic())
    # Until then, an `up` would replace the scheduler under its job.
    is_safe = all(unit.is_held for unit in units) or model.is_of_earlier_release
    return replace(progress, ready=progress.ready and is_safe, generation=generation.name)
