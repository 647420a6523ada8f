"""One line at the foot of a terminal's output, which makes way for whatever else the process writes."""

import contextlib
import io
import os
import sys
import threading
from typing import Any

if sys.platform != "win32":
    import termios

_CLEAR_REST = "\x1b[K"
_USUAL_COLUMNS = 80


def is_terminal(stream: object) -> bool:
    """False for a stand-in, as of Jupyter or Rich, whose owner draws the screen."""
    if sys.platform == "win32" or os.environ.get("TERM") == "dumb":
        return False
    return isinstance(stream, io.TextIOWrapper) and not stream.closed and stream.isatty()


class TerminalLine:
    """On stderr, until it is closed. Any thread may use it."""

    def __init__(self) -> None:
        self._descriptor, self._pid = sys.stderr.fileno(), os.getpid()
        # Reentrant, since a signal's handler may print.
        self._lock = threading.RLock()
        self._drawn, self._is_mid_line, self._is_closed = "", False, False
        self._hooks: list[tuple[Any, str, Any, Any]] = []
        for stream in filter(is_terminal, {sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__}):
            # On the stream itself, which log handlers hold. Python flushes before it shows a prompt.
            self._hook(stream, "write")
            self._hook(stream, "flush")

    @property
    def width(self) -> int:
        """Without the last column, in which some terminals wrap."""
        with contextlib.suppress(OSError):
            return (os.get_terminal_size(self._descriptor).columns or _USUAL_COLUMNS) - 1
        return _USUAL_COLUMNS - 1

    @property
    def is_free(self) -> bool:
        """Whether the line can be drawn now. It cannot while a progress bar holds the last row."""
        return not (self._is_closed or self._is_mid_line or self.is_at_prompt)

    @property
    def is_at_prompt(self) -> bool:
        """Whether somebody may be typing: to this process, or to the shell that has it in the background."""
        with contextlib.suppress(OSError):  # it is not the controlling terminal
            if os.tcgetpgrp(self._descriptor) != os.getpgrp():
                return True
        with contextlib.suppress(termios.error):
            # A line editor turns off the first, and a password prompt the second.
            ordinary = termios.ICANON | termios.ECHO
            if os.isatty(0) and termios.tcgetattr(self._descriptor)[3] & ordinary != ordinary:
                return True
        # Without `readline`, Python's own prompt and `input` leave the terminal as it is.
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return frame is None or "input" in frame.f_code.co_names

    def draw(self, text: str) -> None:
        """`text` is printable and fits the width. If it is empty, the line goes."""
        with self._lock:
            if not self.is_free:
                self._drawn = ""  # whatever is in that row now is not ours to erase
            elif not text:
                self._erase()
            elif text != self._drawn:
                # A row's worth of spaces wraps only if the row has text, which so survives.
                fresh_row = "" if self._drawn else " " * (self.width + 1)
                self._drawn = text
                self._send(f"{fresh_row}\r{text}{_CLEAR_REST}")

    def close(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                self.draw("")
                self._is_closed = True
        for stream, name, hook, earlier in self._hooks:
            if vars(stream).get(name) is hook:
                delattr(stream, name)
                vars(stream).update(earlier)

    def _hook(self, stream: Any, name: str) -> None:
        method = getattr(stream, name)

        def make_way(*text: str) -> Any:
            if self._pid != os.getpid():
                return method(*text)
            with self._lock:
                self._erase()
                result = method(*text)
                if text and text[0]:
                    self._is_mid_line = not text[0].endswith("\n")
                return result

        self._hooks.append((stream, name, make_way, {name: method} if name in vars(stream) else {}))
        setattr(stream, name, make_way)

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = ""
            self._send(f"\r{_CLEAR_REST}")

    def _send(self, text: str) -> None:
        with contextlib.suppress(OSError):  # the terminal has gone
            os.write(self._descriptor, text.encode())
