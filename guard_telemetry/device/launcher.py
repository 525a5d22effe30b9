"""Launches a Triton kernel that has one variant, without Triton's search for one each time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import triton

from guard_telemetry.device.counters import Counters

# In these, a compiled kernel's `run` only sets up scratch memory for a function that we know.
_KNOWN_LAUNCHERS = ("3.7.", "3.8.")


class Launcher:
    def __init__(self, function: Any, counters: Counters) -> None:
        self._function, self._counters = function, counters
        self._stream_handle = counters.stream_handle
        self._run: Any = None
        self._fixed: tuple[Any, ...] = ()  # its arguments between the stream and the kernel's own
        self._is_bare = False

    def launch(self, across: int, down: int, arguments: Sequence[int]) -> None:
        if self._run is None or (stream := self._stream_handle()) is None:
            with self._counters.made_current():
                compiled = self._function[across, down, 1](*arguments)
            if compiled is not None:  # the interpreter gives none
                self._learn(compiled)
        elif self._is_bare:
            self._run(across, down, 1, stream, *self._fixed, tuple(arguments))
        else:
            self._run(across, down, 1, stream, *self._fixed, *arguments)

    def _learn(self, compiled: Any) -> None:
        run, unhooked = compiled.run, (compiled.packed_metadata, None, None, None)
        self._is_bare = (
            triton.__version__.startswith(_KNOWN_LAUNCHERS)
            and type(run).__name__ == "CudaLauncher"
            and not (run.global_scratch_size or run.profile_scratch_size)
            and not getattr(run, "gsan_enabled", False)
        )
        if self._is_bare:
            options = (run.launch_cooperative_grid, run.launch_pdl)
            types = (run.arg_annotations, run.kernel_signature)
            self._run = run.launch
            self._fixed = (compiled.function, *options, *unhooked, None, None, *types)
        else:
            self._run, self._fixed = run, (compiled.function, *unhooked)
