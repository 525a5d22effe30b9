"""Finds a table's separator and header, below whatever title was put above them."""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator
from typing import NamedTuple

from guard_telemetry.inputs.table import BLANK, COMMENT, Subject

SPACES = " "  # any run of them
ALIGNED = "\x1e"  # stands for two spaces or more, where a cell may hold one
NO_SEPARATOR = "\x1f"  # for one column, whose commas are decimal marks
_SEPARATORS = (",", ";", "\t", "|", SPACES)
_STARTS_AS_NUMBER = re.compile(r"[P\[+-]?\d|N/A$|-$")
_NO_HEADER = re.compile(r"\d:\d\d:\d\d|^[-=]{5}")
_ROWS_BELOW_A_HEADER = 10  # a line of units may come first, or a few of errors


class Layout(NamedTuple):
    separator: str
    names: list[str]
    first_row: int  # the place of the line after the header

    def split(self, line: str) -> list[str]:
        return split(line, self.separator)


def split(line: str, separator: str) -> list[str]:
    """A line's cells, or none if its quotes do not close."""
    if separator == SPACES:
        return line.split()
    if separator == ALIGNED:
        return re.split(rf"\s\s+|{ALIGNED}", line.strip())
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def find_header(head: list[str], subject: Subject) -> Layout | None:
    """The line that names the most columns that we know, above the first row."""
    best, best_score = None, 0
    for place, line in enumerate(head):
        if best and len(best.names) > 1 and _is_row(line, best):
            break
        for layout in _as_names(head, place):
            score = len(subject.find_columns(layout.names))
            # Any sentence splits at spaces, so that takes more: a mark, or rows that fit.
            if layout.separator == SPACES and not has_rows(head, layout):
                score *= line.startswith("#") and score > 1 and not any(head[place + 2 :])
            # Of two lines that are as good, the first is a title.
            if score > best_score or (best and score == best_score and place >= best.first_row):
                best, best_score = layout, score
    return best


def find_rows(head: list[str], width: int | None = None) -> Layout | None:
    """The layout of rows whose header is missing or unknown, with `width` columns if it can be."""
    rows = [line for line in head if re.search(r"\d", line) and not COMMENT.match(line)]
    if not rows:
        return None
    # A comma comes late, since it may be a decimal comma.
    separators = ("|", "\t", ";", ",", SPACES)
    fits = (s for s in separators if 2 * sum(len(split(r, s)) == width for r in rows) >= len(rows))
    separator = next(fits, None) if width != 1 or not any(", " in row for row in rows) else None
    if separator is None:
        separator = next((s for s in separators[:-1] if s in rows[0]), "|" if not width else SPACES)
        width = len(split(rows[0], separator))
    assert width is not None
    names = [f"column {place + 1}" for place in range(width)]
    layout = Layout(separator if width > 1 else NO_SEPARATOR, names, 0)
    for place, line in enumerate(head):
        if len(cells := layout.split(line)) == width and not BLANK.fullmatch(line):
            if _count_numbers(cells):
                break
            layout = layout._replace(names=cells, first_row=place + 1)
    return layout


def has_rows(head: list[str], layout: Layout) -> bool:
    below = [line for line in head[layout.first_row :] if not BLANK.fullmatch(line)]
    return any(_is_row(line, layout) for line in below[:_ROWS_BELOW_A_HEADER])


def is_mostly_numbers(cells: list[str]) -> bool:
    return 2 * _count_numbers(cells) >= sum(map(bool, cells)) > 0


def without_entity(line: str) -> str:
    """`dcgmi dmon` writes `GPU 0` in one of its columns, though spaces separate them."""
    return line.replace("GPU ", "", 1) if line.lstrip().startswith("GPU ") else line


def _as_names(head: list[str], place: int) -> Iterator[Layout]:
    if _NO_HEADER.search(line := head[place]):  # a title, or a line of some server's log
        return
    text = line.lstrip("# ") if not line.startswith(("#,", "#;", "#\t")) else line
    separators = [s for s in _SEPARATORS if s in text]
    aligned = Layout(ALIGNED, split(text, ALIGNED), place + 1)
    if separators == [SPACES] and 1 < len(aligned.names) < len(text.split()):
        separators = [ALIGNED if has_rows(head, aligned) else SPACES]
    for separator in [*separators, NO_SEPARATOR]:
        names = split(text, separator)
        while names and not names[-1]:
            names.pop()
        is_data = _count_numbers(names) if separator == SPACES else is_mostly_numbers(names)
        is_one_name = separator == SPACES and len(names) == 2 and names[1][0] in "[("
        if names and not (is_data or is_one_name):
            yield Layout(separator, names, place + 1)


def _is_row(line: str, layout: Layout) -> bool:
    if layout.separator in (SPACES, ALIGNED):
        cells = layout.split(without_entity(line))
        return len(cells) == len(layout.names) and is_mostly_numbers(cells) and ", " not in line
    cells = layout.split(line)
    return len(cells) >= len(layout.names) and _count_numbers(cells) > 0


def _count_numbers(cells: list[str]) -> int:
    return sum(bool(_STARTS_AS_NUMBER.match(cell)) for cell in cells)
