import math
from types import SimpleNamespace

import pytest
import torch

from guard_telemetry.config import Mode
from tests.engines.sglang.stand_in import Scheduler, decode_of

PAGE = 4


@pytest.fixture
def meet_nan(guarded):
    """meet_nan(at) steps a request with one cached page and two of its own, and NaN at a token."""

    def run(at, mode=Mode.RETRY):
        scheduler = guarded(Scheduler(page_size=PAGE), mode)
        hit, _ = scheduler.admit("hit", 2 * PAGE + 1), scheduler.admit("clean", PAGE)
        hit.kv.cache_protected_len = PAGE
        scheduler.tree_cache.slots = scheduler.slots_of(hit)[:PAGE].tolist()
        (keys,) = scheduler.token_to_kv_pool_allocator.pool.k_buffer
        keys[scheduler.slots_of(hit)[at]] = keys[0] = math.nan
        batch = decode_of(scheduler)
        batch.next_token_logits[0] = math.nan
        scheduler.step(batch)
        return scheduler, hit, keys

    return run


def test_only_the_requests_own_pages_and_the_padding_page_are_zeroed(meet_nan):
    scheduler, hit, keys = meet_nan(at=-1)
    zeroed = set(((keys[:, 0] == 0).nonzero() // PAGE).view(-1).tolist())
    assert zeroed == {0, *(scheduler.slots_of(hit)[PAGE:] // PAGE).tolist()}
    assert scheduler.tree_cache.slots and hit.extra_key is None


def test_nan_in_the_cached_prefix_is_evicted_and_not_read_again(meet_nan):
    scheduler, hit, keys = meet_nan(at=0)
    assert not scheduler.tree_cache.slots and not keys.isnan().any()
    assert hit.extra_key


def test_an_ended_request_is_scrubbed_when_sglang_releases_it(meet_nan):
    scheduler, hit, keys = meet_nan(at=0, mode=Mode.ABORT)
    assert scheduler.tree_cache.slots, "it is still reading them"
    scheduler.running_batch.reqs.remove(hit), scheduler.release(hit)
    scheduler.step(decode_of(scheduler))
    assert not scheduler.tree_cache.slots and not keys.isnan().any()


def test_a_pool_of_an_unknown_layout_is_never_written_and_the_log_says_so(guarded, caplog):
    scheduler = Scheduler()
    pool = scheduler.token_to_kv_pool_allocator.pool
    pool.is_quantized_kv_cache = True
    guarded(scheduler, Mode.RETRY).admit("hit", 3).kv.cache_protected_len = 1
    scheduler.tree_cache.slots, batch = [1], decode_of(scheduler)
    batch.next_token_logits[0] = math.nan
    scheduler.step(batch)
    assert "duty=scrub_kv" in caplog.text and pool.k_buffer[0].all()
    assert not scheduler.tree_cache.slots, "a prefix that cannot be looked at is not trusted"


def test_an_outer_cache_is_warned_of(guarded, caplog):
    scheduler = Scheduler()
    scheduler.enable_hierarchical_cache = True
    guarded(scheduler)
    assert "cannot take back NaN" in caplog.text


def test_pages_that_were_freed_before_their_nan_was_known_are_scrubbed(guarded, monkeypatch):
    scheduler = guarded(Scheduler(page_size=PAGE), Mode.RETRY)
    hit, pool = scheduler.admit("hit", PAGE + 1), scheduler.token_to_kv_pool_allocator
    batch, (keys,) = decode_of(scheduler), pool.pool.k_buffer
    keys[scheduler.slots_of(hit)[-1]] = batch.next_token_logits[0] = math.nan
    scheduler.run_batch(batch)
    with monkeypatch.context() as still_running:
        still_running.setattr(scheduler.guard._rank, "repairs", lambda _: [])
        pool.free_pages += {slot // PAGE for slot in scheduler.release(hit)}
    assert keys.isnan().any()
    scheduler.process_batch_result(batch, batch)
    assert not keys.isnan().any()


def test_the_row_that_a_session_keeps_is_never_zeroed(guarded):
    scheduler = guarded(Scheduler(page_size=PAGE), Mode.WARN)
    turn = scheduler.admit("turn", PAGE + 1)
    turn.session, batch = SimpleNamespace(streaming=True), decode_of(scheduler)
    batch.next_token_ids = torch.tensor([777])  # in the step past the turn's end
    scheduler.run_batch(batch), scheduler.release(turn)
    scheduler.process_batch_result(batch, batch)
    assert scheduler.token_to_kv_pool_allocator.pool.k_buffer[0].all()
