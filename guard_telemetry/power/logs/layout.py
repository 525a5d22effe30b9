"""Finds a log's separator and header, below whatever title was put above them."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass

from guard_telemetry.errors import InputError
from guard_telemetry.power.logs.columns import find_fields

_SEPARATORS = (",", ";", "\t", "|")
_LINES_SEARCHED = 100
_GPU_READINGS = {"power_w", "pstate", "sm_clock_mhz", "utilization_pct"}
_OWN_TO_RECORDINGS = ("asleep", "phase", "xids", "workload", "label", "source")


@dataclass(frozen=True)
class Layout:
    separator: str | None  # None for dmon's runs of spaces
    names: list[str]
    fields: dict[str, list[int]]

    def split(self, line: str) -> list[str]:
        return _split(line, self.separator)

    def is_heading(self, line: str) -> bool:
        """Whether this is the header again, or dmon's line of units."""
        return line.lstrip().startswith("#") or self.split(line) == self.names


def find_layout(lines: list[str], columns: list[str] | None, source: str) -> tuple[Layout, int]:
    """The layout, and where the rows begin. `columns` counts only where there is no header."""
    head = lines[:_LINES_SEARCHED]
    if any(line.count("\0") > 1 or line.count("\ufffd") > 20 for line in head[:3]):
        raise InputError(f"{source} is not a text file; give a recording or an nvidia-smi log")
    headers: list[tuple[Layout, int]] = []
    for number, line in enumerate(head):
        if layout := as_header(line):
            headers.append((layout, number + 1))
        elif headers and _is_mostly_numbers(headers[-1][0].split(line)):
            break
    if headers:  # a title may happen to hold a column's name
        return max(headers, key=lambda header: len(header[0].fields))
    rows = [line for line in head if re.search(r"\d", line)]
    if columns and rows:
        return _layout_of_columns(rows, columns, source), 0
    first = next(line for line in lines if line.strip())
    is_json = first.lstrip().startswith("{")
    if not is_json and any(_is_mostly_numbers(_split(first, s)) for s in (*_SEPARATORS, None)):
        raise InputError(
            f"{source} has no header; name its columns in order, as in "
            "--columns timestamp,index,power.draw,utilization.gpu"
        )
    raise InputError(
        f"{source} is not a GPU log: it has no column such as power_w, power.draw or pwr; give a "
        "recording or an nvidia-smi log, or name the columns with --columns"
    )


def as_header(line: str) -> Layout | None:
    is_dmon = line.lstrip().startswith("#") and not any(mark in line for mark in ",;|")
    best = None
    for separator in (None,) if is_dmon else (*_SEPARATORS, None):
        names = _split(line.lstrip("# "), separator)
        layout = _layout(separator, names)
        if separator is None:
            # Any sentence splits at spaces, so ask for more: dmon's own first columns.
            is_header = "gpu" in names[:3] and (
                "pwr" in names or (is_dmon and bool({"sm", "pclk", "rxpci", "fb"} & set(names)))
            )
        else:
            is_header = bool(_GPU_READINGS & layout.fields.keys()) and (
                len(names) > 1 or bool(re.search(r"[._\[]", line))
            )
        if is_header and (best is None or len(layout.fields) > len(best.fields)):
            best = layout
    return best


def _layout(separator: str | None, names: list[str]) -> Layout:
    fields = find_fields(names)
    if "format_version" not in fields:
        fields = {name: at for name, at in fields.items() if name not in _OWN_TO_RECORDINGS}
    if "time" not in fields and "date" in fields:
        fields["time"] = fields.pop("date")
    return Layout(separator, names, fields)


def _layout_of_columns(rows: list[str], columns: list[str], source: str) -> Layout:
    if not _GPU_READINGS & find_fields(columns).keys():
        raise InputError(
            "--columns names no reading; use nvidia-smi's names, such as timestamp,power.draw"
        )
    # A comma comes last, since it may be a decimal comma.
    for separator in (*reversed(_SEPARATORS), None):
        widths = [len(_split(row, separator)) for row in rows]
        if 2 * widths.count(len(columns)) >= len(rows) and (
            len(columns) > 1 or not any(", " in row for row in rows)
        ):
            return _layout(separator, columns)
    width = max(len(_split(rows[0], separator)) for separator in _SEPARATORS)
    raise InputError(
        f"--columns names {len(columns)} columns, but the rows of {source} have "
        f"{width if width > 1 else len(rows[0].split())}; name each one, with _ for those to ignore"
    )


def _is_mostly_numbers(cells: list[str]) -> bool:
    return 2 * sum(bool(re.match(r"P?\d", cell)) for cell in cells) >= len(cells) > 0


def _split(line: str, separator: str | None) -> list[str]:
    if separator is None:
        return line.split()
    if '"' not in line:
        return [cell.strip() for cell in line.split(separator)]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]
