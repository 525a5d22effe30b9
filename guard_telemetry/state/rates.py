"""Recent rates and ratios from running totals, so that they mean the same for every engine."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from typing import Any

WINDOW_S = 5.0

_PER_SECOND = {
    "prefill_tokens_per_s": "computed_tokens_total",
    "decode_tokens_per_s": "generated_tokens_total",
    "busy_frac": "busy_s_total",
}
# field: (the totals summed above the line, those summed below it)
_RATIOS = {
    "prefix_cache_hit_frac": (
        ("cached_tokens_total",),
        ("cached_tokens_total", "computed_tokens_total"),
    ),
    "step_time_s": (("finished_busy_s",), ("steps_total",)),
    "spec_accept_length": (
        ("spec_accepted_tokens_total", "spec_drafts_total"),
        ("spec_drafts_total",),
    ),
    "spec_accept_frac": (("spec_accepted_tokens_total",), ("spec_draft_tokens_total",)),
}
_TOTALS = {*_PER_SECOND.values(), *(t for pair in _RATIOS.values() for ts in pair for t in ts)}


class Rates:
    """A rate falls to 0 on an idle engine. A ratio keeps its last value, or has none yet."""

    def __init__(self, now_s: float) -> None:
        self._history: deque[tuple[float, dict[str, float]]] = deque([(now_s, {})])
        self._ratios: dict[str, float] = {}

    def update(self, now_s: float, fields: Mapping[str, Any]) -> dict[str, float]:
        totals = {name: fields[name] for name in _TOTALS if fields.get(name) is not None}
        while len(self._history) > 1 and self._history[1][0] <= now_s - WINDOW_S:
            self._history.popleft()
        then_s, before = self._history[0]
        self._history.append((now_s, totals))
        gains = {name: max(0, total - before.get(name, 0)) for name, total in totals.items()}

        for field, (above, below) in _RATIOS.items():
            if gains.keys() >= {*above, *below} and (whole := sum(gains[t] for t in below)):
                self._ratios[field] = sum(gains[t] for t in above) / whole
        span_s = max(now_s - then_s, 1e-3)
        rates = {f: gains[total] / span_s for f, total in _PER_SECOND.items() if total in gains}
        if "busy_frac" in rates:
            rates["busy_frac"] = min(rates["busy_frac"], 1.0)
        return {field: round(value, 6) for field, value in (rates | self._ratios).items()}
