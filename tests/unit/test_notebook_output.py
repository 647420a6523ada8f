"""What a notebook is given to show."""

import contextvars
import logging

from daskstack.runtime.news import logger, say
from daskstack.runtime.tables import html_table


def test_news_is_not_tied_to_the_cell_that_connected(monkeypatch):
    # As ipykernel finds the cell: from the context, or else the one that runs now.
    cell, printed_under = contextvars.ContextVar("cell", default="running"), []
    handler = logging.Handler()
    handler.emit = lambda record: printed_under.append(cell.get())
    monkeypatch.setattr(logger, "handlers", [handler])
    cell.set("connecting")
    say("waking prophet")
    assert printed_under == ["running"]


def test_a_pods_words_stay_text_in_a_table():
    table = html_table([("why",), ('File "<string>", line 1',)])
    assert "&lt;string&gt;" in table and "<string>" not in table
