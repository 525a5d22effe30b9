"""A file's lines, a block at a time, within limits that every line counts toward."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.text import open_text

MAX_FILE_BYTES = 4 << 30
MAX_JSON_CHARS = 100_000_000  # of one document, which may hold a whole run
MAX_PADDING_CHARS = 128 << 20  # zero bytes, colour codes and whatever else is left out
LONGEST_TEXT = 64  # more of a cell than any time or number needs
HEAD_LINES = 100  # room for a title and a header
JSON_STARTS = ("{", "[[")
_BLOCK_CHARS = 1 << 22
_COLOUR = re.compile(r"\x1b\[[\d;]*m")


@dataclass
class Block:
    """Most blocks of a large log go to pandas whole, and are never split into lines."""

    first_number: int
    text: str  # with no last line end

    @cached_property
    def lines(self) -> list[str]:
        return self.text.split("\n")

    @cached_property
    def codes(self) -> NDArray[np.uint8]:
        return np.frombuffer(bytearray(f"{self.text}\n", "utf-8"), np.uint8)

    @property
    def head(self) -> list[str]:
        return self.text.split("\n", HEAD_LINES)[:HEAD_LINES]

    def after(self, count: int) -> Block:
        rest = self.text.split("\n", count)[count:]
        return Block(self.first_number + count, "".join(rest))


class Lines:
    """The blocks of `path`, or of standard input for `-`."""

    def __init__(self, path: str, max_rows: int, max_line_chars: int) -> None:
        self.source = "standard input" if path == "-" else path
        self.zeros_at: int | None = None  # the first line with zero bytes
        self.unfinished_at: int | None = None  # the last line, if it has no line end
        self._max_rows, self._max_line_chars = max_rows, max_line_chars
        self.blocks = self._read(path)

    def error(self, number: int, problem: str) -> InputError:
        return InputError(f"{self.source}, line {number}: {problem}")

    def _read(self, path: str) -> Iterator[Block]:
        size_bytes = os.path.getsize(path) if path != "-" and os.path.isfile(path) else 0
        self.check_size(size_bytes, 0)
        number, chars, padding, rest = 1, 0, 0, ""
        with open_text(path) as file:
            more = file.read(_BLOCK_CHARS)
            if more.lstrip("\ufeff\n ").startswith(JSON_STARTS):
                self._max_line_chars = MAX_JSON_CHARS
            if size_bytes * more.count("\n") > 0.9 * self._max_rows * len(more):
                self.check_size(0, _count_lines(path))
            while more:
                chars += len(more)
                text = self._cleaned(rest + more, number)
                if (padding := padding + len(rest) + len(more) - len(text)) > MAX_PADDING_CHARS:
                    raise InputError(
                        f"{self.source} has over {MAX_PADDING_CHARS >> 20} MiB of zero bytes or "
                        "control codes; remove them, as with tr -d '\\0'"
                    )
                self._check_line_lengths(text)
                more, lines = file.read(_BLOCK_CHARS + len(rest)), text.count("\n")
                whole, _, rest = text.rpartition("\n")
                if rest and not more:
                    self.unfinished_at = number + lines
                    whole, lines = text, lines + 1
                self.check_size(chars, number + lines - 1)
                if lines:
                    yield Block(number, whole)
                number += lines

    def _cleaned(self, text: str, first_number: int) -> str:
        if "\x1b" in text:
            text = _COLOUR.sub("", text)
        if "\0" in text:
            # A power cut leaves zeros where data was due, and the line before them is cut short.
            self.zeros_at = self.zeros_at or first_number + text.count("\n", 0, text.index("\0"))
            text = "\n".join(line.rpartition("\0")[2] for line in text.split("\n"))
        # Files that were joined have a BOM inside, and a web page pads with no-break spaces.
        return text.replace("\ufeff", "").replace("\xa0", " ")

    def _check_line_lengths(self, text: str) -> None:
        start, most = 0, self._max_line_chars
        while len(text) - start > most:
            if not (start := text.rfind("\n", start, start + most + 1) + 1):
                raise InputError(
                    f"{self.source} has a line of over {most:,} characters; give a text file "
                    "with one row to a line"
                )

    def check_size(self, size: int, lines: int) -> None:
        if size > MAX_FILE_BYTES:
            raise InputError(f"{self.source} is over {MAX_FILE_BYTES >> 30} GiB; split it")
        if lines > self._max_rows + HEAD_LINES:
            raise InputError(f"{self.source} has over {self._max_rows:,} rows; split it")


def _count_lines(path: str) -> int:
    """Far quicker than parsing, so that a file past the limit is refused early."""
    with open(path, "rb") as file:
        return sum(block.count(b"\n") for block in iter(lambda: file.read(1 << 20), b""))
