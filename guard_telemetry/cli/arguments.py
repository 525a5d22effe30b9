"""The types of arguments that several commands take."""

from __future__ import annotations

import argparse
import contextlib
import math
from collections.abc import Callable
from typing import Any


def between(low: float, high: float = math.inf, kind: type = float) -> Callable[[str], Any]:
    """An argparse type: a finite `float` or an `int` within these bounds."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if low <= (value := kind(text)) <= high and value != math.inf:
                return value + 0  # -0 prints as 0
        noun = "a whole number" if kind is int else "a finite number"
        bounds = f"of {low:g} or more" if high == math.inf else f"from {low:.10g} to {high:.10g}"
        raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {bounds}")

    return parse


def whole(low: int, high: int) -> Callable[[str], Any]:
    return between(low, high, int)


def word_list(text: str) -> list[str]:
    return [word.strip() for word in text.split(",")]


def positive_float(text: str) -> float:
    """An argparse type: a finite number above 0."""
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a finite number above 0")
