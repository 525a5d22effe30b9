"""The idle policy: when the reader copies the counters, and when it may stop.

A pure state machine, with no clock, thread or device, so the reader, the tests and the replay
all drive the same code.

    ACTIVE    -> DRAINING   nothing was marked for a whole tail, and no step is open
    DRAINING  -> PARKED     a copy that covers every mark has been read
    DRAINING,
    PARKED    -> ACTIVE     a new mark
    any      <-> SUSPENDED  on the engine's word

A timer cannot tell when it is safe to stop, since device work can outlast any tail. So the policy
counts *marks*: the engine makes one after it launches checked work. A *fence* placed after mark n
passes when that work is done, and a copy begun after the fence has passed *covers* mark n. The
reader parks only when the newest mark is covered. Copies never wait for a fence, so they keep
their cadence while the device works through a long queue.
"""

from __future__ import annotations

import enum
import math

# A failing device is asked this many times in a row once the engine is quiet, then left to idle.
MAX_QUIET_FAILURES = 3


class State(enum.Enum):
    ACTIVE = "active"
    DRAINING = "draining"
    PARKED = "parked"
    SUSPENDED = "suspended"


class Action(enum.Enum):
    FENCE = "fence"  # place a fence, then call fence_passed() or failed()
    COPY = "copy"  # begin a copy, then call copy_read() or failed()
    WAIT = "wait"  # nothing is due before wake_at_s(), a new mark or the device's answer


class IdlePolicy:
    """Call `advance` until it says WAIT, doing what it says; then sleep until `wake_at_s`."""

    def __init__(self, interval_s: float, tail_s: float, now_s: float) -> None:
        self.interval_s = interval_s
        self.tail_s = tail_s
        self.state = State.ACTIVE
        self.polls = 0
        self.covered = -1  # the newest mark whose violations have all been read
        self._marks = 0
        self._quiet_since_s = now_s
        self._next_poll_s = now_s + interval_s
        self._wanted = -1  # the mark that someone waits for in drain()
        self._fence: int | None = None  # the mark that the pending fence follows
        self._passed = -1  # the mark that the last passed fence followed
        self._copy: int | None = None  # the mark that the pending copy will cover
        self._torn = 0  # copies in a row
        self._failing: set[Action] = set()
        self._failures = 0  # since the last mark
        self._fence_refused_at = -1  # the number of polls at the time
        self._rest_began_s = now_s
        self._rested_s = 0.0

    @property
    def resting(self) -> bool:
        return self.state in (State.PARKED, State.SUSPENDED)

    def advance(self, now_s: float, marks: int, busy: bool) -> Action:
        """Take in the mark count and whether a step is open, and say what to do next."""
        if self.state is State.SUSPENDED:
            return Action.WAIT
        if busy or marks != self._marks:
            self._marks, self._quiet_since_s, self._failures = marks, now_s, 0
            self._enter(State.ACTIVE, now_s)
        if self.state is State.ACTIVE and not busy and now_s >= self._quiet_since_s + self.tail_s:
            self._enter(State.DRAINING, now_s)
        if self.state is State.DRAINING and self._may_park():
            self._enter(State.PARKED, now_s)
        if self.state is State.PARKED:
            return Action.WAIT

        poll_is_due = now_s >= self._next_poll_s
        may_hurry = not self._failing  # a failing device is asked at the cadence, never faster
        may_fence = may_hurry or (poll_is_due and self.polls > self._fence_refused_at)
        if self._fence is None and self._needs_fence() and may_fence:
            self._fence = self._marks
            return Action.FENCE
        awaited = self.covered < self._wanted <= self._passed and not self._torn
        if self._copy is None and (poll_is_due or (may_hurry and (self._torn == 1 or awaited))):
            self._copy = self._passed
            self.polls += 1
            if poll_is_due:
                self._schedule_poll(now_s)
            return Action.COPY
        return Action.WAIT

    def wake_at_s(self) -> float:
        """When `advance` next has something to do, if no mark comes and the device is silent."""
        return math.inf if self.resting or self._copy is not None else self._next_poll_s

    def jump_polls(self, until_s: float, busy: bool) -> None:
        """In virtual time, count the steady polls before `until_s` as made and read.

        Call it after a WAIT, if `busy` will hold until then or no mark will come. The last of those
        polls, and any that could end the tail, are left to `advance`.
        """
        is_steady = self._fence is None and self._copy is None and not self._failures
        if self.state is not State.ACTIVE or not is_steady:
            return
        if not busy:
            until_s = min(until_s, self._quiet_since_s + self.tail_s)
        polls = math.ceil((until_s - self._next_poll_s) / self.interval_s) - 1
        if polls > 0:
            self.polls += polls
            self._next_poll_s += polls * self.interval_s

    def fence_passed(self) -> None:
        assert self._fence is not None
        self._passed, self._fence = self._fence, None
        self._failing.discard(Action.FENCE)

    def copy_read(self, torn: bool = False) -> None:
        """A torn copy covers nothing, and is made again: at once, then at the cadence."""
        assert self._copy is not None
        if not torn:
            self.covered = self._copy
        self._copy, self._torn = None, self._torn + 1 if torn else 0
        self._failing.discard(Action.COPY)

    def failed(self, action: Action) -> None:
        """The device refused the pending fence or copy. It is asked again at the next poll."""
        self._failing.add(action)
        self._failures += 1
        if action is Action.FENCE:
            self._fence = None
            self._fence_refused_at = self.polls
        else:
            self._copy = None

    def hurry(self, mark: int) -> None:
        """Cover `mark` as soon as the device allows, ahead of the tail and the cadence."""
        self._wanted = max(self._wanted, mark)

    def suspend(self, now_s: float) -> None:
        self._enter(State.SUSPENDED, now_s)

    def resume(self, now_s: float) -> None:
        if self.state is State.SUSPENDED:
            self._enter(State.ACTIVE, now_s)

    def idle_skips(self, now_s: float) -> int:
        """Whole intervals spent parked or suspended, whether or not anyone woke for them."""
        rested_s = self._rested_s + (now_s - self._rest_began_s if self.resting else 0.0)
        return int(rested_s / self.interval_s)

    def _may_park(self) -> bool:
        if self._copy is not None:
            return False
        all_read = self.covered >= self._marks and not self._torn
        return all_read or self._failures >= MAX_QUIET_FAILURES

    def _needs_fence(self) -> bool:
        target = self._marks if self.state is State.DRAINING else min(self._wanted, self._marks)
        return self._passed < target

    def _schedule_poll(self, now_s: float) -> None:
        # Keep to the grid, so the cadence does not drift, but never catch up in a burst.
        self._next_poll_s += self.interval_s
        if self._next_poll_s <= now_s:
            self._next_poll_s = now_s + self.interval_s

    def _enter(self, state: State, now_s: float) -> None:
        was_resting = self.resting
        self.state = state
        if self.resting and not was_resting:
            self._rest_began_s = now_s
        elif was_resting and not self.resting:
            self._rested_s += now_s - self._rest_began_s
