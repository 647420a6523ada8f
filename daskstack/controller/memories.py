"""What each model's schedulers have measured, kept through their sleeps and the controller's restarts."""

import asyncio
import json
import logging
from dataclasses import replace
from typing import NoReturn

from daskstack.controller.platform import Platform
from daskstack.protocol.memory import Memory, Start, usual
from daskstack.protocol.messages import from_data, to_data
from daskstack.protocol.units import STEPS

logger = logging.getLogger(__name__)

FORMAT = 1
SAVE_SECONDS = 5


class Memories:
    def __init__(self) -> None:
        self._by_model: dict[str, Memory] = {}
        # By pool, the starts of the model that has measured one last.
        self._starts: dict[str, list[Start]] = {}
        self._unsaved: set[str] = set()

    def learn(self, model: str, learnt: Memory) -> None:
        before = self._by_model.get(model, Memory())
        if (after := before.updated(learnt)) != before:
            self._by_model[model] = after
            self._starts |= {
                pool: one for pool, one in after.starts.items() if one != before.starts.get(pool)
            }
            self._unsaved.add(model)

    def recall(self, model: str) -> Memory:
        """A model's own starts come before its pools', since much of a start is the pull of its image."""
        own = self._by_model.get(model, Memory())
        starts = dict(own.starts)
        for pool, others in self._starts.items():
            measured = {one.step for one in starts.get(pool, ())}
            for step in reversed(STEPS):
                if step not in measured and (seconds := usual(others, step)) is not None:
                    starts[pool] = [Start(seconds, step), *starts.get(pool, ())]
        return replace(own, starts=starts)

    def forget(self, model: str) -> None:
        self._by_model.pop(model, None)
        self._unsaved.discard(model)
        pools = {pool for memory in self._by_model.values() for pool in memory.starts}
        self._starts = {pool: starts for pool, starts in self._starts.items() if pool in pools}

    async def load(self, platform: Platform) -> None:
        """A memory that cannot be read costs only time, so it is measured again."""
        try:
            stored = await platform.read_memories()
        except OSError as error:
            logger.warning("Cannot read what was measured earlier, so it is measured again: %s", error)
            return
        for model, text in stored.items():
            try:
                self.learn(model, _read(text))
            except (ValueError, RecursionError) as error:
                logger.warning("%s: ignoring what was measured earlier: %s", model, error)
        self._unsaved.clear()

    async def keep_saving(self, platform: Platform) -> NoReturn:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            await self.save(platform)

    async def save(self, platform: Platform) -> None:
        due = {model: self._by_model[model] for model in self._unsaved}
        self._unsaved.clear()
        for model, memory in due.items():
            try:
                await platform.write_memory(model, json.dumps({"version": FORMAT, **to_data(memory)}))
            except OSError as error:
                logger.warning("%s: cannot store what was measured, will retry: %s", model, error)
                self._unsaved |= {model} & self._by_model.keys()


def _read(text: str) -> Memory:
    data = json.loads(text)
    if not isinstance(data, dict) or data.get("version") != FORMAT:
        raise ValueError(f"it is not of version {FORMAT}")
    return from_data(Memory, data)
