"""Showing starts: on a terminal as one line that ticks, and elsewhere in sentences."""

import atexit
import logging
import math
import os
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from daskstack.protocol.progress import Progress, headcount
from daskstack.runtime.news import logger, say
from daskstack.runtime.progress_text import one_line
from daskstack.runtime.terminal_line import TerminalLine, is_terminal

# A wait that is over by now needs no comment.
QUIET_SECONDS = 3
_TICK_SECONDS = 0.2


class ProgressView:
    """The starts that one connection to a model has heard of."""

    def __init__(self, model: str, prefix: str = "") -> None:
        """`prefix` goes before each sentence."""
        self.model, self._prefix, self._began = model, prefix, time.monotonic()
        # The starts, when they were heard, and for how long they hold. Replaced whole, for the line's thread.
        self._heard: tuple[Sequence[Progress], float, float] = ((), 0, 0)
        # By group, the step and the trouble of the last sentence that was said.
        self._said: dict[str, tuple[str, str]] = {}

    def show(self, starts: Sequence[Progress], seconds: float = math.inf) -> None:
        """In place of the earlier ones, for `seconds` at most."""
        self._heard = (starts, time.monotonic(), seconds)
        self._said = {one.group: self._said[one.group] for one in starts if one.group in self._said}
        _board.update(self, is_shown=bool(starts) and _wants_line())

    def clear(self) -> None:
        self.show(())

    def tell(self, news: str) -> None:
        """Say a sentence, unless the line shows as much."""
        start = next((one for one in self._heard[0] if news.startswith(self._opening(one))), None)
        if start and (line := _board.line_of(self)) and _wants_line():
            step, trouble = self._said.get(start.group, ("", ""))
            is_needless = line.is_free or (line.is_at_prompt and step == start.doing)
            if is_needless and start.trouble in ("", trouble):
                return
            self._said[start.group] = (start.doing, start.trouble)
        say(self._prefix + news)

    def due(self, now: float) -> list[Progress] | None:
        """The starts to draw, with their times as of now. None once they no longer hold."""
        starts, heard_at, seconds = self._heard
        if now - heard_at > seconds:
            return None
        ticked = (replace(one, seconds=one.seconds + now - heard_at) for one in starts)
        return [one for one in ticked if min(one.seconds, now - self._began) >= QUIET_SECONDS]

    def _opening(self, start: Progress) -> str:
        return headcount(start.group, start.serving, start.wanted) if start.group else f"waking {self.model}:"


def _wants_line() -> bool:
    """Whether the news would go to a terminal, and nowhere else."""
    if not is_terminal(sys.stderr) or not logger.isEnabledFor(logging.WARNING) or logger.filters:
        return False
    handlers: list[logging.Handler] = []
    source: logging.Logger | None = logger
    while source:
        handlers += source.handlers
        source = source.parent if source.propagate else None
    return all(
        getattr(one, "stream", None) is sys.stderr and one.level <= logging.WARNING and not one.filters
        for one in handlers
    )


class _Board:
    """The one line of this process. It has a thread for as long as it has a view."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._views: dict[ProgressView, None] = {}
        self._line: TerminalLine | None = None
        self._has_ended = False

    def update(self, view: ProgressView, *, is_shown: bool) -> None:
        with self._lock:
            if not is_shown or self._has_ended:
                self._views.pop(view, None)
            else:
                self._views[view] = None
                if self._line is None:
                    line = self._line = TerminalLine()
                    threading.Thread(
                        target=self._tick, args=[line], name="daskstack line", daemon=True
                    ).start()
            self._draw()

    def line_of(self, view: ProgressView) -> TerminalLine | None:
        return self._line if view in self._views else None

    def end(self) -> None:
        with self._lock:
            self._has_ended = True
            self._views.clear()
            self._draw()

    def _tick(self, line: TerminalLine) -> None:
        while self._line is line:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                self._draw()

    def _draw(self) -> None:
        if (line := self._line) is None:
            return
        now = time.monotonic()
        starts: dict[tuple[str, str], tuple[str, Progress]] = {}
        for view in list(self._views):
            if (due := view.due(now)) is None:
                del self._views[view]
            # Two clients of one model hear of the same starts.
            starts |= {(view.model, one.group): (view.model, one) for one in due or ()}
        if self._views:
            line.draw(one_line(list(starts.values()), line.width) if _wants_line() else "")
        else:
            self._line = None
            line.close()


def _start_afresh() -> None:
    """A forked child has neither its parent's waits nor its threads."""
    global _board
    _board = _Board()


_board = _Board()
atexit.register(lambda: _board.end())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
