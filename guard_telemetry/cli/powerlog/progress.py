"""Shows on standard error how far a timed step has come: a bar, or in a pipe one line a step."""

from __future__ import annotations

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from guard_telemetry.cli.display import console
from guard_telemetry.power.sample import Sample


class Steps:
    def __init__(self) -> None:
        self._screen = console(stderr=True)
        self._bars = Progress(
            TextColumn("{task.description:<12}"),
            BarColumn(),
            TextColumn("{task.completed:3.0f} of {task.total:g} s  {task.fields[now]}"),
            console=self._screen,
            auto_refresh=False,
            redirect_stdout=False,
        )
        self._tasks: dict[str, TaskID] = {}

    def __enter__(self) -> Steps:
        if self._screen.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._screen.is_terminal:
            self._bars.stop()

    def show(self, step: str, done_s: float, length_s: float, samples: list[Sample]) -> None:
        if step not in self._tasks:
            self._tasks[step] = self._bars.add_task(step, total=length_s, now="")
            if not self._screen.is_terminal:
                self._screen.print(f"{step}: {length_s:g} s")
        watts = [sample.power_w for sample in samples if sample.power_w is not None]
        states = [f"P{sample.pstate}" for sample in samples if sample.pstate is not None]
        now = " ".join([f"{sum(watts):.0f} W"] * bool(watts) + states)
        self._bars.update(self._tasks[step], completed=done_s, now=now, refresh=True)
