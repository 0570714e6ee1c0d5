"""Small tables that print as text and show as HTML. Users' text stays text in both."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np

MOST_SHOWN = 60  # Rows.


def printable(text: str) -> str:
    """With line breaks and a terminal's codes spelt out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class Rows(list[dict[str, Any]]):
    """A dict for each row. It prints as a table, and `pandas.DataFrame` takes it."""

    def __repr__(self) -> str:
        columns = []
        for texts, is_number in self._columns():
            width = max(map(len, texts))
            columns.append([(text.rjust if is_number else text.ljust)(width) for text in texts])
        return "\n".join("  ".join(row).rstrip() for row in zip(*columns, strict=True))

    def _repr_html_(self) -> str:
        columns = []
        for (name, *texts), is_number in self._columns():
            style = f"text-align: {'right' if is_number else 'left'}; padding: 0.15em 0.6em"
            bars = [_bar(row[name]) if name == "importance" else "" for row in self]
            pairs = zip(bars, map(escape, texts), strict=True)
            cells = [f'<td style="{style}{bar}">{text}</td>' for bar, text in pairs]
            columns.append([f'<th style="{style}; border-bottom: 1px solid">{name}</th>', *cells])
        head, *body = [f"<tr>{''.join(row)}</tr>" for row in zip(*columns, strict=True)] or [""]
        # These classes keep a notebook from reading dollars as mathematics.
        start = '<table class="mathjax_ignore tex2jax_ignore" style="border-collapse: collapse">'
        return f"{start}<thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"

    def _columns(self) -> Iterator[tuple[list[str], bool]]:
        """Each one's heading and cells as text, and whether they are numbers."""
        for name in self[0] if self else ():
            cells = [row[name] for row in self]
            is_number = name != "column" and not isinstance(cells[0], str)
            yield [name, *(_text(name, cell) for cell in cells)], is_number


def _bar(share: float) -> str:
    return f"; background: linear-gradient(to right, #1f77b466 {share:.1%}, transparent 0)"


def _text(name: str, cell: Any) -> str:
    if not isinstance(cell, float):
        return printable(str(cell))
    if np.isnan(cell):
        return ""
    if name in ("importance", "level", "covered"):
        return f"{cell:.1%}"
    return f"{cell:,.0f}" if 1000 <= abs(cell) < 1e12 else f"{cell:#.4g}"
