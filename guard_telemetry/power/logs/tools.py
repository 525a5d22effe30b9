"""Finds the readings in `nvidia-smi`'s plain table, `-q` and `-q -x`, and in Afterburner's log."""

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
_XML_ELEMENT = re.compile(r'\s*<(\w+)(?: id="(.*)")?>(?:(.*)</\1>)?\s*')
# By section and key, since a key such as Power Draw comes again for the module and the memory.
_QUERY_NAMES = {
    path: name
    for name, paths in {
        "name": "product name",
        "uuid": "gpu uuid, uuid",
        "pstate": "performance state",
        "pcie.link.gen.current": "pcie generation/current, current link gen",
        "memory.used": "fb memory usage/used",
        "utilization.gpu": "utilization/gpu, utilization/gpu util",
        "temperature.gpu": "gpu current temp, gpu temp",
        "power.draw": "power readings/power draw",
        "power.draw.average": "power readings/average power draw",
        "power.draw.instant": "power readings/instantaneous power draw, "
        "power readings/instant power draw",
        "power.limit": "power readings/power limit, power readings/current power limit",
        "clocks.sm": "clocks/sm, clocks/sm clock",
        "clocks.mem": "clocks/memory, clocks/mem clock",
    }.items()
    for path in paths.split(", ")
}

_SENSORS, _UNIT, _SAMPLE = "02", "03", "80"  # how Afterburner's lines begin
_SENSOR = re.compile(r"(?i)(?:GPU(\d*) )?(power|usage|temperature|(?:core|memory) (?:clock|usage))")
_WHOLE_CELL = re.compile(r".*\.\d{3}|N/A")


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
        if element := _XML_ELEMENT.fullmatch(line):  # with -x, each line is an element
            tag, bus_id, value = element.groups("")
            key, colon = f"GPU {bus_id}" if bus_id else tag.replace("_", " "), value
        if start := _QUERY_CARD.fullmatch(key):
            if card:
                yield card
            cells = when | {"pci.bus_id": start[1]}
            card = number, line, cells
        elif _FAILURE.search(line):
            yield number, line, None
        elif (key := key.lower()) == "timestamp":
            when = {"timestamp": value}
        elif not colon:
            section = key.removeprefix("gpu ")
        elif name := _QUERY_NAMES.get(f"{section}/{key}") or _QUERY_NAMES.get(key):
            is_cut = name.startswith("power") and value[-1:].isdigit()  # short of its unit
            if name not in cells or name == "memory.used":  # that of each MIG device comes first
                cells[name] = "" if is_cut else value
    if card:
        yield card


def parse_afterburner(lines: NumberedLines) -> Iterator[Record]:
    sensors: list[re.Match[str] | None] = []
    units: dict[str, str] = {}
    for number, line in lines:
        kind, *cells = (cell.strip() for cell in line.split(","))
        if kind == _SENSORS:
            sensors, units = [_SENSOR.fullmatch(cell) for cell in cells], {}
        elif kind == _UNIT and len(cells) > 2:
            units[cells[1]] = cells[2]
        elif kind == _SAMPLE and len(cells) == len(sensors) > 0 and _WHOLE_CELL.match(cells[-1]):
            time = re.sub(r"(\d\d)-(\d\d)-(\d{4})", r"\3-\2-\1", cells[0])
            cards: dict[int, dict[str, object]] = {}
            for place, (sensor, cell) in enumerate(zip(sensors[1:], cells[1:], strict=True)):
                if sensor:  # older releases and cards give Power as a share of the limit
                    name = sensor[2].lower().replace("memory usage", "memory used")
                    unit = f" [{units.get(str(place), '%')}]" if name == "power" else ""
                    cards.setdefault(int(sensor[1] or 1) - 1, {})[f"GPU {name}{unit}"] = cell
            yield from ((number, line, {"time": time, "gpu": n} | cards[n]) for n in cards)
        elif kind not in ("00", "01"):
            yield number, line, None


TOOLS = {
    re.compile(r"Hardware monitoring log v1"): parse_afterburner,
    re.compile(r"Pwr: ?Usage/Cap"): parse_table,
    re.compile(r"=NVSMI LOG=|\nAttached GPUs +:|<nvidia_smi_log>"): parse_query,
}
