"""Tables and progress bars. Text from users and files is shown as text, never as markup."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from guard_telemetry.inputs.text import printable

if TYPE_CHECKING:
    from rich.progress import Progress

UNKNOWN = "-"
_PIPE_WIDTH = 1000  # so that a piped row stays on one line


def console(stderr: bool = False) -> Console:
    is_terminal = (sys.stderr if stderr else sys.stdout).isatty()
    width = None if is_terminal else _PIPE_WIDTH
    return Console(stderr=stderr, width=width, markup=False, highlight=False, emoji=False)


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


@contextmanager
def progress_bars(status: str, transient: bool = False) -> Iterator[Progress]:
    """Bars on standard error, drawn only if it is a terminal. `status` is formatted with `task`."""
    from rich.progress import BarColumn, Progress  # most commands need none

    columns = ("{task.description:<12}", BarColumn(), status)
    bars = Progress(
        *columns,
        console=console(stderr=True),
        transient=transient,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    with bars if bars.console.is_terminal else nullcontext():
        yield bars


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return Text(UNKNOWN if value is None else printable(str(value)))
