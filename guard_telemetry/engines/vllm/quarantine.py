"""The scheduler's part: end a repaired request, and keep its KV blocks from everyone else.

vLLM caches a block when it schedules it, before any check has run. So by the time a repair is
known, another request may already be reading the bad blocks; that one is computed again.
"""

from __future__ import annotations

import inspect
import os
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from guard_telemetry.config import Mode, Settings
from guard_telemetry.engines.hooks import Hooks
from guard_telemetry.engines.late_repairs import RepairReceiver
from guard_telemetry.engines.rank import CLIENT_MESSAGE, KV_IS_CLEAN, ends_request, refuse_or_warn
from guard_telemetry.engines.vllm import model, seams
from guard_telemetry.log import log

REMEMBERED_REQUESTS = 4096
NULL_BLOCK = 0


def attach_repairs(output: Any, repairs: Mapping[str, int]) -> None:
    """The output has no room for a field of ours, so they ride as negative NaN counts."""
    if getattr(output, "req_ids", None):  # an empty output is one shared object
        encoded = {request_id: -1 - first_bad for request_id, first_bad in repairs.items()}
        output.num_nans_in_logits = (output.num_nans_in_logits or {}) | encoded


def take_repairs(output: Any) -> dict[str, int]:
    counts = output.num_nans_in_logits or {}
    return {key: -1 - counts.pop(key) for key in [key for key, n in counts.items() if n < 0]}


def attach(scheduler: Any, settings: Settings) -> None:
    if settings.mode is Mode.OFF:
        return
    missing = seams.SCHEDULER.missing_from(scheduler)
    if missing := missing or seams.KV_MANAGER.missing_from(scheduler.kv_cache_manager):
        refuse_or_warn(
            settings,
            "a repaired request cannot be ended or kept out of the prefix cache, since this "
            f"vLLM has no {', '.join(missing)}. {seams.REMEDY}",
        )
    else:
        Quarantine(scheduler, settings)


class Quarantine:
    def __init__(self, scheduler: Any, settings: Settings) -> None:
        self._scheduler, self._settings = scheduler, settings
        self._cache = scheduler.kv_cache_manager
        # request: its first bad token, and when it arrived
        self._known: OrderedDict[str, tuple[int, float | None]] = OrderedDict()
        # A worker counts drafts as accepted until it hears otherwise.
        config = scheduler.vllm_config
        drafts = getattr(config.speculative_config, "num_speculative_tokens", 0)
        self._drafts_in_flight: int = drafts * (config.parallel_config.pipeline_parallel_size + 1)
        self._to_end: set[str] = set()
        self._ended: list[Any] = []
        self._hooks = hooks = Hooks()
        self._receiver = self._listen()
        hooks.before(scheduler, "update_from_output", self._before_output)
        hooks.after(scheduler, "update_from_output", self._after_output)
        hooks.before(scheduler, "shutdown", self._close)
        if self._receiver:
            hooks.before(scheduler, "schedule", self._take_late_repairs)
        self._say_what_is_uncovered()

    def _listen(self) -> RepairReceiver | None:
        key = model.engine_key(self._scheduler.vllm_config)
        try:
            return RepairReceiver(key) if key else None
        except OSError as error:
            log.error(
                "bounds-guard will hear of repairs from the output rank only", error=repr(error)
            )
            return None

    def _say_what_is_uncovered(self) -> None:
        if self._scheduler.connector is not None:
            log.warning(
                "bounds-guard keeps repaired KV blocks out of this engine's prefix cache, but not "
                "out of its KV connector, which may have sent them on already."
            )
        if self._scheduler.vllm_config.parallel_config.pipeline_parallel_size > 1:
            log.warning(
                "bounds-guard hears of a repair in an earlier pipeline stage up to 1.5 intervals "
                "late, and only from this host: until then its request and KV blocks are served."
            )

    def _before_output(
        self, scheduler_output: Any, model_runner_output: Any, *_: Any, **__: Any
    ) -> None:
        from vllm.v1.request import RequestStatus

        for request_id, first_bad in take_repairs(model_runner_output).items():
            self._isolate(request_id, first_bad, in_time=True)
        self._take_late_repairs()
        if self._to_end:
            # Before vLLM reads the output, so that the step's token is dropped.
            requests = [self._live(request_id) for request_id in sorted(self._to_end)]
            self._ended, self._to_end = [request for request in requests if request], set()
            ids = [request.request_id for request in self._ended]
            self._scheduler.finish_requests(ids, RequestStatus.FINISHED_ERROR)

    def _after_output(self, outputs: dict[int, Any], *_: Any, **__: Any) -> None:
        while self._ended:
            from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs

            request = self._ended.pop()
            log.warning("bounds-guard ended a request", request=model.client_id(request.request_id))
            outputs.setdefault(request.client_index, EngineCoreOutputs()).outputs.append(
                EngineCoreOutput(
                    request_id=request.request_id,
                    new_token_ids=[],
                    finish_reason=request.get_finished_reason(),
                    events=request.take_events(),
                    # vLLM's front end dies on a pooling request that ends with no tensor.
                    pooling_output=torch.empty(0, device="cpu") if request.pooling_params else None,
                    **seams.error_fields(CLIENT_MESSAGE),
                )
            )

    def _take_late_repairs(self, *_: Any, **__: Any) -> None:
        if self._receiver:
            for request_id, first_bad in self._receiver.take().items():
                self._isolate(request_id, first_bad, in_time=False)

    def _isolate(self, request_id: str, first_bad: int, in_time: bool) -> None:
        request = self._live(request_id)
        if not self._is_news(request_id, request, first_bad):
            return
        if ends_request(self._settings):
            self._to_end.add(request_id)
        if first_bad == KV_IS_CLEAN:
            return
        if request:
            if first_bad > request.num_prompt_tokens:
                first_bad = max(request.num_prompt_tokens, first_bad - self._drafts_in_flight)
            # Every later hash is chained to these, so no block of this request can match again.
            request.block_hashes[:] = [os.urandom(len(each)) for each in request.block_hashes]
            request.cache_salt = os.urandom(16).hex()
        bad_blocks = self._evict(request_id, first_bad)
        for other in list(self._scheduler.running) if bad_blocks else ():
            read_from = self._first_token_in(other.request_id, bad_blocks)
            if other is request or read_from is None or other not in self._scheduler.running:
                continue
            if (in_time or not other.num_output_tokens) and self._can_recompute():
                self._recompute(other, read_from)
            else:  # it may have answered from them already
                self._isolate(other.request_id, read_from, in_time=False)

    def _is_news(self, request_id: str, request: Any, first_bad: int) -> bool:
        """Every rank may tell of one repair, and a client may use an id again."""
        arrival_s = request.arrival_time if request else None
        known = self._known.get(request_id)
        if known and known[0] <= first_bad and arrival_s in (None, known[1]):
            return False
        self._known[request_id] = (first_bad, arrival_s)
        if len(self._known) > REMEMBERED_REQUESTS:
            self._known.popitem(last=False)
        return True

    def _evict(self, request_id: str, first_bad: int) -> set[int]:
        """Take the request's blocks from `first_bad` on out of the cache, and give them."""
        bad: set[int] = set()
        if any(request.request_id == request_id for request in self._scheduler.running):
            for blocks, block_size in self._blocks(request_id):
                bad.update(blocks[first_bad // block_size :])
        # Blocks that it has given back are still cached, and nothing says which they were.
        lost_track = not bad or NULL_BLOCK in bad
        bad.discard(NULL_BLOCK)
        self._cache.evict_blocks(
            set(range(len(self._cache.block_pool.blocks))) if lost_track else bad
        )
        return bad

    def _recompute(self, request: Any, read_from: int) -> None:
        self._evict(request.request_id, read_from)
        self._scheduler.running.remove(request)
        self._scheduler._preempt_request(request, time.monotonic(), drop_stale_output=True)
        getattr(self._scheduler, "prev_step_scheduled_req_ids", set()).discard(request.request_id)

    def _can_recompute(self) -> bool:
        preempt: Callable[..., None] = self._scheduler._preempt_request
        return "drop_stale_output" in inspect.signature(preempt).parameters

    def _first_token_in(self, request_id: str, wanted: set[int]) -> int | None:
        places = (
            column * block_size
            for blocks, block_size in self._blocks(request_id)
            for column, block in enumerate(blocks)
            if block in wanted
        )
        return min(places, default=None)

    def _blocks(self, request_id: str) -> list[tuple[list[int], int]]:
        sizes = (manager.block_size for manager in self._cache.coordinator.single_type_managers)
        return list(zip(self._cache.get_block_ids(request_id), sizes, strict=True))

    def _live(self, request_id: str) -> Any:
        request = self._scheduler.requests.get(request_id)
        return None if request is None or request.is_finished() else request

    def _close(self, *_: Any, **__: Any) -> None:
        self._hooks.remove()
        if self._receiver:
            self._receiver.close()
            self._receiver = None
