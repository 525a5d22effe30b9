"""Finds the readings in what `nvidia-smi` prints for people: its plain table, and `-q`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from guard_telemetry.inputs.table import NumberedLines, Record

_MOMENT = re.compile(r"[A-Z][a-z]{2} [A-Z][a-z]{2} +\d+ \d\d:\d\d:\d\d \d{4}")
_FAILURE = re.compile("Unable to determine|NVIDIA-SMI has failed|Failed to init|No devices were")
_TABLE_CARD = re.compile(
    r"\| +(?P<GPU>\d+) +(?P<Name>\S.{0,60}?) +(?:On|Off|N/A|WDDM|TCC|MCDM) *\| *[\dA-Fa-f]+:"
)
_TABLE_READINGS = re.compile(
    r"\| *\S+ +(\S+) +(\S+) +(\S+) */ *(\S+) *\| *(\S+ */ *\S+|[A-Za-z/ ]+?) *\| *(\S+) .*\|"
)
_TABLE_NAMES = ("temperature.gpu", "pstate", "power.draw", "power.limit", "memory.used", "GPU-Util")

_QUERY_CARD = re.compile(r"GPU ([\dA-Fa-f]+:[\dA-Fa-f:.]+)")
# By section and key, since a key such as Power Draw comes again for the module and the memory.
_QUERY_NAMES = {
    (None, "Product Name"): "name",
    (None, "GPU UUID"): "uuid",
    (None, "Performance State"): "pstate",
    ("PCIe Generation", "Current"): "pcie.link.gen.current",
    ("FB Memory Usage", "Used"): "memory.used",
    ("Utilization", "Gpu"): "utilization.gpu",
    ("Utilization", "GPU"): "utilization.gpu",
    ("Temperature", "GPU Current Temp"): "temperature.gpu",
    ("Power Readings", "Power Draw"): "power.draw",
    ("Power Readings", "Average Power Draw"): "power.draw.average",
    ("Power Readings", "Instantaneous Power Draw"): "power.draw.instant",
    ("Power Readings", "Power Limit"): "power.limit",
    ("Power Readings", "Current Power Limit"): "power.limit",
    ("Clocks", "SM"): "clocks.sm",
    ("Clocks", "Memory"): "clocks.mem",
}


def parse_table(lines: NumberedLines) -> Iterator[Record]:
    when: dict[str, str] = {}
    card = None
    for number, line in lines:
        if card and (readings := _TABLE_READINGS.search(line)):
            cells = dict(zip(_TABLE_NAMES, readings.groups(), strict=True))
            cells["memory.used"] = re.sub(r"(?<=B) */.*|(?<=N/A) */.*", "", cells["memory.used"])
            yield number, line, when | card.groupdict() | cells
        elif moment := _MOMENT.search(line):
            when = {"timestamp": moment[0]}
        elif _FAILURE.search(line):
            yield number, line, None
        card = _TABLE_CARD.search(line)


def parse_query(lines: NumberedLines) -> Iterator[Record]:
    when: dict[str, str] = {}
    card: Record | None = None
    cells: dict[str, str] = {}
    section = ""
    for number, line in lines:
        key, colon, value = (part.strip() for part in line.partition(" : "))
        if start := _QUERY_CARD.fullmatch(key):
            if card:
                yield card
            cells = when | {"pci.bus_id": start[1]}
            card = number, line, cells
        elif _FAILURE.search(line):
            yield number, line, None
        elif key == "Timestamp":
            when = {"timestamp": value}
        elif not colon:
            section = key.removeprefix("GPU ")
        elif name := _QUERY_NAMES.get((section, key)) or _QUERY_NAMES.get((None, key)):
            is_cut = name.startswith("power") and value[-1:].isdigit()  # short of its unit
            cells.setdefault(name, "" if is_cut else value)
    if card:
        yield card


TOOLS = {
    re.compile(r"Pwr: ?Usage/Cap"): parse_table,
    re.compile(r"=NVSMI LOG=|\nAttached GPUs +:"): parse_query,
}
