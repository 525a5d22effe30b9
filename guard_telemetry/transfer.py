"""Fences and copies on every device at once. A device that fails does not blind the others."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from guard_telemetry.log import log
from guard_telemetry.violations import Ledger, Violation

HUNG_AFTER_S = 10.0

Snapshot = Mapping[int, Sequence[int]]


class Source(Protocol):
    """One device's counters. Nothing here waits for the device."""

    name: str
    ledger: Ledger

    def place_fence(self) -> Callable[[], bool]:
        """Give a function that says whether all work launched until now is done."""

    def begin_copy(self) -> Callable[[], Snapshot | None]:
        """Give a function that returns the counters once they have arrived."""


class Transfers:
    def __init__(
        self, sources: Sequence[Source], count: Callable[[Mapping[int, int]], None]
    ) -> None:
        self.reports: list[Violation] = []  # read, and not yet passed on
        self.errors: dict[tuple[str, str], str] = {}  # (device, operation): why it fails
        self.fence_pending = False
        self.copy_began_s: float | None = None
        self._sources = sources
        self._count = count
        self._fences: dict[Source, Callable[[], bool]] = {}
        self._copies: dict[Source, Callable[[], Snapshot | None]] = {}
        self._hung: set[Source] = set()
        self._fence_ok = self._copy_ok = True
        self._stale = False

    @property
    def wants_recopy(self) -> bool:
        return self._stale or any(source.ledger.wants_recopy for source in self._sources)

    def place_fence(self) -> None:
        self.fence_pending = self._fence_ok = True
        for source in tuple(self._sources):
            try:
                self._fences[source] = source.place_fence()
            except Exception as error:
                self._fence_failed(source, error)

    def fence_result(self) -> bool | None:
        """None while it is pending; then, once, whether it passed on every device."""
        if not self.fence_pending:
            return None
        for source, has_passed in tuple(self._fences.items()):
            try:
                if has_passed():
                    del self._fences[source]
                    self._recovered(source, "fence")
            except Exception as error:
                self._fence_failed(source, error)
        self.fence_pending = bool(self._fences)
        return None if self.fence_pending else self._fence_ok

    def begin_copy(self, now_s: float) -> None:
        self.copy_began_s, self._copy_ok, self._stale = now_s, True, False
        for source in tuple(self._sources):
            try:
                if source not in self._hung:  # its landing buffer is still in use
                    self._copies[source] = source.begin_copy()
            except Exception as error:
                self._copy_failed(source, error)

    def copy_result(self, now_s: float) -> bool | None:
        """None while it is pending; then, once, whether every device was read."""
        if self.copy_began_s is None:
            return None
        for source, poll in tuple(self._copies.items()):
            try:
                if (snapshot := poll()) is not None:
                    self._take(source, snapshot)
                elif source in self._hung or now_s - self.copy_began_s > HUNG_AFTER_S:
                    self._hung.add(source)
                    self._copy_ok = False
                    self._failed(source, "copy", f"no answer for {HUNG_AFTER_S:g} s")
            except Exception as error:
                self._copy_failed(source, error)
        if self._copies.keys() - self._hung:
            return None
        self.copy_began_s = None
        return self._copy_ok

    def _take(self, source: Source, snapshot: Snapshot) -> None:
        self._stale |= source in self._hung  # begun before the fence that it should follow
        self._count(source.ledger.update(snapshot))
        self.reports += source.ledger.take_reports()
        self._hung.discard(source)
        del self._copies[source]
        self._recovered(source, "copy")

    def _fence_failed(self, source: Source, error: Exception) -> None:
        self._fences.pop(source, None)
        self._fence_ok = False
        self._failed(source, "fence", repr(error))

    def _copy_failed(self, source: Source, error: Exception) -> None:
        self._copies.pop(source, None)
        self._hung.discard(source)
        self._copy_ok = False
        self._failed(source, "copy", repr(error))

    def _failed(self, source: Source, operation: str, why: str) -> None:
        self.reports += source.ledger.take_reports(last_chance=True)
        if (source.name, operation) not in self.errors:
            log.error(
                f"bounds-guard reader cannot read {source.name}: violations there are still "
                "repaired, but not reported until it answers again.",
                operation=operation,
                error=why,
            )
        self.errors[source.name, operation] = why

    def _recovered(self, source: Source, operation: str) -> None:
        if self.errors.pop((source.name, operation), None) is not None:
            log.warning(f"bounds-guard reader can read {source.name} again.", operation=operation)
