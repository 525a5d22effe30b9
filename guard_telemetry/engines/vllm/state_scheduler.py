"""Tells the publisher what a vLLM scheduler does, on the scheduler's own thread.

The totals are counted here, from the same figures as vLLM's: its `make_stats` drains what it
returns, and gives nothing under --disable-log-stats.
"""

from __future__ import annotations

from typing import Any

from guard_telemetry.engines.hooks import Hooks, Seam
from guard_telemetry.state import EnginePublisher
from guard_telemetry.state.snapshot import (
    QueuedTokens,
    is_paused,
    lengths_and_tokens_to_run,
    scheduler_fields,
)

SCHEDULER = Seam(
    "vllm.v1.core.sched.scheduler:Scheduler",
    {
        "add_request": (),
        "finish_requests": (),
        "get_request_counts": (),
        "has_requests": (),
        "has_unfinished_requests": (),
        "make_spec_decoding_stats": ("spec_decoding_stats", "num_draft_tokens"),
        "schedule": (),
        "set_pause_state": (),
        "shutdown": (),
        "update_from_output": ("scheduler_output",),
    },
    ("kv_cache_manager", "pause_state", "requests", "running", "vllm_config", "waiting"),
)
# Read at each step, and listed for `doctor`.
REQUEST = Seam(
    "vllm.v1.request:Request",
    fields=("num_computed_tokens", "num_in_flight_tokens", "num_preemptions", "resumable"),
)
STEP = Seam(
    "vllm.v1.core.sched.output:SchedulerOutput",
    fields=("preempted_req_ids", "scheduled_cached_reqs", "scheduled_new_reqs"),
)
OUTPUT = Seam("vllm.v1.engine:EngineCoreOutput", fields=("new_token_ids", "prefill_stats"))

_TOTALS = ("computed_tokens_total", "cached_tokens_total", "generated_tokens_total")
_SPEC_TOTALS = ("spec_drafts_total", "spec_draft_tokens_total", "spec_accepted_tokens_total")


class SchedulerWatch:
    def __init__(self, scheduler: Any, publisher: EnginePublisher) -> None:
        self._scheduler, self._publisher = scheduler, publisher
        self._totals = dict.fromkeys((*_TOTALS, "preemptions_total"), 0)
        self._queued = QueuedTokens()
        self._largest_shown = 0
        self._shown: object = None
        self._failure: Exception | None = None
        self._hooks = hooks = Hooks(self._on_hook_failure)
        hooks.after(scheduler, "schedule", self._after_schedule)
        hooks.after(scheduler, "update_from_output", self._after_output)
        for name in ("add_request", "finish_requests"):
            hooks.after(scheduler, name, self._settle)
        hooks.after(scheduler, "set_pause_state", lambda *_, **__: self._update(urgent=True))
        hooks.before(scheduler, "shutdown", self._close)
        if scheduler.vllm_config.speculative_config is not None:
            self._totals |= dict.fromkeys(_SPEC_TOTALS, 0)
            hooks.before(scheduler, "make_spec_decoding_stats", self._count_draft)
        self._update(urgent=True)

    def _after_schedule(self, step: Any, *_: Any, **__: Any) -> None:
        self._publisher.step_began()
        self._totals["preemptions_total"] += len(step.preempted_req_ids or ())
        # This thread is about to block for the whole step, so a long prefill is shown now or never.
        admitted = [new.req_id for new in step.scheduled_new_reqs]
        admitted += getattr(step.scheduled_cached_reqs, "resumed_req_ids", ())  # the V1 runner's
        requests = [self._scheduler.requests[request_id] for request_id in admitted]
        for request in requests:
            self._queued.pop(request, None)
        largest = max([left for _, left in lengths_and_tokens_to_run(requests)], default=0)
        self._update(urgent=largest > self._largest_shown)

    def _after_output(self, by_client: Any, scheduler_output: Any, *_: Any, **__: Any) -> None:
        totals = self._totals
        for outputs in by_client.values():
            totals["generated_tokens_total"] += sum([len(o.new_token_ids) for o in outputs.outputs])
            for prefill in [o.prefill_stats for o in outputs.outputs if o.prefill_stats]:
                totals["computed_tokens_total"] += prefill.num_computed_tokens
                totals["cached_tokens_total"] += prefill.num_cached_tokens
        self._publisher.step_ended(ran_model=scheduler_output.total_num_scheduled_tokens > 0)
        if not self._scheduler.has_requests():
            self._publisher.idle()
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
            num_draft_tokens -= ruled_out.get(more.get("request_id"), 0)
            self._totals["spec_drafts_total"] += 1
            self._totals["spec_draft_tokens_total"] += num_draft_tokens
            self._totals["spec_accepted_tokens_total"] += num_accepted_tokens

    def _settle(self, *_: Any, **__: Any) -> None:
        """With nothing left to run, no step may follow to show a change."""
        if not self._scheduler.has_unfinished_requests() and self._outline() != self._shown:
            self._update(urgent=True)

    def _outline(self) -> object:
        free_blocks = self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()
        return self._scheduler.get_request_counts(), free_blocks, *self._totals.values()

    def _update(self, urgent: bool) -> None:
        self._publisher.update(self._snapshot, urgent=urgent, sleeping=is_paused(self._scheduler))

    def _snapshot(self) -> dict[str, Any]:
        if self._failure:
            raise self._failure
        fields = scheduler_fields(self._scheduler, self._queued)
        self._largest_shown, self._shown = fields["max_prefill_remaining"], self._outline()
        return fields | self._totals

    def _on_hook_failure(self, _: str, error: Exception) -> None:
        self._failure = error  # with a hook off the record would go wrong, so it goes away
        self._publisher.update(self._snapshot, urgent=True)

    def _close(self, *_: Any, **__: Any) -> None:
        self._hooks.remove()
        self._publisher.close()
