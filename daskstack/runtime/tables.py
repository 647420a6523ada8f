"""Small tables for notebooks and plain text. The first row is the header."""

import html
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]


def html_table(rows: Rows) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        cells = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    return (
        f"<table><thead>{line(rows[0], 'th')}</thead>{''.join(line(row, 'td') for row in rows[1:])}</table>"
    )


def text_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
