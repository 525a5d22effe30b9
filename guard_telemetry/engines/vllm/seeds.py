"""Takes back what a seeded request's generator drew for tokens that were dropped.

The V1 runner keeps one generator for a request's whole life. The V2 runner needs no help, since
its noise depends only on the seed and the position.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch

REMEMBERED_STEPS = 32  # more than can be in flight
_DRAWS = "_guard_telemetry_draws"  # on the runner's state of a request, so that they go with it


class Seeds:
    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._set_aside: dict[int, torch.Generator] = {}  # by row

    def before_sampling(self, scheduled_tokens: Sequence[int], drafts: Sequence[int]) -> None:
        """Only by now has the runner corrected its counts for the drafts that were rejected."""
        runner, batch = self._runner, self._runner.input_batch
        for row, generator in tuple(batch.generators.items()):
            if not runner.discard_request_mask.np[row]:
                request = runner.requests[batch.req_ids[row]]
                tokens = request.num_computed_tokens + scheduled_tokens[row]
                _rewind(request, generator, tokens - (drafts[row] if drafts else 0))
            elif generator.device.type == "cpu":
                # vLLM takes back an unfinished prefill's draw by its offset, and dies with none.
                self._set_aside[row] = batch.generators.pop(row)

    def after_step(self) -> None:
        while self._set_aside:
            row, generator = self._set_aside.popitem()
            self._runner.input_batch.generators[row] = generator


def _rewind(request: Any, generator: torch.Generator, position: int) -> None:
    """If the token at `position` has been drawn before, go back to the state before that draw."""
    if (draws := getattr(request, _DRAWS, None)) is None:
        setattr(request, _DRAWS, draws := deque(maxlen=REMEMBERED_STEPS))
    at = (request.num_prompt_tokens, position)  # streamed input makes the prompt longer
    while draws and draws[-1][0] >= at:
        generator.set_state(draws.pop()[1])
    draws.append((at, generator.get_state()))
