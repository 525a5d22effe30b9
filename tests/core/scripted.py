"""A stand-in for the GPU whose work and copies end late, and a reader driven in virtual time."""

import math
from collections import deque

from guard_telemetry import violations as words
from guard_telemetry.activity import Activity
from guard_telemetry.config import Settings
from guard_telemetry.reader import Reader
from guard_telemetry.reports.reporter import Reporter, Subscribers
from guard_telemetry.sites import Sites


def slot_words(count, index=0, value=-1, serial=None):
    witness = [count if serial is None else serial, index, value, 1, words.NO_ROW, 0, 9]
    return [count, 0, *witness, words.checksum(witness)]


class ScriptedDevice:
    """Hit number n has index n and value -n, so a mixed-up witness shows."""

    def __init__(self, sites, name="gpu", slot=0):
        self.name, self.slot = name, slot
        self.ledger = words.Ledger(sites)
        self.queue = deque()
        self.launched = self.finished = self.hits = self.calls = self.copies = 0
        self.copies_arrive = True
        self.tears = 0
        self.copy_error = self.fence_error = None

    def launch(self, hit=False):
        self.queue.append(hit)
        self.launched += 1

    def finish(self, count=math.inf):
        while self.queue and count > 0:
            self.hits += self.queue.popleft()
            self.finished += 1
            count -= 1

    def place_fence(self):
        self._call(self.fence_error)
        launched = self.launched
        return lambda: self._call(self.fence_error) or self.finished >= launched

    def begin_copy(self):
        self._call(self.copy_error)
        self.copies += 1
        snapshot = {self.slot: slot_words(self.hits, self.hits, -self.hits)} if self.hits else {}
        if snapshot and self.tears:
            self.tears -= 1
            snapshot[self.slot][words.VALUE] = 12345
        return lambda: self._call(self.copy_error) or (snapshot if self.copies_arrive else None)

    def _call(self, error):
        self.calls += 1
        if error:
            raise error


class Rig:
    """Plays the reader's thread: it ticks when the reader asked to, or when it is woken."""

    def __init__(self, devices=1, activity_class=Activity, **settings):
        self.now_s, self.ticks, self.suspended, self.stops = 0.0, 0, False, []
        self.settings, sites = Settings(**settings), Sites()
        self.devices = [ScriptedDevice(sites, f"gpu{n}", n) for n in range(devices)]
        self.device = self.devices[0]
        self.activity = activity_class(self._wake)
        self.activity.expects_steps = True
        self.reports = []
        subscribers = Subscribers(on_report=[lambda r: self.reports.append((self.now_s, r))])
        self.reporter = Reporter(self.settings, sites, subscribers, self.stops.append)
        self.reader = Reader(
            *(self.settings, self.activity, self.devices, self.reporter),
            is_suspended=lambda: self.suspended,
            clock=lambda: self.now_s,
        )
        self.wake_at_s = 0.0

    @property
    def state(self):
        return self.reader.policy.state.value

    @property
    def reported(self):
        return sum(report.count for _, report in self.reports)

    def run(self, duration_s):
        end_s = self.now_s + duration_s
        for _ in range(100_000):
            if not self.reader.wakeup.is_set():
                if self.wake_at_s > end_s:
                    self.now_s = end_s
                    return
                self.now_s = max(self.now_s, self.wake_at_s)
            self.reader.wakeup.clear()
            self.wake_at_s = self.reader.tick()
            self.ticks += 1
        raise AssertionError("the reader spins")

    def step(self, hit=False, finish=True, device=None):
        device = device or self.device
        with self.activity:
            device.launch(hit)
        if finish:
            device.finish()

    def suspend(self, suspended=True):
        self.suspended = suspended
        self.reader.wakeup.set()
        self.run(0)

    def _wake(self):
        self.activity.parked = False
        self.reader.wakeup.set()
