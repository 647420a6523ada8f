"""A Python program on a real pseudo-terminal, and the screen that its user would see."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios

from tests.support.waiting import until

# Takes the terminal as a shell's job would. `pause()` returns when the test calls `resume()`.
_PRELUDE = """\
import fcntl, os, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
pause = lambda: os.read({descriptor}, 1)
"""


def screen(output, columns):
    """The rows after `output`. As in xterm, a full row wraps only when another character comes."""
    rows, column = [""], 0
    for token in re.findall(r"\x1b\[[?\d;]*[A-Za-z]|.", output, re.DOTALL):
        if token == "\r":
            column = 0
        elif token == "\n":
            rows.append("")
        elif token == "\x1b[K":
            rows[-1] = rows[-1][:column]
        elif len(token) == 1:
            if column == columns:
                rows, column = [*rows, ""], 0
            rows[-1] = rows[-1][:column].ljust(column) + token + rows[-1][column + 1 :]
            column += 1
    return "\n".join(row.rstrip() for row in rows).rstrip("\n").splitlines()


class Terminal:
    def __init__(self, program, *flags, columns=120, **variables):
        self._columns, self._output = columns, b""
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
        paused, self._resume = os.pipe()
        self.process = subprocess.Popen(
            [sys.executable, *flags, "-c", _PRELUDE.format(descriptor=paused) + program],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            pass_fds=[paused],
            start_new_session=True,
            env=os.environ | {"TERM": "xterm", "PYTHON_BASIC_REPL": "1"} | variables,
        )
        os.close(slave)
        os.close(paused)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._master)
        os.close(self._resume)

    @property
    def output(self):
        while select.select([self._master], [], [], 0)[0]:
            try:
                data = os.read(self._master, 65536)
            except OSError:  # Linux's word for the end
                data = b""
            if not data:
                break
            self._output += data
        return self._output.decode(errors="replace")

    @property
    def rows(self):
        return screen(self.output, self._columns)

    def shows(self, *patterns):
        """Waits until the screen has a row for each pattern, and no other."""
        try:
            until(lambda: re.fullmatch("\n".join(patterns), "\n".join(self.rows)), "the screen", 30)
        except AssertionError:
            raise AssertionError(f"expected {patterns}, and the screen has {self.rows}") from None

    def resume(self):
        os.write(self._resume, b".")

    def type(self, keys):
        os.write(self._master, keys.encode())

    def final_rows(self):
        until(lambda: (self.output, self.process.poll())[1] is not None, "the program's end")
        return self.rows
