"""Small tables for notebooks and plain text. The first row is the header."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]

# Longer text, such as a reason with the last lines of a log, may wrap.
_LONGEST_UNBROKEN = 32


def html_table(rows: Rows) -> str:
    def cell(text: str, tag: str) -> str:
        spaces = "pre-line" if len(text) > _LONGEST_UNBROKEN else "nowrap"
        return f'<{tag} style="text-align: left; white-space: {spaces}">{html.escape(text)}</{tag}>'

    def line(row: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(cell(text, tag) for text in row)}</tr>"

    return (
        f"<table><thead>{line(rows[0], 'th')}</thead>{''.join(line(row, 'td') for row in rows[1:])}</table>"
    )


def text_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
