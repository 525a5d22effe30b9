"""Figures beside their targets."""

from typing import NamedTuple

from guard_telemetry.cli.display import console, table


class Figure(NamedTuple):
    name: str
    value: float | None  # None: not measured
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def is_missed(self):
        if self.value is None:
            return False
        too_low = self.at_least is not None and self.value < self.at_least
        return too_low or (self.at_most is not None and self.value > self.at_most)


def show(heading, figures):
    """Print them, and give the exit status: 1 if a target is missed."""
    rows = [(f.name, _number(f.value), _target(f), f.detail) for f in figures]
    console().print(heading, "", table(["", "result", "target", ""], rows), "", sep="\n")
    return int(any(figure.is_missed for figure in figures))


def _number(value):
    if value is None:
        return "not measured"
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def _target(figure):
    bounds = {"at least": figure.at_least, "at most": figure.at_most}
    text = ", ".join(f"{words} {_number(n)}" for words, n in bounds.items() if n is not None)
    return text + ": MISSED" * figure.is_missed
