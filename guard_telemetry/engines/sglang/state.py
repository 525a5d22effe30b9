"""Tells the publisher what an SGLang scheduler does, on its own thread, in every guard mode.

SGLang fills its own statistics only under --enable-metrics, and every 40 steps. So the totals are
summed here, from the figures that it hands to its reporter.
"""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

from guard_telemetry.engines import telemetry
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.sglang import load, model, seams
from guard_telemetry.engines.sglang.server import ENGINE_ID
from guard_telemetry.log import log
from guard_telemetry.state import EnginePublisher, StateSettings

if TYPE_CHECKING:
    from guard_telemetry.engines.rank import Rank

_TOTALS = ("computed_tokens_total", "cached_tokens_total", "generated_tokens_total")
_SPEC_TOTALS = ("spec_drafts_total", "spec_draft_tokens_total", "spec_accepted_tokens_total")
_MODES = {"extend": "prefill"}


class SchedulerState:
    """One scheduler's part in the state: its rank's record, and on the first rank the engine's."""

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self._settings = StateSettings.from_env()
        if engine_id := os.environ.get(ENGINE_ID):
            self._settings = dataclasses.replace(self._settings, engine_id=engine_id)
        self._publisher: EnginePublisher | None = None

    def start(self, *_: Any, **__: Any) -> None:
        """Called before the model is loaded, so that the record says `starting`."""
        parallel = model.setting_group("parallel")
        if parallel.attn_tp_rank or parallel.attn_cp_rank or parallel.pp_rank:
            return  # its queues are copies of the first rank's
        identity = {
            "engine_type": "sglang",
            "engine_version": getattr(sys.modules.get("sglang"), "__version__", None),
            "model": model.setting_group("serving").served_model_name,
            "dp_rank": parallel.dp_rank or 0,
            "num_ranks": parallel.attn_tp_size * parallel.attn_cp_size * parallel.pp_size,
        }
        self._publisher = telemetry.publish_engine(self._settings, self._engine_id(), identity)

    def attach_rank(self, rank: Rank) -> None:
        try:
            telemetry.publish_rank(rank, self._settings, self._engine_id())
        except Exception:
            log.exception("bounds-guard state is NOT published", rank=rank.index)

    def watch(self) -> None:
        if self._publisher is None:
            return
        try:
            missing = seams.SCHEDULER_STATE.missing_from(self._scheduler)
            if missing := missing or seams.REPORTER.missing_from(self._scheduler.metrics_reporter):
                raise AttributeError(f"this SGLang has no {', '.join(missing)}")
            SchedulerWatch(self._scheduler, self._publisher)
        except Exception as error:
            log.error(f"engine state is NOT published: {error}")
            self.close()

    def close(self) -> None:
        if self._publisher:
            self._publisher.close()

    def _engine_id(self) -> str:
        return self._settings.id_of(model.setting_group("parallel").dp_rank)


class _Step(NamedTuple):
    began_s: float
    prefills: dict[Any, int]  # request: the tokens it had left when the step was launched


class SchedulerWatch:
    def __init__(self, scheduler: Any, publisher: EnginePublisher) -> None:
        self._scheduler, self._publisher = scheduler, publisher
        self._reporter = reporter = scheduler.metrics_reporter
        self._totals = dict.fromkeys((*_TOTALS, "preemptions_total"), 0)
        self._latest: dict[str, float] = {}
        self._passes: Counter[str] = Counter()
        self._graph_passes: Counter[str] = Counter()
        self._forward_s: dict[str, float] = {}
        self._steps: dict[int, _Step] = {}  # launched and not yet read, by SGLang's step number
        self._ended_s = 0.0
        self._tokens_before = self._largest_shown = 0
        self._is_settled = False
        self._failure: Exception | None = None

        self._hooks = hooks = Hooks(self._on_hook_failure)
        hooks.before(scheduler, "run_batch", self._before_step)
        hooks.before(scheduler, "process_batch_result", self._before_result)
        hooks.after(scheduler, "process_batch_result", self._after_result)
        hooks.before(scheduler, "_process_input_request", self._unsettle)
        # Before, since under --sleep-on-idle it sleeps inside.
        hooks.before(scheduler, "on_idle", self._settle)
        hooks.before(scheduler, "_record_scheduler_state_for_paused_engine", self._settle)
        hooks.before(scheduler, "release_host_resources", self._close)
        hooks.before(scheduler.request_retirer, "retract", self._count_retraction)
        hooks.before(reporter, "report_prefill_stats", self._count_prefill)
        if not scheduler.spec_algorithm.is_none():
            self._totals |= dict.fromkeys(_SPEC_TOTALS, 0)
            hooks.before(reporter, "update_spec_metrics", self._count_drafts)
        if timer := reporter.forward_pass_device_timer:
            timer._reporters.append(hooks.contained("the device timer", self._count_time))
        self._update(urgent=True)

    def _before_step(self, batch: Any, *_: Any, **__: Any) -> None:
        self._is_settled = False
        if batch.forward_mode.is_prebuilt():
            return
        prefills = {}
        if batch.forward_mode.is_extend():
            count = len(batch.reqs) - len(batch.decoding_reqs or ())
            rows = zip(batch.reqs[:count], batch.prefix_lens, strict=False)
            prefills = {request: request.seqlen - computed for request, computed in rows}
        self._steps[self._scheduler.forward_ct + 1] = _Step(time.monotonic(), prefills)
        self._publisher.step_began()
        # This thread may block for the whole step, so a long prefill is shown now or never.
        self._update(urgent=max(prefills.values(), default=0) > self._largest_shown)

    def _before_result(self, batch: Any, *_: Any, **__: Any) -> None:
        self._tokens_before = _output_tokens(batch)

    def _after_result(self, _: None, batch: Any, result: Any, *__: Any, **___: Any) -> None:
        self._is_settled = False
        if self._scheduler.is_generation:
            generated = _output_tokens(batch) - self._tokens_before
            if result.output_emitted:  # sent on before the result was read
                generated += sum(len(tokens or ()) for tokens in result.emitted_accept_tokens)
            self._totals["generated_tokens_total"] += max(0, generated)
            if (experts := result.expert_distribution_metrics) is not None:
                # SGLang has just read it too, so this waits for nothing.
                self._latest["expert_balance_frac"] = experts.eplb_balancedness.item()
        if batch.forward_mode.is_decode():
            self._latest["decode_batch_requests"] = len(batch.reqs)
        for number in [number for number in self._steps if number <= batch.forward_iter]:
            step = self._steps.pop(number)
            self._publisher.step_ended()
            if number == batch.forward_iter:
                self._count_pass(step, batch.forward_mode.name.lower(), result)
        self._update(urgent=False)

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
        self._totals["computed_tokens_total"] += computed
        self._totals["cached_tokens_total"] += prefill_stats.log_hit_tokens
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
        self._totals["spec_drafts_total"] += bs
        self._totals["spec_draft_tokens_total"] += bs * proposed
        self._totals["spec_accepted_tokens_total"] += num_correct_drafts

    def _count_retraction(self, *_: Any, **__: Any) -> None:
        self._totals["preemptions_total"] += 1

    def _unsettle(self, *_: Any, **__: Any) -> None:
        self._is_settled = False

    def _settle(self, *_: Any, **__: Any) -> None:
        """Called thousands of times a second, and also while queued requests cannot run."""
        if not self._is_settled:
            self._publisher.idle()
            is_paused = self._scheduler.pause_state.paused
            self._is_settled = is_paused or not any(self._scheduler.request_lists().values())
            self._update(urgent=self._is_settled)

    def _update(self, urgent: bool) -> None:
        scheduler = self._scheduler
        sleeping = scheduler.pause_state.paused or bool(scheduler.weight_updater.offload_tags)
        self._publisher.update(self._snapshot, urgent=urgent, sleeping=sleeping)

    def _snapshot(self) -> dict[str, Any]:
        if self._failure:
            raise self._failure
        launched: dict[Any, int] = {}
        for step in self._steps.values():
            launched = step.prefills | launched  # the oldest chunk has not run either
        fields = load.scheduler_fields(self._scheduler, launched)
        self._largest_shown = fields["max_prefill_remaining"]
        by_mode = {
            "forward_passes_total": dict(self._passes),
            "graph_passes_total": dict(self._graph_passes),
            "forward_s_total": {mode: round(s, 6) for mode, s in self._forward_s.items()},
        }
        return fields | self._totals | self._latest | by_mode

    def _on_hook_failure(self, _: str, error: Exception) -> None:
        self._failure = error  # with a hook off the record would go wrong, so it goes away
        self._publisher.update(self._snapshot, urgent=True)

    def _close(self, *_: Any, **__: Any) -> None:
        self._hooks.remove()
        self._publisher.close()


def _output_tokens(batch: Any) -> int:
    return sum([len(request.output_ids) for request in batch.reqs])
