"""The memory that a rank's launches share: above all the flags of the requests that they hit."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from guard_telemetry.device.counters import Counters
from guard_telemetry.violations import FIRST_ROW_FLAG, FLAG_STEP_SHIFT, NO_ROW

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

STEPS_KEPT = 512


class Workspace:
    """A flag holds its step's number, and is written straight into host memory, only on a hit.

    So a clean step copies and resets nothing, and the flags can be read once that step's output
    has arrived. Where the device cannot write host memory, they stay on it and are fetched.
    """

    def __init__(self, counters: Counters, max_rows: int, max_tokens: int, on_host: bool) -> None:
        self.counters = counters

        def unset(*shape: int, host: bool = False) -> torch.Tensor:
            device, pinned = (
                "cpu" if host else counters.device,
                host and counters.device.type != "cpu",
            )
            return torch.full(shape, -1, dtype=torch.int64, device=device, pin_memory=pinned)

        with torch.inference_mode(False):
            self.flags = unset(STEPS_KEPT, FIRST_ROW_FLAG + max_rows, host=on_host)
            # For each token of the batch: the step, if its slot must not be written in it.
            self.voided = unset(max_tokens)
            # For each row of logits: what its programs have found so far. Zero between launches.
            self.tallies = torch.zeros_like(self.voided)
        counters.flag_tables.append(self.flags)
        self.host_flags = self.flags.numpy() if self.flags.is_cpu else None

    def flags_of(self, step: int) -> torch.Tensor:
        return self.flags[step % STEPS_KEPT]

    def flagged(self, step: int) -> dict[int, int]:
        """For each row that was hit in `step`, NO_ROW too, a bit for each slot that it hit."""
        place = step % STEPS_KEPT
        if self.host_flags is None:
            return _rows_hit(self.counters.fetch(self.flags[place]).numpy(), step)
        return _rows_hit(self.host_flags[place], step) if self.host_flags[place, 0] == step else {}


def _rows_hit(flags: NDArray[np.int64], step: int) -> dict[int, int]:
    rows = (flags[1:] >> FLAG_STEP_SHIFT == step).nonzero()[0] + NO_ROW
    return {int(row): int(flags[FIRST_ROW_FLAG + row]) % 2**FLAG_STEP_SHIFT for row in rows}
