"""Show each GPU's power and state, and a summary on Ctrl-C. In a pipe, print one line a sample.

examples:
  powerlog
  powerlog --gpus 0,1 --interval 0.5
"""

from __future__ import annotations

import argparse
import contextlib
from collections import Counter
from dataclasses import dataclass, field

from rich.live import Live

from guard_telemetry.cli.common import Exit, positive_float
from guard_telemetry.cli.display import console, number, table
from guard_telemetry.cli.powerlog import options
from guard_telemetry.cli.powerlog.output import energy, say
from guard_telemetry.power.record.nvml import Nvml
from guard_telemetry.power.record.sampler import ticks
from guard_telemetry.power.record.signals import Signals
from guard_telemetry.power.sample import Sample

_HEADERS = ("Time", "GPU", "State", "Power", "SM MHz", "Mem MHz", "Util", "MiB", "Temp", "Procs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_sampling(parser, interval_s=1.0)
    parser.add_argument("--duration", type=positive_float, metavar="S", help="stop after this long")


def run(args: argparse.Namespace) -> int:
    screen = console()
    with Signals() as signals, Nvml(args.gpus) as nvml:
        tallies = [_Tally(longest_step_s=max(2.0, 5 * args.interval)) for _ in nvml.gpus]
        if not screen.is_terminal:
            print(_line(_HEADERS))
        live = Live(console=screen, auto_refresh=False)
        with live if screen.is_terminal else contextlib.nullcontext():
            for time_s in ticks(args.interval, args.duration, signals.wait):
                samples = nvml.sample()
                for tally, sample in zip(tallies, samples, strict=True):
                    tally.add(time_s, sample)
                rows = [_row(time_s, sample) for sample in samples]
                if screen.is_terminal:
                    live.update(table(_HEADERS, rows), refresh=True)
                else:
                    print("\n".join(map(_line, rows)), flush=True)
    say()
    headers = ("GPU", "Name", "Mean", "Min", "Max", "Energy", "P-states", "Xids")
    totals = [(gpu.number, gpu.name, *t.cells()) for gpu, t in zip(nvml.gpus, tallies, strict=True)]
    screen.print(table(headers, totals))
    return Exit.OK


def _row(time_s: float, sample: Sample) -> tuple[str, ...]:
    pstate = "-" if sample.pstate is None else f"P{sample.pstate}"
    return (
        f"{time_s:.1f} s",
        str(sample.gpu.number),
        pstate if sample.status == "ok" else sample.status,
        number(sample.power_w, unit=" W"),
        number(sample.sm_clock_mhz, "d"),
        number(sample.mem_clock_mhz, "d"),
        number(sample.utilization_pct, "d", "%"),
        number(sample.memory_used_mib, "d"),
        number(sample.temperature_c, "d", " C"),
        number(sample.compute_processes, "d"),
    )


def _line(cells: tuple[str, ...]) -> str:
    return " ".join(f"{cell:>8}" for cell in cells)


@dataclass
class _Tally:
    """Running totals, so that a table left open for weeks holds no history."""

    longest_step_s: float
    energy_j: float = 0.0
    measured_s: float = 0.0
    last: tuple[float, float] | None = None
    extremes_w: tuple[float, ...] = ()
    pstates: Counter[int] = field(default_factory=Counter)
    xids: set[int] = field(default_factory=set)

    def add(self, time_s: float, sample: Sample) -> None:
        self.xids.update(sample.xids)
        if sample.pstate is not None:
            self.pstates[sample.pstate] += 1
        if (power_w := sample.power_w) is None:
            return
        if self.last and (step_s := time_s - self.last[0]) <= self.longest_step_s:
            self.energy_j += step_s * (power_w + self.last[1]) / 2
            self.measured_s += step_s
        self.last = time_s, power_w
        self.extremes_w = min((power_w, *self.extremes_w)), max((power_w, *self.extremes_w))

    def cells(self) -> tuple[str | None, ...]:
        low_w, high_w = self.extremes_w or (None, None)
        mean_w = self.energy_j / self.measured_s if self.measured_s else low_w
        shares = [f"P{s} {n / self.pstates.total():.0%}" for s, n in sorted(self.pstates.items())]
        return (
            *(number(power_w, unit=" W") for power_w in (mean_w, low_w, high_w)),
            energy(self.energy_j if self.measured_s else None),
            ", ".join(shares) or None,
            " ".join(map(str, sorted(self.xids))) or None,
        )
