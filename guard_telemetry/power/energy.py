"""Watts into joules, and into a year's kWh. Logs, the live table and the daemon all count here."""

from __future__ import annotations

from typing import Any, TypeVar

J_PER_KWH = 3.6e6
DAYS_PER_YEAR = 365
_GAP_INTERVALS, _GAP_LEAST_S = 5, 2.0

Numbers = TypeVar("Numbers", bound=Any)  # a float, or an array of them


def step_energy_j(before_w: Numbers, after_w: Numbers, step_s: Numbers) -> Numbers:
    """The energy between two readings, as a trapezoid."""
    energy_j: Numbers = (before_w + after_w) / 2 * step_s
    return energy_j


def longest_step_s(interval_s: float) -> float:
    """A longer step between samples is a gap, which counts toward no energy."""
    return max(_GAP_INTERVALS * interval_s, _GAP_LEAST_S)


def kwh_per_year(power_w: float, hours_per_day: float = 24.0) -> float:
    return power_w * hours_per_day * DAYS_PER_YEAR / 1000
