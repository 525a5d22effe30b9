"""The thread that obeys the idle policy. `tick` is one wake-up, and all that the thread does."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Sequence

from guard_telemetry.activity import Activity, Wakeup
from guard_telemetry.config import Settings
from guard_telemetry.idle import Action, IdlePolicy, State
from guard_telemetry.log import log
from guard_telemetry.reports.reporter import Reporter
from guard_telemetry.transfer import Source, Transfers

THREAD_NAME = "bounds-guard-reader"
FIRST_LOOK_S = 0.001  # how soon an unfinished fence or copy is looked at again
MAX_ACTIONS_PER_TICK = 8  # so that a stream of marks cannot hold the device lock


class Reader:
    def __init__(
        self,
        settings: Settings,
        activity: Activity,
        sources: Sequence[Source],
        reporter: Reporter,
        is_suspended: Callable[[], bool] = lambda: False,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        now_s = clock()
        self.policy = IdlePolicy(settings.interval_s, settings.idle_tail_s, now_s)
        self.reporter = reporter
        self.wakeup = Wakeup()
        self.reported_mark = -1
        self._settings = settings
        self._activity = activity
        self._transfers = Transfers(sources, reporter.count)
        self._is_suspended = is_suspended
        self._clock = clock
        self._steps_before = activity.steps
        self._wanted_mark = -1
        self._refused_mark = -1  # the device failed while someone waited for it
        # Not a `Condition`: Ctrl-C in a caller can leave its lock held, and this thread stuck.
        self._waiters: set[Wakeup] = set()
        self._asking = threading.Lock()
        self._device_lock = threading.RLock()  # held around every device call
        self._stats_from = (now_s, 0, 0)  # time, polls, skips
        self._ended_s: float | None = None
        self._crash: str | None = None
        self._thread = threading.Thread(target=self._run, name=THREAD_NAME, daemon=True)

    @property
    def steps_seen(self) -> int:
        return self._activity.steps - self._steps_before

    @property
    def idle_skips(self) -> int:
        return self.policy.idle_skips(self._clock() if self._ended_s is None else self._ended_s)

    @property
    def error(self) -> str | None:
        """Why violations are not being reported, if they are not."""
        errors = self._transfers.errors.copy()
        return self._crash or next((f"{key[0]}: {why}" for key, why in errors.items()), None)

    def start(self) -> None:
        self._thread.start()

    def stop(self, timeout_s: float) -> None:
        self._ended_s = self._clock()
        self.wakeup.set()
        if self._thread is not threading.current_thread():
            self._thread.join(timeout_s)

    def ask_for(self, mark: int) -> None:
        """Have everything up to `mark` reported as soon as the device allows."""
        with self._asking:
            self._wanted_mark = max(self._wanted_mark, mark)
        self.wakeup.set()

    def wait_for(self, mark: int, timeout_s: float) -> bool:
        progress, deadline_s = Wakeup(), time.monotonic() + timeout_s
        try:
            self._waiters.add(progress)
            while max(self.reported_mark, self._refused_mark) < mark and not self._crash:
                if (left_s := deadline_s - time.monotonic()) <= 0:
                    break
                progress.wait(left_s)
        finally:
            self._waiters.discard(progress)
        return self.reported_mark >= mark

    def wait_off_device(self, timeout_s: float) -> bool:
        """After a suspension has begun: wait for the tick that may not have seen it."""
        self.wakeup.set()
        try:
            return self._device_lock.acquire(timeout=timeout_s)
        finally:
            try:  # noqa: SIM105  Ctrl-C could land in `suppress`, with the lock held
                self._device_lock.release()
            except RuntimeError:  # we did not get it
                pass

    def tick(self) -> float:
        """Do what is due, and give the time of the next tick if nothing sets `wakeup` first."""
        wanted_mark = self._wanted_mark
        with self._device_lock:
            wake_at_s = self._drive_policy(wanted_mark)
        now_s = self._clock()
        while self._transfers.reports:
            self.reporter.report(self._transfers.reports.pop(0), now_s)
        drained = self.reported_mark < self._wanted_mark and wanted_mark <= self.policy.covered
        line_due_s = self.reporter.release_lines(now_s, force=drained)
        if drained:
            self.reported_mark = wanted_mark
            self._wake_waiters()
        return min(wake_at_s, line_due_s, self._log_stats(now_s))

    def _run(self) -> None:
        try:
            while True:
                self.wakeup.clear()
                if self._ended_s is not None:
                    break
                wait_s = self.tick() - self._clock()
                self.wakeup.wait(None if wait_s >= threading.TIMEOUT_MAX else wait_s)
            self.reporter.release_lines(self._clock(), force=True)
        except Exception as error:
            log.exception("bounds-guard reader died: violations are repaired, but not reported")
            self._crash = repr(error)
            self._wake_waiters()

    def _wake_waiters(self) -> None:
        for waiter in self._waiters.copy():
            waiter.set()

    def _drive_policy(self, wanted_mark: int) -> float:
        policy, activity = self.policy, self._activity
        activity.parked = False
        if self._is_suspended():
            policy.suspend(self._clock())
            return math.inf
        policy.resume(self._clock())
        policy.hurry(wanted_mark)
        for _ in range(MAX_ACTIONS_PER_TICK):
            now_s = self._clock()
            self._take_results(now_s, wanted_mark)
            seen = activity.read()
            action = policy.advance(now_s, *seen)
            if action is Action.FENCE:
                self._transfers.place_fence()
            elif action is Action.COPY:
                self._transfers.begin_copy(now_s)
            elif policy.state is not State.PARKED:
                return min(policy.wake_at_s(), self._next_look_s(now_s, wanted_mark))
            else:
                activity.parked = True
                if activity.read() == seen:
                    return math.inf
                activity.parked = False  # a step came just as we parked
        return now_s

    def _take_results(self, now_s: float, wanted_mark: int) -> None:
        passed = self._transfers.fence_result()
        if passed:
            self.policy.fence_passed()
        elif passed is not None:
            self.policy.failed(Action.FENCE)
        copied = self._transfers.copy_result(now_s)
        if copied:
            self.policy.copy_read(torn=self._transfers.wants_recopy)
        elif copied is not None:
            self.policy.failed(Action.COPY)
        if False in (passed, copied):
            self._refused_mark = wanted_mark
            self._wake_waiters()

    def _next_look_s(self, now_s: float, wanted_mark: int) -> float:
        """A quarter of an interval at most, which keeps a report within 1.5 of them."""
        began_s = self._transfers.copy_began_s
        if began_s is not None:
            return now_s + min(max(now_s - began_s, FIRST_LOOK_S), self._settings.interval_s / 4)
        if self._transfers.fence_pending and wanted_mark > self.policy.covered:
            return now_s + 5 * FIRST_LOOK_S
        return math.inf

    def _log_stats(self, now_s: float) -> float:
        period_s = self._settings.stats_s
        if not period_s:
            return math.inf
        from_s, from_polls, from_skips = self._stats_from
        if now_s < from_s + period_s:
            return from_s + period_s
        polls, skips = self.policy.polls, self.policy.idle_skips(now_s)
        log.info(
            f"bounds-guard reader: {polls - from_polls} polls, {skips - from_skips} idle skips "
            f"in the last {now_s - from_s:.0f}s (steps seen: {self.steps_seen})"
        )
        self._stats_from = (now_s, polls, skips)
        return now_s + period_s
