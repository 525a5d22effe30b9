"""The guard's settings, parsed once from the environment into a frozen record."""

from __future__ import annotations

import enum
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from guard_telemetry.errors import InputError
from guard_telemetry.sites import CLIENT_SITES, DRAFT, ENGINE_SITES

PREFIX = "VLLM_E2_GUARD_"


class Mode(enum.Enum):
    WARN = "warn"
    RETRY = "retry"
    ABORT = "abort"
    RAISE = "raise"
    OFF = "off"


class Save(enum.Enum):
    OFF = "off"
    ON = "on"  # every idle saving that costs no latency
    MAX = "max"  # also the driver's boost, which costs some


@dataclass(frozen=True)
class Settings:
    mode: Mode = Mode.RETRY
    fatal_sites: frozenset[str] = frozenset()
    require: bool = False
    interval_s: float = 0.05
    idle_tail_s: float = 2.0
    stats_s: float = 0.0
    log_path: str | None = None
    drill: bool = False
    skip_sites: frozenset[str] = frozenset()
    save: Save = Save.OFF
    history_dir: str | None = None  # else /dev/shm
    may_park: bool = True  # from a fork of vLLM that shares our prefix

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> Settings:
        """Read the variables. A bad one raises a `ValueError` that names it and its value."""
        values = {}
        for variable, (field, parse, expected) in VARIABLES.items():
            text = env.get(variable, "").strip()
            if not text:
                continue
            try:
                values[field] = parse(text)
            except (KeyError, ValueError):
                raise InputError(f"{variable}={text!r} is not valid: use {expected}") from None
        if values.get("may_park") is False:
            values.setdefault("idle_tail_s", math.inf)
        if values.get("save", Save.OFF) is not Save.OFF:
            values.setdefault("idle_tail_s", 0.0)
        return cls(**values)

    def is_fatal(self, site: str) -> bool:
        is_clients = site in CLIENT_SITES  # or any client could stop the server
        return (self.mode is Mode.RAISE and not is_clients) or site.lower() in self.fatal_sites


def _switch(text: str) -> bool:
    on, off = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
    return {**dict.fromkeys(on, True), **dict.fromkeys(off, False)}[text.lower()]


def _save(text: str) -> Save:
    if text.lower() == Save.MAX.value:
        return Save.MAX
    return Save.ON if _switch(text) else Save.OFF  # YAML turns a bare `on` into `true`


def _sites(text: str) -> frozenset[str]:
    names = frozenset(name.strip() for name in text.lower().split(","))
    return names - {"", "none"}


def _engine_sites(text: str) -> frozenset[str]:
    if not (names := _sites(text)) <= {*ENGINE_SITES, DRAFT}:
        raise ValueError(text)
    return names


def _seconds(allowed: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not allowed(seconds := float(text)):
            raise ValueError(text)
        return seconds + 0.0  # -0 prints as 0

    return parse


# variable: (field of Settings, parser, what the parser takes)
VARIABLES: dict[str, tuple[str, Callable[[str], Any], str]] = {
    PREFIX + "MODE": ("mode", lambda text: Mode(text.lower()), "retry, warn, abort, raise or off"),
    PREFIX + "FATAL_SITES": ("fatal_sites", _sites, "site names separated by commas"),
    PREFIX + "SKIP_SITES": (
        "skip_sites",
        _engine_sites,
        f"some of {', '.join(ENGINE_SITES)} and {DRAFT}, separated by commas",
    ),
    PREFIX + "REQUIRE": ("require", _switch, "0 or 1"),
    PREFIX + "INTERVAL": (
        "interval_s",
        _seconds(lambda s: 0 < s < math.inf),
        "a finite number of seconds above 0",
    ),
    PREFIX + "IDLE_TAIL": (
        "idle_tail_s",
        _seconds(lambda s: s >= 0),
        "a number of seconds, 0 or more, or inf",
    ),
    PREFIX + "STATS": (
        "stats_s",
        _seconds(lambda s: 0 <= s < math.inf),
        "a finite number of seconds, or 0 for no stats line",
    ),
    PREFIX + "LOG": ("log_path", os.path.expanduser, "the path of a file"),
    PREFIX + "HISTORY_DIR": ("history_dir", os.path.expanduser, "the path of a folder"),
    PREFIX + "DRILL": ("drill", _switch, "0 or 1"),
    PREFIX + "SAVE": ("save", _save, "off, on or max"),
    PREFIX + "IDLE": ("may_park", _switch, "0 or 1"),
}
