"""When a card woke, when it was given a burst of work, and whether the bursts keep a period."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from guard_telemetry.power.judge.idle_state import States
from guard_telemetry.power.judge.load import BUSY_PCT, POWER_LAG_S
from guard_telemetry.power.series import Mask, Series, Values, median, runs

_MOST_BURSTS = 40  # the latest ones tell what goes on now
_JITTER_SHARE, _JITTER_S = 0.05, 0.3


class Wakeup(NamedTuple):
    start_s: float  # the first sample out of idle state
    end_s: float  # the first one back in it, or the log's last


class Period(NamedTuple):
    period_s: float
    bursts: int


def at_floor(states: States) -> Mask:
    """The samples in the lowest idle state that the log shows."""
    lowest = states.idle & ~states.boosted
    return lowest if lowest.any() else states.idle


def wakeups(gpu: Series, states: States) -> list[Wakeup]:
    """Each time that the card left its idle state, for a load or not."""
    time_s, (firsts, lasts) = gpu.time_s[states.judged], runs(~at_floor(states)[states.judged])
    ends = np.minimum(lasts + 1, len(time_s) - 1)
    return list(map(Wakeup, time_s[firsts[firsts > 0]].tolist(), time_s[ends[firsts > 0]].tolist()))


def burst_starts_s(gpu: Series, states: States) -> Values:
    """When each short burst of work began, whether it woke the card or found it awake."""
    time_s, power_w = gpu.time_s, gpu["power_w"]
    up = states.judged & ~(states.idle & ~states.boosted) if states.bar else np.ones(len(gpu), bool)
    usual_w = median(power_w[up]) or np.inf
    is_burst = up & ((gpu["utilization_pct"] >= BUSY_PCT) | (power_w > 1.25 * usual_w + 5))
    # Utilization can miss a burst altogether, and the state that it leaves behind cannot.
    woke_s = np.array([-np.inf, *(wakeup.start_s for wakeup in wakeups(gpu, states))])
    is_burst |= up & (time_s - woke_s[np.searchsorted(woke_s, time_s, "right") - 1] < POWER_LAG_S)
    firsts, lasts = runs(is_burst)
    if not firsts.size:
        return time_s[firsts]
    is_new = np.append(True, firsts[1:] - lasts[:-1] > 2)
    firsts, lasts = firsts[is_new], lasts[np.append(is_new[1:], True)]
    # Work that takes up much of the time until the next is a load.
    room = np.diff(firsts, append=firsts[-1] + (np.diff(firsts[-2:]).sum() or len(gpu)))
    starts_s: Values = time_s[firsts[lasts - firsts + 1 <= 0.4 * room]]
    return starts_s


def fixed_period(
    starts_s: Values, from_s: float, until_s: float, interval_s: float
) -> Period | None:
    """The period of events that still come like clockwork at the end of a watch, if there is one.

    People's requests can fall into step by chance, so a few events must account for the whole
    watch. Only a longer series may begin late, or have others in between.
    """
    times_s: list[float] = starts_s[-_MOST_BURSTS:].tolist()
    best: list[float] = []
    for last in range(len(times_s))[-3:]:
        for before in range(last)[-3:]:
            period_s = times_s[last] - times_s[before]
            slack_s = max(_JITTER_SHARE * period_s, _JITTER_S, 1.1 * interval_s)
            if period_s < 3 * slack_s or until_s - times_s[last] > period_s + slack_s:
                continue
            beats = _beats(times_s[: last + 1], period_s, slack_s)
            share = len(beats) / sum(time_s >= beats[-1] for time_s in times_s)
            is_whole = beats[-1] - from_s <= period_s + slack_s
            is_sure = len(beats) >= 6 and share >= 0.6
            is_sure |= is_whole and len(beats) >= 3 and share >= 0.8
            if is_sure and len(beats) > len(best):
                best = beats
    return Period(round((best[0] - best[-1]) / (len(best) - 1), 1), len(best)) if best else None


def _beats(times_s: list[float], period_s: float, slack_s: float) -> list[float]:
    """The last event, and each that came one period earlier than the one before it in the list."""
    beats = [times_s[-1]]
    for time_s in reversed(times_s):
        if abs(beats[-1] - time_s - period_s) <= slack_s:
            beats.append(time_s)
    return beats
