"""The watch over a scheduler: it tells the publisher what happens, on the scheduler's thread."""

from __future__ import annotations

import abc
import sys
from typing import Any

from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.state import EnginePublisher

_TOTALS = ("computed_tokens", "cached_tokens", "generated_tokens", "preemptions")
_SPEC_TOTALS = ("spec_drafts", "spec_draft_tokens", "spec_accepted_tokens")


class SchedulerWatch(abc.ABC):
    """Keeps the totals, and decides when a snapshot cannot wait. Each engine adds its hooks."""

    def __init__(self, scheduler: Any, publisher: EnginePublisher, is_speculative: bool) -> None:
        self.scheduler, self.publisher = scheduler, publisher
        self.hooks = Hooks(self._on_hook_failure)
        names = _TOTALS + _SPEC_TOTALS if is_speculative else _TOTALS
        self.totals = {f"{name}_total": 0 for name in names}
        self._largest_prefill_shown = 0
        self._failure: Exception | None = None

    @abc.abstractmethod
    def fields(self) -> dict[str, Any]:
        """The record's fields, but for the totals."""

    @abc.abstractmethod
    def is_sleeping(self) -> bool: ...

    def step_began(self, largest_prefill_tokens: int) -> None:
        self.publisher.step_began()
        # This thread may block for the whole step, so a long prefill is shown now or never.
        self.update(urgent=largest_prefill_tokens > self._largest_prefill_shown)

    def count_prompt(self, computed_tokens: int, cached_tokens: int) -> None:
        self.totals["computed_tokens_total"] += computed_tokens
        self.totals["cached_tokens_total"] += cached_tokens

    def count_drafts(self, drafts: int, proposed_tokens: int, accepted_tokens: int) -> None:
        self.totals["spec_drafts_total"] += drafts
        self.totals["spec_draft_tokens_total"] += proposed_tokens
        self.totals["spec_accepted_tokens_total"] += accepted_tokens

    def update(self, urgent: bool) -> None:
        self.publisher.update(self._snapshot, urgent=urgent, sleeping=self.is_sleeping())

    def close(self, *_: Any, **__: Any) -> None:
        """Both engines shut down while they handle the exception that ends them, if one does."""
        self.hooks.remove()
        self.publisher.close(sys.exc_info()[1])

    def _snapshot(self) -> dict[str, Any]:
        if self._failure:
            raise self._failure
        fields = self.fields()
        self._largest_prefill_shown = fields["max_prefill_remaining"]
        return fields | self.totals

    def _on_hook_failure(self, _: str, error: Exception) -> None:
        self._failure = error  # with a hook off the record would go wrong, so it goes away
        self.publisher.update(self._snapshot, urgent=True)
