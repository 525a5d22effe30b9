"""How long a forward pass takes.

The default coefficients are those of NVIDIA Dynamo's mock engine, so that the two can be compared.
They describe no particular card: scale them with `speedup` until the latencies look like yours.
"""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Timing:
    """Each triple is (a, b, c) in a + b·x + c·x² milliseconds."""

    speedup: float = 1.0
    # x is the number of prompt tokens computed.
    prefill_ms: tuple[float, float, float] = (16.50142, 1.518344e-2, 4.209989e-7)
    # x is the batch's context as a share of the KV cache, at most 1. It must not fall as x grows.
    decode_ms: tuple[float, float, float] = (5.74, 54.01, -25.74)

    def prefill_s(self, tokens: int) -> float:
        a, b, c = self.prefill_ms
        return (a + (b + c * tokens) * tokens) / (1000 * self.speedup)

    def decode_s(self, share: float) -> float:
        a, b, c = self.decode_ms
        if share > 1:  # a shared prefix counts once for each request
            share = 1
        return (a + (b + c * share) * share) / (1000 * self.speedup)

    def decode_run_s(self, share: float, growth: float, passes: int) -> float:
        """The sum of `decode_s(share + k * growth)` over the passes, in constant time."""
        rising = passes
        if share + passes * growth > 1:
            rising = max(0, math.ceil((1 - share) / growth))
        # The mean of a parabola is its value at the mean, plus c times the variance.
        variance = growth * growth * (rising * rising - 1) / 12
        mean_s = self.decode_s(share + growth * (rising - 1) / 2)
        mean_s += self.decode_ms[2] * variance / (1000 * self.speedup)
        return rising * mean_s + ((passes - rising) * self.decode_s(1) if passes > rising else 0)
