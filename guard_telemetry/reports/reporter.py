"""Where reports go: the totals, the recent list, the log, listeners, and the fatal stop."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from guard_telemetry.config import Settings
from guard_telemetry.log import format_pairs, log
from guard_telemetry.sites import Sites
from guard_telemetry.violations import Violation

RECENT_REPORTS = 1024
# Each site may log this many lines at once, and then one per period.
LINE_BURST = 5
LINE_PERIOD_S = 5.0
DRILL_TOTAL = "drill"


def violation_line(report: Violation) -> str:
    pairs = format_pairs(
        site=report.site,
        count=report.count,
        index="-" if report.index is None else report.index,
        value="-" if report.value is None else report.value,
        low=report.low,
        high=report.high,
        step=report.step,
        phase=report.phase,
        rank=report.rank,
        request=report.request_id,
        drill="true" if report.drill else None,
        position=report.position,
        action=report.action,
    )
    return f"bounds-guard violation {pairs}"


@dataclass
class Subscribers:
    """An engine's callbacks. They run on the reader's thread, and outlive any one reader."""

    describe: list[Callable[[Violation], Violation]] = field(default_factory=list)
    on_report: list[Callable[[Violation], None]] = field(default_factory=list)
    on_stop: list[Callable[[str], None]] = field(default_factory=list)


class Reporter:
    def __init__(
        self,
        settings: Settings,
        sites: Sites,
        subscribers: Subscribers,
        arm_stop: Callable[[str], None],
        write_incident: Callable[[Violation], None] | None = None,
    ) -> None:
        self.totals: dict[str, int] = {}
        self.recent: deque[Violation] = deque(maxlen=RECENT_REPORTS)
        self._settings = settings
        self._sites = sites
        self._subscribers = subscribers
        self._arm_stop = arm_stop
        self._sinks = [write_incident] if write_incident else []
        self._lines: dict[tuple[str, bool], _LineLimiter] = {}
        self._failed: set[object] = set()
        self._stopped = False

    def count(self, hits: Mapping[int, int]) -> None:
        for slot, count in hits.items():
            name = DRILL_TOTAL if self._sites.is_drill(slot) else self._sites.name(slot)
            self.totals[name] = self.totals.get(name, 0) + count

    def report(self, report: Violation, now_s: float) -> None:
        for describe in tuple(self._subscribers.describe):
            report = self._call(describe, report) or report
        self.recent.append(report)
        stops = not self._stopped and not report.drill and self._settings.is_fatal(report.site)
        limiter = self._lines.setdefault((report.site, report.drill), _LineLimiter())
        limiter.hold(report)
        limiter.release(now_s, force=stops)
        for listener in (*self._sinks, *self._subscribers.on_report):
            self._call(listener, report)
        if stops:
            self._stopped = True
            self._arm_stop(message := violation_line(report))
            for stop in tuple(self._subscribers.on_stop):
                self._call(stop, message)

    def release_lines(self, now_s: float, force: bool = False) -> float:
        """Log the held lines that are due, and give the time when the next one is."""
        due = (limiter.release(now_s, force) for limiter in self._lines.values())
        return min(due, default=math.inf)

    def _call(
        self, callback: Callable[..., Violation | None], argument: object
    ) -> Violation | None:
        try:
            return callback(argument)
        except Exception:
            if callback not in self._failed:
                self._failed.add(callback)
                log.exception("bounds-guard could not pass a report on; it still counts and logs")
            return None


class _LineLimiter:
    """Merges one site's reports into fewer lines, whose counts add up to the same total."""

    def __init__(self) -> None:
        self._held: Violation | None = None
        self._rested_at_s = -math.inf  # when the whole burst is available again

    def hold(self, report: Violation) -> None:
        self._held = replace(report, count=report.count + (self._held.count if self._held else 0))

    def release(self, now_s: float, force: bool) -> float:
        if self._held is None:
            return math.inf
        due_s = self._rested_at_s - (LINE_BURST - 1) * LINE_PERIOD_S
        if now_s < due_s and not force:
            return due_s
        if now_s >= due_s:
            self._rested_at_s = max(self._rested_at_s, now_s) + LINE_PERIOD_S
        held, self._held = self._held, None
        (log.warning if held.drill else log.error)(violation_line(held))
        return math.inf
