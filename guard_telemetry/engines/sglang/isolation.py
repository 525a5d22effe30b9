"""Keeps a hit request's KV from every other request, and takes back what was cached too soon."""

from __future__ import annotations

from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from guard_telemetry.engines import stop
from guard_telemetry.engines.checks import SCRUB_KV
from guard_telemetry.engines.coverage import Coverage
from guard_telemetry.engines.repairs import KV_SITES, WHOLE_STEP, Repair
from guard_telemetry.engines.sglang import checks, model, scrub, seams
from guard_telemetry.engines.sglang.table import Step
from guard_telemetry.log import log

LOST_SLOT = "a repaired table entry has cost the KV pool a slot"
CACHED_TOO_SOON = "bad KV was cached before its hit was known"
_UNKNOWN_PAGES = "NaN lies in a KV pool whose pages cannot be zeroed one by one"


class Isolation:
    """All ranks of a batch call it alike, so their caches stay equal."""

    def __init__(self, scheduler: Any, coverage: Coverage) -> None:
        self._scheduler, self._coverage = scheduler, coverage
        self._scrubber = scrub.Scrubber(scheduler)
        self.spoiled: WeakSet[Any] = WeakSet()
        self.flush_reason: str | None = None  # why the whole pool is to be emptied
        self._with_nan: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # is its prefix clean?
        self._bad_prefix_readers: list[Any] = []
        self._must_zero_pool = self._must_clear_storage = False

    def narrowed(self, repair: Repair, request: Any) -> Repair:
        """NaN is seldom in the cached prefix, and a look there spares everyone else's."""
        looks = repair.may_hold_nan and SCRUB_KV in self._coverage.live and request is not None
        looks = looks and request.kv.holds_kv and WHOLE_STEP not in repair.sites
        if looks and self._scrubber.is_prefix_clean(request):
            return repair._replace(first_bad_token=request.kv.cache_protected_len)
        return repair

    def trusts_prefix(self, request: Any) -> bool:
        return self._with_nan.get(request, True)

    def keep_out(self, request: Any) -> None:
        """None of its KV is cached from now on."""
        self.spoiled.add(request)
        request.skip_radix_cache_insert = True

    def isolate(self, request: Any, repair: Repair, step: Step, may_be_cached: bool) -> None:
        """`may_be_cached` if SGLang could cache the step's KV before this hit was known."""
        kv = request.kv
        if repair.may_hold_nan and request in step.released:
            self._scrubber.scrub_once_free(step.released.pop(request))
        is_known = request in self.spoiled
        if not repair.spoils_kv or (is_known and not kv.holds_kv):
            return
        self.keep_out(request)
        suspects_encoder = (repair.may_hold_nan or may_be_cached) and not repair.is_clients_error
        if request.multimodal_inputs is not None and suspects_encoder:
            seams.ENCODER_CACHE.load().clear_mm_embedding_cache()
        is_cached = not kv.holds_kv or kv.cache_protected_len > repair.first_bad_token
        # Whoever reads NaN is hit in turn, but wrong finite values would go unnoticed.
        if may_be_cached and is_cached and not is_known and KV_SITES.intersection(repair.sites):
            self.flush_or_halt(CACHED_TOO_SOON)
        if repair.may_hold_nan:
            self._isolate_nan(request, repair)

    def flush_or_halt(self, reason: str) -> None:
        if not self._can_flush():
            why_not = self._coverage.off | self._coverage.lost
            cause = why_not.get(checks.FLUSH_KV, "this engine has become a prefill or decode one")
            stop.halt(f"{reason}, and the pool cannot be emptied: {cause}")
        self.flush_reason = reason
        self._must_clear_storage |= reason == CACHED_TOO_SOON  # only then: other servers share it

    def before_release(self, request: Any, running_steps: list[Step]) -> None:
        if request in self._with_nan:
            self._scrubber.before_release(request, trusts_prefix=self._with_nan.pop(request))
            return
        for step in running_steps:  # its logits there are still to be read
            if request in step.requests:
                step.released[request] = self._scrubber.first_slots(request)

    def purge_prefixes(self) -> None:
        """SGLang cannot evict one prefix, so all go that no request is reading."""
        scheduler, readers = self._scheduler, self._bad_prefix_readers
        if readers and not all(request.kv.holds_kv for request in readers):
            self._bad_prefix_readers = [request for request in readers if request.kv.holds_kv]
            cache, everything = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator.size_full
            cache.evict(seams.EVICTION.load()(num_tokens=everything))
            if scheduler.enable_hierarchical_cache:
                cache.evict_host(cache.cache_controller.mem_pool_host.size)
            log.warning("bounds-guard evicted the prefix cache: a cached prefix may hold NaN")
        if SCRUB_KV in self._coverage.live:
            self._scrubber.after_eviction()

    def flush(self) -> None:
        """Call it once no request holds KV and the device has nothing left to run."""
        scheduler, reason, self.flush_reason = self._scheduler, self.flush_reason, None
        # The queue's requests hold nothing, but SGLang would not call the engine idle.
        scheduler.flush_cache(empty_cache=False, pp_all_idle=True)
        self._bad_prefix_readers.clear()
        log.warning(f"bounds-guard emptied the KV pool, and computes all requests again: {reason}")
        if self._must_clear_storage and model.has_outer_store(scheduler) and not self._clear():
            stop.halt(f"{CACHED_TOO_SOON}. Empty the storage cache, since SGLang cannot")
        if self._must_zero_pool:
            scrub.zero_pool(scheduler)
        self._must_zero_pool = self._must_clear_storage = False

    def _clear(self) -> bool:
        """SGLang calls a store cleared even if its backend does nothing, or has failed."""
        cache = self._scheduler.tree_cache
        if self._scheduler.enable_hicache_storage:
            backend = cache.cache_controller.storage_backend
            does_nothing = getattr(type(backend), "clear", None) in (None, seams.STORE.load().clear)
            if does_nothing or backend.clear() is False:
                return False
        elif not self._scheduler.enable_lmcache:
            return False
        return bool(cache.clear_storage_backend())

    def _isolate_nan(self, request: Any, repair: Repair) -> None:
        self._with_nan[request] = repair.first_bad_token >= request.kv.cache_protected_len
        if repair.is_clients_error:
            return  # whoever meets its NaN is hit at logits, and comes here too
        if not self._with_nan[request] and request not in self._bad_prefix_readers:
            self._bad_prefix_readers.append(request)
        has_unused_slots = self._scheduler.token_to_kv_pool_allocator.page_size > 1
        # Not where the duty is lost: that may be so on one rank, which must not flush alone.
        if has_unused_slots and SCRUB_KV in self._coverage.off and self._can_flush():
            self._must_zero_pool = True
            self.flush_reason = self.flush_reason or _UNKNOWN_PAGES

    def _can_flush(self) -> bool:
        return checks.FLUSH_KV in self._coverage.live and not model.role(self._scheduler)
