"""Tells the publisher what a vLLM scheduler does, on the scheduler's own thread.

The totals are counted here, from the same figures as vLLM's: its `make_stats` drains what it
returns, and gives nothing under --disable-log-stats.
"""

from __future__ import annotations

from typing import Any

from guard_telemetry.engines.scheduler_watch import SchedulerWatch
from guard_telemetry.state import EnginePublisher
from guard_telemetry.state.snapshot import (
    QueuedTokens,
    is_paused,
    lengths_and_tokens_to_run,
    scheduler_fields,
)


class VllmWatch(SchedulerWatch):
    def __init__(self, scheduler: Any, publisher: EnginePublisher) -> None:
        is_speculative = scheduler.vllm_config.speculative_config is not None
        super().__init__(scheduler, publisher, is_speculative)
        self._queued = QueuedTokens()
        self._shown: object = None
        hooks = self.hooks
        hooks.after(scheduler, "schedule", self._after_schedule)
        hooks.after(scheduler, "update_from_output", self._after_output)
        for name in ("add_request", "finish_requests"):
            hooks.after(scheduler, name, self._settle)
        hooks.after(scheduler, "set_pause_state", lambda *_, **__: self.update(urgent=True))
        hooks.before(scheduler, "shutdown", self.close)
        if is_speculative:
            hooks.before(scheduler, "make_spec_decoding_stats", self._count_draft)
        self.update(urgent=True)

    def fields(self) -> dict[str, Any]:
        self._shown = self._outline()
        return scheduler_fields(self.scheduler, self._queued)

    def is_sleeping(self) -> bool:
        return is_paused(self.scheduler)

    def _after_schedule(self, step: Any, *_: Any, **__: Any) -> None:
        self.totals["preemptions_total"] += len(step.preempted_req_ids or ())
        admitted = [new.req_id for new in step.scheduled_new_reqs]
        admitted += getattr(step.scheduled_cached_reqs, "resumed_req_ids", ())  # the V1 runner's
        requests = [self.scheduler.requests[request_id] for request_id in admitted]
        for request in requests:
            self._queued.pop(request, None)
        self.step_began(max([left for _, left in lengths_and_tokens_to_run(requests)], default=0))

    def _after_output(self, by_client: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
        for client in by_client.values():
            outputs = client.outputs
            self.totals["generated_tokens_total"] += sum([len(o.new_token_ids) for o in outputs])
            for prefill in [o.prefill_stats for o in outputs if o.prefill_stats]:
                self.count_prompt(prefill.num_computed_tokens, prefill.num_cached_tokens)
        self.publisher.step_ended(ran_model=scheduler_output.total_num_scheduled_tokens > 0)
        if not self.scheduler.has_requests():
            self.publisher.idle()
        self._settle()

    def _count_draft(
        self,
        spec_decoding_stats: Any,
        num_draft_tokens: int,
        num_accepted_tokens: int,
        *_: Any,
        **more: Any,
    ) -> None:
        if num_draft_tokens:
            ruled_out = more.get("num_invalid_spec_tokens") or {}  # by a grammar, through 0.31
            proposed = num_draft_tokens - ruled_out.get(more.get("request_id"), 0)
            self.count_drafts(1, proposed, num_accepted_tokens)

    def _settle(self, *_: Any, **__: Any) -> None:
        """With nothing left to run, no step may follow to show a change."""
        if not self.scheduler.has_unfinished_requests() and self._outline() != self._shown:
            self.update(urgent=True)

    def _outline(self) -> object:
        free_blocks = self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        return self.scheduler.get_request_counts(), free_blocks, *self.totals.values()
