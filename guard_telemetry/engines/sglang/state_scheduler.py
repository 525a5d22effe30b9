"""Tells the publisher what an SGLang scheduler does, on the scheduler's own thread.

SGLang fills its own statistics only under --enable-metrics, and every 40 steps. So the totals are
summed here, from the figures that it hands to its reporter.
"""

from __future__ import annotations

import time
from collections import Counter
from typing import Any, NamedTuple

from guard_telemetry.engines.scheduler_watch import SchedulerWatch
from guard_telemetry.engines.sglang import load
from guard_telemetry.state import EnginePublisher

_MODES = {"extend": "prefill"}


class _Step(NamedTuple):
    began_s: float
    prefills: dict[Any, int]  # request: the tokens it had left when the step was launched


class SglangWatch(SchedulerWatch):
    def __init__(self, scheduler: Any, publisher: EnginePublisher) -> None:
        is_speculative = not scheduler.spec_algorithm.is_none()
        super().__init__(scheduler, publisher, is_speculative)
        self._reporter = reporter = scheduler.metrics_reporter
        self._latest: dict[str, float] = {}
        self._passes: Counter[str] = Counter()
        self._graph_passes: Counter[str] = Counter()
        self._forward_s: dict[str, float] = {}
        self._steps: dict[int, _Step] = {}  # launched and not yet read, by SGLang's step number
        self._ended_s = 0.0
        self._tokens_before = 0
        self._is_settled = False

        hooks = self.hooks
        hooks.before(scheduler, "run_batch", self._before_step)
        hooks.before(scheduler, "process_batch_result", self._before_result)
        hooks.after(scheduler, "process_batch_result", self._after_result)
        hooks.before(scheduler, "_process_input_request", self._unsettle)
        # Before, since under --sleep-on-idle it sleeps inside.
        hooks.before(scheduler, "on_idle", self._settle)
        hooks.before(scheduler, "_record_scheduler_state_for_paused_engine", self._settle)
        hooks.before(scheduler, "release_host_resources", self.close)
        hooks.before(scheduler, "dump_requests_before_crash", self.close)
        hooks.before(scheduler.request_retirer, "retract", self._count_retraction)
        hooks.before(reporter, "report_prefill_stats", self._count_prefill)
        if is_speculative:
            hooks.before(reporter, "update_spec_metrics", self._count_drafts)
        if timer := reporter.forward_pass_device_timer:
            timer._reporters.append(hooks.contained("the device timer", self._count_time))
        self.update(urgent=True)

    def fields(self) -> dict[str, Any]:
        launched: dict[Any, int] = {}
        for step in self._steps.values():
            launched = step.prefills | launched  # the oldest chunk has not run either
        by_mode = {
            "forward_passes_total": dict(self._passes),
            "graph_passes_total": dict(self._graph_passes),
            "forward_s_total": {mode: round(s, 6) for mode, s in self._forward_s.items()},
        }
        return load.scheduler_fields(self.scheduler, launched) | self._latest | by_mode

    def is_sleeping(self) -> bool:
        return bool(self.scheduler.pause_state.paused or self.scheduler.weight_updater.offload_tags)

    def _before_step(self, batch: Any, *_: Any, **__: Any) -> None:
        self._is_settled = False
        if batch.forward_mode.is_prebuilt():
            return
        prefills = {}
        if batch.forward_mode.is_extend():
            count = len(batch.reqs) - len(batch.decoding_reqs or ())
            rows = zip(batch.reqs[:count], batch.prefix_lens, strict=False)
            prefills = {request: request.seqlen - computed for request, computed in rows}
        self._steps[self.scheduler.forward_ct + 1] = _Step(time.monotonic(), prefills)
        self.step_began(max(prefills.values(), default=0))

    def _before_result(self, batch: Any, *_: Any, **__: Any) -> None:
        self._requests = batch.reqs  # healing may give the batch a shorter list
        self._tokens_before = _output_tokens(self._requests)

    def _after_result(self, _: None, batch: Any, result: Any, *__: Any, **___: Any) -> None:
        self._is_settled = False
        if self.scheduler.is_generation:
            generated = _output_tokens(self._requests) - self._tokens_before
            if result.output_emitted:  # sent on before the result was read
                generated += sum(len(tokens or ()) for tokens in result.emitted_accept_tokens)
            self.totals["generated_tokens_total"] += max(0, generated)
            if (experts := result.expert_distribution_metrics) is not None:
                # SGLang has just read it too, so this waits for nothing.
                self._latest["expert_balance_frac"] = experts.eplb_balancedness.item()
        if batch.forward_mode.is_decode():
            self._latest["decode_batch_requests"] = len(batch.reqs)
        for number in [number for number in self._steps if number <= batch.forward_iter]:
            step = self._steps.pop(number)
            self.publisher.step_ended()
            if number == batch.forward_iter:
                self._count_pass(step, batch.forward_mode.name.lower(), result)
        self.update(urgent=False)

    def _count_pass(self, step: _Step, mode: str, result: Any) -> None:
        self._passes[_MODES.get(mode, mode)] += 1
        self._graph_passes[_MODES.get(mode, mode)] += bool(result.can_run_cuda_graph)
        began_s, self._ended_s = max(step.began_s, self._ended_s), time.monotonic()
        if self._reporter.forward_pass_device_timer is None:
            self._count_time(self._ended_s - began_s, mode)

    def _count_time(self, t: float, category: str, **_: Any) -> None:
        mode = _MODES.get(category, category)
        self._forward_s[mode] = self._forward_s.get(mode, 0.0) + t

    def _count_prefill(self, batch: Any, prefill_stats: Any, *_: Any, **__: Any) -> None:
        computed = prefill_stats.log_input_tokens + prefill_stats.log_replay_tokens
        self.count_prompt(computed, prefill_stats.log_hit_tokens)
        self._latest.update(
            prefill_batch_requests=prefill_stats.num_new_seqs,
            prefill_batch_tokens=computed,
            prefill_batch_cached_tokens=prefill_stats.log_hit_tokens,
        )

    def _count_drafts(self, bs: int, num_correct_drafts: int, *_: Any, **__: Any) -> None:
        sizes = self._reporter._active_spec_config_snapshot()
        proposed = (
            sizes["num_draft_tokens"] - 1 if sizes["num_draft_tokens"] else sizes["num_steps"]
        )
        self.count_drafts(bs, bs * proposed, num_correct_drafts)

    def _count_retraction(self, *_: Any, **__: Any) -> None:
        self.totals["preemptions_total"] += 1

    def _unsettle(self, *_: Any, **__: Any) -> None:
        self._is_settled = False

    def _settle(self, *_: Any, **__: Any) -> None:
        """Called thousands of times a second, and also while queued requests cannot run."""
        if not self._is_settled:
            self.publisher.idle()
            is_paused = self.scheduler.pause_state.paused
            self._is_settled = is_paused or not any(self.scheduler.request_lists().values())
            self.update(urgent=self._is_settled)


def _output_tokens(requests: list[Any]) -> int:
    return sum([len(request.output_ids) for request in requests])
