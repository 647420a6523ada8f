"""Telling the user why a job waits."""

import contextvars
import logging

from daskstack.errors import printable

logger = logging.getLogger("daskstack")


def say(news: str) -> None:
    """A warning, so that it shows with no logging set up."""
    # In a client's own context, Jupyter would print it under the cell that connected, not the one that waits.
    contextvars.Context().run(logger.warning, "daskstack: %s", printable(news))
