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
            if model.declared is None or (was_ready and chosen and (chosen.is_ending or not chosen.units)):
                return
            try:
                found = chosen if was_ready and chosen else await _find(model, wake)
            except OSError as error:
                keeping.close()
                chosen = None
                yield WakeProgress("", False, f"cannot start a scheduler beside those that are busy: {error}")
                await backoff.wait()
                continue
            generation = found if isinstance(found, Reconciler) else None
            if generation is not chosen:
                keeping.close()
                if chosen := generation:
                    keeping.enter_context(chosen.kept_awake(wake))
            progress = WakeProgress("", False, found) if isinstance(found, str) else _progress(model, found)
            was_ready |= progress.ready
            yield progress


async def _find(model: Model, wake: Wake) -> Reconciler | str:
    """The generation to wait for, or why there is none yet."""
    name = choose(wake, model.candidates(wake))
    if name is not None and name == wake.generation and not model.generations[name].is_ending:
        return model.generations[name]
    if model.is_half_deployed:
        return "an `up` is changing the model"
    if name is None:
        if model.copying or len(model.generations) >= MOST_GENERATIONS:
            return "starting" if model.copying else _FULL
        return model.generations.get(await model.add_generation(), "starting")
    generation, demand = model.generations[name], model.generations[name].attention.demand
    has_other_code = is_old_client(wake) and demand is not None and "" not in demand.codes
    if has_other_code and generation.is_unused(time.monotonic()):
        model.end(generation, STOPPED)
    is_changing = has_other_code or generation.is_ending or generation.outdated_since is not None
    return "taking up a new version" if is_changing else generation


def _progress(model: Model, generation: Reconciler) -> WakeProgress:
    units = generation.units
    if (scheduler := scheduler_unit(units)) is None:
        return WakeProgress("", ready=False)
    progress = wake_progress(scheduler, generation.report, generation.health, time.monotonic())
    # Until then, an `up` would replace the scheduler under its job.
    is_safe = all(unit.is_held for unit in units) or model.is_of_earlier_release
    return replace(
        progress,
        ready=progress.ready and is_safe,
        generation=generation.name,
        usual_seconds=0 if progress.ready or progress.silent else generation.usual_wake_seconds,
    )
