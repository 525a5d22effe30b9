"""Tables for a terminal or a pipe. Text from users and files is shown as text, never as markup."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

UNKNOWN = "-"
_PIPE_WIDTH = 1000  # so that a piped row stays on one line


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def number(value: float | None, spec: str = ".1f", unit: str = "") -> str:
    return UNKNOWN if value is None else f"{value:{spec}}{unit}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A plain table. A cell is `None` for a dash, a rich `Text` for colour, or any value."""
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        result.add_column(_cell(header), overflow="fold")
    for row in rows:
        result.add_row(*map(_cell, row))
    return result


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return Text(UNKNOWN if value is None else printable(str(value)))
