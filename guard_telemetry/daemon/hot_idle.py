"""Applies the idle rule to one live reading after another: has an idle engine's GPU recovered?"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Sequence

from guard_telemetry.power.judge.idle_state import classify
from guard_telemetry.power.judge.recovery import LASTING_S
from guard_telemetry.power.sample import Sample
from guard_telemetry.power.series import Series


class HotIdle:
    """`is_hot` is True only on evidence, and None where the readings allow no verdict.

    The baseline is the lowest level that the card has held under these very engines, long idle.
    What it drew before their models were loaded is no level that it could return to.
    """

    def __init__(self, within_s: float) -> None:
        self.is_hot: bool | None = None
        self._within_s = within_s
        self._engines: Sequence[object] = ()
        self._baseline: Sample | None = None
        # Cards blip up and down, so a level or a verdict counts once it has lasted.
        self._recent: deque[tuple[float, Sample, bool | None]] = deque()

    def observe(
        self, now_s: float, sample: Sample, idle_s: float | None, engines: Sequence[object]
    ) -> None:
        """`idle_s` is how long all the GPU's `engines` have been idle; None if it has none."""
        if engines and engines != self._engines:
            self._engines, self._baseline, self.is_hot = engines, None, None
            self._recent.clear()
        if idle_s is None or sample.status == "lost":
            self.is_hot = None
        elif idle_s < self._within_s:
            self.is_hot = False
        if idle_s is None or idle_s <= max(0.0, self._within_s - LASTING_S):
            self._recent.clear()
            return
        sample, recent = _essentials(sample), self._recent
        recent.append((now_s, sample, _looks_hot(sample, self._baseline, len(engines))))
        while len(recent) > 2 and recent[1][0] <= now_s - LASTING_S:
            recent.popleft()
        if recent[0][0] > now_s - LASTING_S or idle_s < self._within_s:
            return
        _, samples, verdicts = zip(*recent, strict=True)
        if len(set(verdicts)) == 1:
            self.is_hot = verdicts[0]
        if all(s.power_w and not s.utilization_pct and s.compute_processes != 0 for s in samples):
            held = max(samples, key=_power_w)
            self._baseline = min(self._baseline or held, held, key=_power_w)


@functools.lru_cache(maxsize=1024)
def _looks_hot(sample: Sample, baseline: Sample | None, engines: int) -> bool | None:
    series = Series.of([0], [sample])
    states = classify(series, Series.of([0], [baseline]) if baseline else None)
    if states.busy[0]:  # a spinning collective, unless some other program is at work there
        return None if (sample.compute_processes or 0) > engines else True
    if states.idle[0]:  # being no worse than the baseline says nothing if that was already hot
        return False if classify(series).idle[0] and not states.boosted[0] else None
    return True if states.judged[0] and not states.context_unknown else None


def _essentials(sample: Sample) -> Sample:
    """Without what changes all the time, an idle card's samples repeat and are judged once."""
    return sample._replace(
        power_w=sample.power_w and round(sample.power_w),
        power_instant_w=None,
        power_average_w=None,
        energy_j=None,
        temperature_c=None,
    )


def _power_w(sample: Sample) -> float:
    return sample.power_w or 0.0
