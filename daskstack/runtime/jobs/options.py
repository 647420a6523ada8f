"""Reading a job's options, as typed or as passed from Python. Each reader raises ValueError."""

import math
import os
from collections.abc import Iterable, Mapping
from datetime import timedelta
from numbers import Integral, Real

from daskstack.protocol.job_records import MOST_RETRIES
from daskstack.protocol.quantities import parse_seconds

DEFAULT_CPU, DEFAULT_MEMORY = "500m", "2Gi"
MOST_GPUS = 64
LONGEST_NAME = 100


def read_name(name: object) -> str:
    if not (isinstance(name, str) and name.strip() and name.isprintable() and len(name) <= LONGEST_NAME):
        raise ValueError(f"{name!r:.60} is not a name. Give one line of up to {LONGEST_NAME} characters.")
    return name


def read_retries(retries: object) -> int:
    return _read_count(retries, MOST_RETRIES)


def read_gpus(gpus: object) -> int:
    return _read_count(gpus, MOST_GPUS)


def _read_count(value: object, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= most:
        raise ValueError(f"{value!r:.60} is not a whole number from 0 to {most}.")
    return int(value)


def read_wait(wait: object) -> float | None:
    """In seconds. None is no limit."""
    if wait is None:
        return None
    seconds = parse_seconds(wait.total_seconds() if isinstance(wait, timedelta) else wait)
    return None if math.isinf(seconds) else seconds


def read_timeout(timeout: object) -> float | None:
    if (seconds := read_wait(timeout)) is not None and seconds < 1:
        raise ValueError(f"{timeout} leaves the job no time. Give 1s or more, or leave it out for no limit.")
    return seconds


def read_arguments(arguments: object) -> list[str]:
    if isinstance(arguments, str | bytes | Mapping) or not isinstance(arguments, Iterable):
        raise ValueError(f'{arguments!r:.60} is not a list. Write it like ["--horizon", "48"].')
    words = []
    for argument in arguments:
        if not isinstance(argument, str | os.PathLike | Real):
            raise ValueError(f"{argument!r:.60} is not text, a path or a number. Write it as text.")
        word = os.fsdecode(argument) if isinstance(argument, os.PathLike) else str(argument)
        if "\0" in word or word.encode(errors="replace").decode() != word:
            raise ValueError(f"{word!r:.60} cannot be an argument, since it is not plain UTF-8 text.")
        words.append(word)
    return words
