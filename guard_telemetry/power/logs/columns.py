"""The names that logs give to the readings we use, and how their cells become numbers."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import NamedTuple

UNREADABLE = -1.0  # no reading is negative; an unknown one is NaN
PHASE_LOAD, PHASE_FAILED = 1.0, 2.0


class Field(NamedTuple):
    names: str  # the best first: a recording's, nvidia-smi's, then dmon's
    highest: float = 1e15
    is_whole: bool = False  # so that 1.695 and 1,695 can only be 1695
    words: dict[str, float] | None = None


READINGS = {
    "power_w": Field(
        "power_w power.draw power.draw.average power.draw.instant power_average_w "
        "power_instant_w pwr power",
        10_000,
    ),
    "energy_j": Field("energy_j"),
    "pstate": Field("pstate", 15),
    "sm_clock_mhz": Field(
        "sm_clock_mhz clocks.current.sm clocks.sm clocks.current.graphics clocks.gr pclk", 1e5, True
    ),
    "mem_clock_mhz": Field("mem_clock_mhz clocks.current.memory clocks.mem mclk", 1e5, True),
    "utilization_pct": Field("utilization_pct utilization.gpu sm", 100),
    "memory_used_mib": Field("memory_used_mib memory.used fb", 1e8, True),
    "temperature_c": Field("temperature_c temperature.gpu gtemp temp", 300),
    "pcie_gen": Field("pcie_gen pcie.link.gen.current pcie.link.gen.gpucurrent", 20),
    "compute_processes": Field("compute_processes", 1e6),
    "asleep": Field("status", words={"asleep": 1.0}),
    "phase": Field("phase", words={"load": PHASE_LOAD, "failed": PHASE_FAILED}),
}
OTHERS = {
    "gpu": Field("gpu index gpu_index gpu_id idx", 4096),
    "elapsed_s": Field("elapsed_s"),
    "time": Field("timestamp time datetime date_time epoch"),
    "date": Field("date"),
    "uuid": Field("uuid gpu_uuid"),
    "slot": Field("pci.bus_id gpu_bus_id serial gpu_serial"),
    "name": Field("name gpu_name"),
    "power_limit_w": Field("power_limit_w enforced.power.limit power.limit", 10_000),
    **{name: Field(name) for name in ("xids", "workload", "label", "source", "format_version")},
}
FIELDS = READINGS | OTHERS

_UNIT_IN_NAME = re.compile(r"\s*[\[(]([^\])]*)[\])]$")
_SCALES = {"mw": 1e-3, "kw": 1e3, "ghz": 1e3, "gib": 1024.0}
_NUMBER = re.compile(r"p?\+?([\d.,' ]*\d)(e[+-]?\d{1,3})? *(w|mw|kw|mhz|ghz|mib|gib|mb|%|°?c|s|j)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,' ]\d{3})+")
_PLACEHOLDER = re.compile(r"|-|n/?a|nan|null|none|err!|unknown error|not supported|\[[^\]]*\]")
_MOST_CELLS_REMEMBERED = 100_000


def find_fields(names: list[str]) -> dict[str, list[int]]:
    """For each field, the columns that hold it, the best first."""
    keys = [_key(_UNIT_IN_NAME.sub("", name.strip())) for name in names]
    found = {
        field: [keys.index(_key(name)) for name in spec.names.split() if _key(name) in keys]
        for field, spec in FIELDS.items()
    }
    return {field: places for field, places in found.items() if places}


def scale_of(name: str) -> float:
    """What turns the unit in a column's name, such as `[mW]`, into ours."""
    unit = _UNIT_IN_NAME.search(name.strip())
    return _SCALES.get(unit[1].lower(), 1.0) if unit else 1.0


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.lower())


class Cells(dict[str, float]):
    """A column's cells as numbers. Logs repeat themselves, so each spelling is parsed once."""

    def __init__(self, field: Field, scale: float = 1.0) -> None:
        self._field, self._scale = field, scale

    def __missing__(self, cell: str) -> float:
        if len(self) > _MOST_CELLS_REMEMBERED:
            self.clear()
        self[cell] = value = self._parse(unicodedata.normalize("NFKC", cell).strip().lower())
        return value

    def _parse(self, text: str) -> float:
        if self._field.words is not None:
            return self._field.words.get(text, 0.0)
        if (match := _NUMBER.fullmatch(text)) is None:
            return math.nan if _PLACEHOLDER.fullmatch(text) or text == "p32" else UNREADABLE
        digits, exponent, unit = match.groups("")
        if self._field.is_whole and not exponent and _THOUSANDS.fullmatch(digits):
            digits = re.sub(r"\D", "", digits)
        elif parts := re.fullmatch(r"(.+)([.,])(\d+)", digits):
            whole, point, fraction = parts.groups()
            if point not in whole and _THOUSANDS.fullmatch(whole):
                whole = re.sub(r"\D", "", whole)
            digits = f"{whole}.{fraction}"
        try:
            return float(digits + exponent) * (_SCALES.get(unit, 1.0) if unit else self._scale)
        except ValueError:
            return UNREADABLE
