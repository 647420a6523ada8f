"""The function that schedulers put into split tasks. Workers unpickle it by this module's name."""

from collections.abc import Iterator
from typing import Any


def _concrete(value: Any) -> Any:
    """Fused steps of a bag pass lazy iterators, which would carry their work to the next worker."""
    return list(value) if isinstance(value, Iterator) else value
