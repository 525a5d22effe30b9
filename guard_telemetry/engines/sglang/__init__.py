"""The SGLang plugin.

SGLang only logs a plugin's error, or a hook of its registry that found no target, and then serves
unguarded. So this wraps two entrances itself, and each scheduler verifies its own seams.
"""

from __future__ import annotations

import functools
import multiprocessing
import sys
from typing import Any

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines.hooks import Seam
from guard_telemetry.engines.savings import before_cuda
from guard_telemetry.engines.sglang import seams
from guard_telemetry.errors import GuardError, InputError
from guard_telemetry.log import make_visible

_HOOKED = "_guard_telemetry_hooked"


def register() -> None:
    """SGLang calls this in each of its processes. It starts nothing."""
    from guard_telemetry.engines.sglang import server

    try:
        if engine := _load_if_used(seams.ENGINE):
            _hook_launch(engine)
        if scheduler := _load_if_used(seams.SCHEDULER):
            _hook_scheduler(scheduler)
        if manager := _load_if_used(seams.TOKENIZER_MANAGER):
            _hook_tokenizer_manager(manager)
    except (ImportError, AttributeError) as error:
        _unsupported(error)
    server.add_metrics()  # in a further HTTP worker, which launches nothing


def _load_if_used(seam: Seam) -> Any:
    """A child process has imported what it will run, and need not pay for the rest."""
    is_first_process = multiprocessing.parent_process() is None
    return seam.load() if is_first_process or seam.owner.split(":")[0] in sys.modules else None


def _unsupported(error: Exception) -> None:
    from guard_telemetry.engines.rank import refuse_or_warn

    try:
        settings = Settings.from_env()
        is_said = multiprocessing.parent_process() is not None and not settings.require
        if settings.mode is not Mode.OFF and not is_said:
            refuse_or_warn(settings, f"this SGLang is not supported ({error}). {seams.REMEDY}")
    except (GuardError, InputError) as refusal:
        raise SystemExit(str(refusal)) from None  # SGLang would swallow any Exception


def _hook_launch(engine: Any) -> None:
    original = engine._launch_subprocesses.__func__
    if hasattr(original, _HOOKED):
        return

    @functools.wraps(original)
    def launch(cls: Any, server_args: Any, *args: Any, **kwargs: Any) -> Any:
        from guard_telemetry.engines.sglang import server

        server.before_launch(server_args)
        return original(cls, server_args, *args, **kwargs)

    setattr(launch, _HOOKED, True)
    engine._launch_subprocesses = classmethod(launch)


def _hook_scheduler(scheduler: Any) -> None:
    original = scheduler.__init__
    if hasattr(original, _HOOKED):
        return

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from guard_telemetry.engines.sglang import savings
        from guard_telemetry.engines.sglang.scheduler import GuardedScheduler

        make_visible("sglang")
        before_cuda(settings := Settings.from_env())
        with GuardedScheduler(self, settings).starting():
            original(self, *args, **kwargs)
        savings.attach(self, settings)

    setattr(__init__, _HOOKED, True)
    scheduler.__init__ = __init__


def _hook_tokenizer_manager(manager: Any) -> None:
    original = manager.__init__
    if hasattr(original, _HOOKED):
        return

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        from guard_telemetry.engines.sglang.prompts import PromptGuard

        original(self, *args, **kwargs)
        if Settings.from_env().mode is not Mode.OFF:
            PromptGuard(self)

    setattr(__init__, _HOOKED, True)
    manager.__init__ = __init__
