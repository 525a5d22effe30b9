"""The names that logs give to the readings we use, and which GPU each column is about."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from guard_telemetry.inputs.names import NUMBERED, TIME_FILLERS, TIME_UNITS, Column, Vocabulary
from guard_telemetry.power.series import PHASE_FAILED, PHASE_LOAD

UNREADABLE, LOST = -1.0, -2.0  # no reading is negative; an unknown one is NaN

_WATTS = {
    **dict.fromkeys(("w", "watt", "watts"), 1.0),
    **dict.fromkeys(("mw", "milliwatt", "milliwatts"), 1e-3),
    **dict.fromkeys(("uw", "\u00b5w", "\u03bcw", "microwatts"), 1e-6),
    **dict.fromkeys(("kw", "kilowatt", "kilowatts"), 1e3),
}
_JOULES = {"j": 1.0, "mj": 1e-3, "wh": 3600.0, "kwh": 3.6e6}
_MHZ = {"mhz": 1.0, "ghz": 1e3, "hz": 1e-6, "hertz": 1e-6}
_MIB = {"mib": 1.0, "mb": 1.0, "gib": 1024.0, "gb": 1024.0, "bytes": 2.0**-20}
_PERCENT = dict.fromkeys(("%", "pct", "percent", "perc"), 1.0) | {"ratio": 100.0}
_CELSIUS = dict.fromkeys(("c", "°c", "celsius"), 1.0)


class Field(NamedTuple):
    names: str  # the best first: a recording's, nvidia-smi's, other tools', then people's own
    units: Mapping[str, float] = {}
    highest: float = 1e15
    is_whole: bool = False  # so that 1.695 and 1,695 can only be 1695
    words: Mapping[str, float] | None = None


READINGS = {
    "power_w": Field(
        "power_w power.draw power.draw.average power.draw.instant power_average_w power_instant_w "
        "pwr power board_power_draw total_board_power board_power power_usage power_used "
        "power_consumption watts watt wattage pwr_draw draw avg_power power_avg average_power "
        "mean_power power_mean instant_power power_instant total_power power_total "
        f"chip_power_draw asic_power milliwatts w mw {NUMBERED}",
        _WATTS,
        10_000,
    ),
    "energy_j": Field("energy_j", _JOULES),
    "pstate": Field("pstate performance_state perf_state pstat", highest=15),
    "sm_clock_mhz": Field(
        "sm_clock_mhz clocks.current.sm clocks.sm clocks.current.graphics clocks.gr pclk smclk "
        "sm_clock clock_sm graphics_clock clock_graphics gr_clock core_clock sm_mhz clock",
        _MHZ,
        1e5,
        True,
    ),
    "mem_clock_mhz": Field(
        "mem_clock_mhz clocks.current.memory clocks.mem mclk mmclk mem_clock memory_clock "
        "clock_mem mem_clk mem_mhz",
        _MHZ,
        1e5,
        True,
    ),
    "utilization_pct": Field(
        "utilization_pct utilization.gpu sm gputl utilization utilisation util sm_util core_load "
        "gpu_load gpu_usage %",
        _PERCENT,
        100,
    ),
    "memory_utilization_pct": Field(
        "utilization.memory mem mcutl mem_util memory_util memory_controller_load", _PERCENT, 100
    ),
    "memory_used_mib": Field(
        "memory_used_mib memory.used fb fbusd fb_used mem_used used_memory used_mem vram_used "
        "memory_allocated vram mem_mib mem_mb memory_mib memory_mb",
        _MIB,
        1e8,
        True,
    ),
    "temperature_c": Field(
        "temperature_c temperature.gpu gtemp temp tmptr temperature", _CELSIUS, 300
    ),
    "pcie_gen": Field("pcie_gen pcie.link.gen.current pcie.link.gen.gpucurrent", highest=20),
    "compute_processes": Field("compute_processes", highest=1e6),
    "asleep": Field("status", words={"asleep": 1.0, "lost": LOST}),
    "lost": Field(""),  # has no column: any cell may say so
    "phase": Field("phase", words={"load": PHASE_LOAD, "failed": PHASE_FAILED}),
}
FIELDS = READINGS | {
    "gpu": Field(
        "gpu gpu_index gpu_id gpu_idx gpu_num gpu_number device_index index idx entity device_id "
        "device card local_rank",
        highest=4096,
    ),
    "elapsed_s": Field("elapsed_s"),
    "time": Field(
        "timestamp time datetime date_time epoch ts unix utc sample_time elapsed elapsed_time "
        "time_elapsed relative_time rel_time t_rel t seconds sec recorded_at created_at wall_clock "
        "time_since_start time_offset runtime uptime monotonic t_mono",
        TIME_UNITS,
    ),
    "date": Field("date"),
    "metric": Field(
        "metric metric_name field field_name series sensor variable measurement type key"
    ),
    "value": Field("value metric_value"),
    "unit": Field("unit units"),
    "duration": Field("duration", TIME_UNITS),
    "sum": Field("energy energy_consumed energy_used total_energy joules emissions", _JOULES),
    "uuid": Field("uuid gpu_uuid"),
    "bus_id": Field("pci.bus_id gpu_bus_id serial gpu_serial bus_id"),
    "host": Field("hostname host node node_name node_id machine"),
    "name": Field("name gpu_name device_name"),
    "power_limit_w": Field(
        "power_limit_w enforced.power.limit power.limit power_cap power_max", _WATTS, 10_000
    ),
    **{name: Field(name) for name in ("xids", "workload", "label", "source", "format_version")},
}
_VOCABULARY = Vocabulary(
    {meaning: (field.names, field.units) for meaning, field in FIELDS.items()},
    f"gpu gpus devices cuda nvidia nvml smi dcgm fi dev current now reading sample data metrics in "
    f"value guard telemetry {TIME_FILLERS}",
)
_GPU_READINGS = {"power_w", "pstate", "sm_clock_mhz", "utilization_pct"}
_CARD_FIELDS = (*READINGS, "name", "uuid", "power_limit_w")
_ONLY_IN_RECORDINGS = ("asleep", "phase", "xids", "workload", "label", "source")
_CARD_ONLY_PREFIXES = ("power.draw", "board_", "total_board_", "clocks.", "memory.")
_SECOND_BEST = re.compile(f"chip|asic|avg|average|mean|{NUMBERED}")
_FALLBACKS = ("power.draw", "power_average_w", "power_instant_w")
_PROMETHEUS_SERIES = re.compile(r'([\w: ]*)\{(\w+=".*")\}')
_WANDB_SERIES = re.compile(r"(?:(.*) - )?system[./]gpu\.(?:process\.)?(\d+)\.([\w ]+)", re.I)
_WANDB_NAMES = {"gpu": "utilization.gpu", "memory": "utilization.memory", "memoryallocated": "-"}
LABELS = ("metric", "unit", "gpu", "uuid", "host", "name")  # that identify a series

GpuColumns = dict[str, list[Column]]  # for each field, its column and then any fallbacks


def find_columns(names: Sequence[str]) -> dict[str, list[Column]]:
    """Each field's columns, the best first; nothing if these are not the names of a GPU log."""
    found = _VOCABULARY.find(names)
    if {"value", "name"} <= found.keys() and all(
        c.known_as == "type" for c in found.get("metric", [])
    ):
        found["metric"] = found.pop("name")
    is_dmon = "gpu" in found and bool({"rxpci", "fb"} & set(names))
    has_series = {"metric", "value"} <= found.keys() or any(map(labels_in, names))
    if not (is_dmon or has_series or _GPU_READINGS & found.keys()):
        return {}
    if "format_version" not in found:
        found = {name: at for name, at in found.items() if name not in _ONLY_IN_RECORDINGS}
    if "sm" not in names and "mem" in names:  # outside dmon, it may as well be the memory in use
        found.pop("memory_utilization_pct", None)
    return {name: _of_gpus(at) if name in READINGS else at for name, at in found.items()}


def labels_in(name: str) -> dict[str, str]:
    """A column's labels, if it is named like a series in Grafana or Weights & Biases."""
    if series := _PROMETHEUS_SERIES.fullmatch(name):
        labels = dict(re.findall(r'(\w+)="([^"]*)"', series[2]))
        return series_labels({"__name__": series[1]} | labels)
    if series := _WANDB_SERIES.fullmatch(name):
        run, gpu, metric = series.groups("")
        return {"metric": _WANDB_NAMES.get(metric.lower(), metric), "gpu": gpu, "host": run}
    return {}


def series_labels(labels: dict[str, str]) -> dict[str, str]:
    """Translate Prometheus's labels to `LABELS`."""
    ours = {key: labels[at[0].name] for key, at in _VOCABULARY.find([*labels]).items()}
    ours.setdefault("host", labels.get("instance") or labels.get("job", ""))
    ours |= {"metric": labels.get("__name__", ""), "name": labels.get("modelName", "")}
    return {label: ours.get(label, "") for label in LABELS}


def is_reading(name: str) -> bool:
    return any(key in READINGS or key == "power_limit_w" for key in _VOCABULARY.find([name]))


def _of_gpus(columns: list[Column]) -> list[Column]:
    """Beside `gpu_power`, a bare `power` or `total_power` measures something other than the GPU."""
    named = [c for c in columns if "gpu" in c.name.lower()]
    if all(_SECOND_BEST.search(column.known_as) for column in named):
        return columns
    return [c for c in columns if c in named or c.known_as.startswith(_CARD_ONLY_PREFIXES)]


def columns_by_gpu(found: dict[str, list[Column]]) -> dict[int | None, GpuColumns]:
    """The columns of each GPU in a row, under None where a row is about one GPU."""
    fields = {name: at for name, at in found.items() if name in _CARD_FIELDS}
    power = found.get("power_w", [])
    if power and "total" in power[0].known_as:
        power = [column for column in power if column.number is not None] or power
    has_index = "gpu" in found and len(power) == 1
    if power and power[0].number is not None and not has_index:
        alike = [column for column in power if column.known_as == power[0].known_as]
        numbers = sorted({column.number for column in alike if column.number is not None})
        if power[0].known_as == NUMBERED and len(numbers) < len(alike):  # of several hosts
            return {n: {"power_w": [column]} for n, column in enumerate(alike)}
        return {n: _card(fields, [c for c in power if c.number == n], n) for n in numbers}
    same_name = [column for column in power if column.name == power[0].name]
    if len(same_name) > 1 and "gpu" not in found:
        return {n: _nth_card(fields, n, len(same_name)) for n in range(len(same_name))}
    card = _card(fields, power, None)
    if "format_version" in found and power:
        card["power_w"] = power[:1]
    return {None: card}


def _card(fields: GpuColumns, power: list[Column], number: int | None) -> GpuColumns:
    card = {}
    for name, columns in fields.items():
        if ours := [column for column in columns if column.number == number]:
            # HWiNFO repeats names for each graphics chip, and keeps a chip's columns together.
            best = [column for column in ours if column.known_as == ours[0].known_as]
            card[name] = [min(best, key=lambda c: abs(c.place - power[0].place) if power else 0)]
    if power:
        # A card may give average or instant power where it gives no power.draw.
        card["power_w"] = power[:1] + [c for c in power[1:] if c.known_as.startswith(_FALLBACKS)]
    return card


def _nth_card(fields: GpuColumns, place: int, count: int) -> GpuColumns:
    """Where each GPU's column has the same name, the columns are in the order of the GPUs."""
    alike = {
        name: [column for column in columns if column.name == columns[0].name]
        for name, columns in fields.items()
    }
    return {name: [columns[place]] for name, columns in alike.items() if len(columns) == count}
