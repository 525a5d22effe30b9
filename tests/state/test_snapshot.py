"""`compute_snapshot`, on objects with the fields that vLLM's seams require and no others."""

from types import SimpleNamespace

import pytest

from guard_telemetry.state import compute_snapshot


def request(tokens, computed, in_flight=0):
    return SimpleNamespace(
        _all_token_ids=[7] * tokens,
        num_prompt_tokens=100,
        num_computed_tokens=computed,
        num_in_flight_tokens=in_flight,
        num_stale_output_tokens=0,
    )


@pytest.fixture
def scheduler():
    pool = SimpleNamespace(num_gpu_blocks=41, get_num_free_blocks=lambda: 30)
    return SimpleNamespace(
        running=[request(100, 60, in_flight=20), request(105, 104)],
        waiting=[request(100, 0)],
        get_request_counts=lambda: (2, 1),
        kv_cache_manager=SimpleNamespace(block_pool=pool, usage=0.25, num_kv_cache_groups=1),
        block_size=16,
        max_num_running_reqs=8,
        lora_config=None,
        pause_state=SimpleNamespace(name="UNPAUSED"),
    )


def test_a_snapshot_gives_the_load_and_counts_tokens_in_flight_as_pending(scheduler):
    expected = {
        "status": "ready",
        "num_running": 2,
        "num_waiting": 1,
        "max_prefill_remaining": 60,
        "pending_prefill_tokens": 160,
        "ongoing_decode_tokens": 105,
        "gpu_kv_used_frac": 0.25,
        "kv_tokens_used": 160,
        "request_slots": 8,
    }
    assert expected.items() <= compute_snapshot(scheduler, "e").items()


def test_a_paused_scheduler_is_sleeping(scheduler):
    scheduler.pause_state.name = "PAUSED_NEW"
    assert compute_snapshot(scheduler, "e")["status"] == "sleeping"


def test_a_renamed_field_raises_and_gives_no_other_figure(scheduler):
    del scheduler.running[0].num_in_flight_tokens
    with pytest.raises(AttributeError):
        compute_snapshot(scheduler, "e")
