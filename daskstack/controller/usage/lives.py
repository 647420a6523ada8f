"""When each instance began and ended, by its own times. A platform writes here, and the meter reads."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace

from daskstack.protocol.identity import Identity
from daskstack.protocol.units import Declaration
from daskstack.protocol.usage import Size

# In place of a group's name, which cannot have brackets.
SCHEDULERS, JOB_PODS = "(scheduler)", "(job)"
_MOST_ENDED = 20_000

# Gives what an instance was started from, with its present price. None if that is not known just now.
Declared = Callable[[], Declaration | None]


@dataclass(frozen=True)
class Span:
    """In seconds since the epoch."""

    began: float
    ended: float | None = None
    # When it was last killed for its memory.
    ran_out_at: float | None = None


@dataclass(frozen=True)
class Life:
    instance: str
    model: str
    size: Size
    span: Span
    hourly_usd: float | None = None
    generation: str = ""
    # Whose all of its time is, if it is a job's own pod.
    job: Identity | None = None


def size_of(declaration: Declaration) -> Size:
    return Size.of(declaration.shape) if declaration.shape else Size(SCHEDULERS, gpus=declaration.gpus)


def price_of(declaration: Declaration) -> float | None:
    return declaration.price.instance_usd if declaration.price else None


class Lives:
    def __init__(self) -> None:
        self._running: dict[str, _Entry] = {}
        self._ended: deque[Life] = deque(maxlen=_MOST_ENDED)

    def note(self, instance: str, span: Span, declared: Declared) -> None:
        entry = self._running.setdefault(instance, _Entry(instance, span, declared))
        entry.span = span
        life = entry.life()
        if span.ended is not None:
            del self._running[instance]
            self._ended.extend([life] if life else [])

    def end(self, instance: str, now: float) -> None:
        """For one that has gone without a time of its own."""
        if entry := self._running.get(instance):
            self.note(instance, replace(entry.span, ended=now), entry.declared)

    def take(self) -> list[Life]:
        """Those that run, and those that have ended since the last call."""
        lives = [*self._ended, *filter(None, (entry.life() for entry in self._running.values()))]
        self._ended.clear()
        return lives


@dataclass
class _Entry:
    instance: str
    span: Span
    declared: Declared
    # The latest that was known, since an instance can outlast its unit.
    declaration: Declaration | None = None

    def life(self) -> Life | None:
        self.declaration = one = self.declared() or self.declaration
        if one is None:
            return None
        return Life(self.instance, one.model, size_of(one), self.span, price_of(one), one.generation)
