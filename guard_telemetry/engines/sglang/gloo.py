"""Each gloo group has a thread that wakes every 10 ms, and SGLang makes many groups of one rank.

Such a group has no peer to talk to, so all of them can share one thread at no cost.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as distributed

from guard_telemetry.engines import savings
from guard_telemetry.engines.hooks import Function, Hooks, around_class

NAME = "gloo_timers"


class _LoneGroups:
    def __init__(self) -> None:
        self.shared = 0
        self._devices: list[Any] = []  # the first one's, each of which owns a thread
        hooks = Hooks()
        self._note = hooks.contained(NAME, self._note_devices)
        self._options = hooks.contained(NAME, self._options_for)

    def make(self, init: Function, group: Any, *args: Any, **kwargs: Any) -> None:
        # As torch makes it. From 2.14 it also passes `enable_reconfigure=False`.
        is_lone = args[2:] == (1,) and {k for k, v in kwargs.items() if v} == {"timeout"}
        if is_lone and self._devices and (options := self._options(kwargs["timeout"])):
            init(group, *args, options)
            self.shared += 1
            return
        init(group, *args, **kwargs)
        if is_lone:
            self._note(group)

    def _note_devices(self, group: Any) -> None:
        self._devices = group.options._devices

    def _options_for(self, timeout: Any) -> Any:
        options = distributed.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._devices, options._timeout = self._devices, timeout
        return options


_lone_groups = _LoneGroups()


def share_timers() -> None:
    """Call it before SGLang makes its groups."""
    if distributed.is_gloo_available():
        around_class(distributed.ProcessGroupGloo, "__init__", _lone_groups.make)


def say_how_many(_scheduler: Any) -> None:
    if count := _lone_groups.shared:
        savings.say_made(NAME, f"{count} process groups of one rank start no timer thread")
    else:
        savings.say_declined(NAME, "it found no two process groups of one rank that could share")
