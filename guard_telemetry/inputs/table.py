"""A file as a table of named columns, whatever its form."""

from __future__ import annotations

import abc
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.lines import Lines
from guard_telemetry.inputs.names import Column, ColumnUse
from guard_telemetry.inputs.numbers import Texts

Found = dict[str, list[Column]]
NumberedLines = Iterable[tuple[int, str]]
Record = tuple[int, str, dict[str, Any] | None]  # a line's number, the line, and what it holds
RecordParser = Callable[[NumberedLines], Iterator[Record]]

LONGEST_TEXT = 64  # more of a cell than any time or number needs
BLANK = re.compile(r'[\s,;|"\x1a]*')
COMMENT = re.compile(r"\s*(//|```|#(?![A-Z/0]+[!?]|N/A|#+([,;\t]|$)))")  # but not Excel's #DIV/0!
_MOST_JUNK_BEFORE_A_ROW = 1000
_MOST_JUNK, _MOST_JUNK_FOR_A_ROW = 100_000, 10


@dataclass(frozen=True)
class Subject:
    """What a file is to be read as: a power log, or a trace."""

    noun: str
    row_noun: str
    max_rows: int
    max_line_chars: int
    skips_bad_rows: bool  # and counts them; otherwise the first one is an error
    find_columns: Callable[[Sequence[str]], Found]  # empty for names that are no header of this
    essentials: Collection[str]  # meanings that would make the figures wrong if they were missed
    tools: Mapping[re.Pattern[str], RecordParser]  # output that is no table, by a line of it
    default_names: Callable[[list[str]], list[str] | None]  # for a first row with no header
    lacks: str  # begins the message for a file that has no column that will do
    example: str  # of --columns
    usual_unit: str | None = None  # a cell means the same without it


class Chunk(NamedTuple):
    line_numbers: Sequence[int]
    line: Callable[[int], str]
    cells: Mapping[int, pd.Series]  # by place
    row: Callable[[int], list[str]]  # every cell of one row

    @property
    def size(self) -> int:
        return len(self.line_numbers)

    def texts(self, place: int) -> Texts:
        texts: Texts = self.cells[place].to_numpy(object)
        return texts


class Table(abc.ABC):
    """`labels` are the file's own names for its columns, and `names` those that count."""

    decimal: str | None = "."  # None where it may be a point or a comma
    first_rows: list[list[str]]  # a few, and at least one

    def __init__(self, lines: Lines, subject: Subject, labels: list[str]) -> None:
        self.lines, self.subject, self.source = lines, subject, lines.source
        self.labels = self.names = labels
        self.skipped_rows = 0
        self.first_skipped: tuple[str, str] | None = None  # the line, and its problem
        self._rows = self._junk = 0
        self._notes: list[str] = []

    @property
    def first_row(self) -> list[str]:
        return self.first_rows[0]

    def first_cells(self, column: Column) -> list[str]:
        return [row[column.place] for row in self.first_rows]

    @abc.abstractmethod
    def chunks(
        self, texts: Collection[int], quantities: Collection[int] = (), raw: Collection[int] = ()
    ) -> Iterator[Chunk]:
        """The columns at these places.

        Cells are strings, but `quantities` that are plain numbers may come as such, and `raw`
        cells as the lists that they are in JSON.
        """

    def find_columns(self) -> Found:
        """A column that the user named keeps the unit of its header, unless they gave another."""
        found = self.subject.find_columns(self.names)
        for meaning, columns in self.subject.find_columns(self.labels).items():
            scales = {column.place: column.scale for column in columns}
            if meaning in found:
                found[meaning] = [
                    column._replace(scale=column.scale or scales.get(column.place))
                    for column in found[meaning]
                ]
        return found

    def rename(self, columns: list[str]) -> None:
        if len(columns) == len(self.labels):
            self.names = columns
        elif self.subject.find_columns(self.labels):  # it may be meant for another of several files
            self.note(
                f"--columns names {len(columns)} columns and the header {len(self.labels)}, so "
                "the header was used"
            )
        else:
            raise InputError(
                f"--columns names {len(columns)} columns, but the rows of {self.source} have "
                f"{len(self.labels)}; name each one, with _ for those to ignore"
            )

    def column_use(self, meanings: Mapping[int, str]) -> ColumnUse:
        used = [(self.labels[place], meanings[place]) for place in sorted(meanings)]
        ignored = [name for place, name in enumerate(self.labels) if name and place not in meanings]
        return ColumnUse(used, ignored)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def notes(self) -> list[str]:
        notes = []
        if self.first_skipped:
            notes.append(
                f"skipped {self.skipped_rows} unreadable row(s), the first being "
                f"{self.first_skipped[0][:60]!r}"
            )
        if self.lines.zeros_at:
            notes.append(
                f"line {self.lines.zeros_at} has zero bytes, as after a power cut: they were left "
                "out, with any row that they cut short"
            )
        return notes + self._notes

    def count(self, rows: int, junk: int) -> None:
        """Refuse a file that is nearly all junk, before time is spent on each line of it."""
        self._rows, self._junk = self._rows + rows, self._junk + junk
        if self._junk > max(_MOST_JUNK, _MOST_JUNK_FOR_A_ROW * self._rows):
            raise self._too_much_junk()

    def reject(self, number: int, line: str, problem: str) -> None:
        """Deal with a line that is no row. Blank lines and comments pass without a word."""
        if BLANK.fullmatch(line) or COMMENT.match(line):
            return
        if not self.subject.skips_bad_rows:
            raise self.lines.error(number, problem)
        self.skipped_rows += 1
        self.first_skipped = self.first_skipped or (line, problem)
        if self.skipped_rows > _MOST_JUNK_BEFORE_A_ROW and not self._rows:
            raise self.no_rows()
        if self.skipped_rows > max(_MOST_JUNK, self._rows):
            raise self._too_much_junk()

    def no_rows(self) -> InputError:
        if self.first_skipped is None:
            return InputError(f"{self.source} has a header but no rows; record for longer")
        line, problem = self.first_skipped
        return InputError(f"{self.source} has no readable row: in {line[:60]!r}, {problem}")

    def _too_much_junk(self) -> InputError:
        return InputError(
            f"{self.source} has {self._junk:,} lines that are no rows, for {self._rows:,} "
            "that are; remove them, or check that this is the right file"
        )
