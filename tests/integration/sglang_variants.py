"""Real SGLang in other configurations. Each needs a server, so they run only when named:

pytest tests/integration/sglang_variants.py
"""

import json
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from guard_telemetry.state.guard_metrics import parse_guard_states
from tests.integration.end_to_end import BAD, command, wait_until_parked
from tests.integration.servers import MODEL, wait_until
from tests.integration.sglang_cases import (
    LONG,
    OUT_OF_VOCABULARY,
    assert_a_repair_stays_out_of_the_cache,
    assert_no_hook_failed,
    generate,
    new_prompt,
    records,
    settled_record,
)
from tests.integration.sglang_server import SGLANG

TWO_RANKS = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "VLLM_E2_GUARD_STATS": "1"}
TINY_QWEN = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 50_304,
    "hidden_size": 128,
    "intermediate_size": 256,
    "head_dim": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "eos_token_id": 50_256,
}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """Random weights of a shape that SGLang can split, with the usual model's tokenizer."""
    folder = tmp_path_factory.mktemp("tiny-qwen")
    hub = Path(os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")) / "hub"
    (source, *_) = (hub / f"models--{MODEL.replace('/', '--')}" / "snapshots").iterdir()
    shutil.copy(source / "tokenizer.json", folder)
    (folder / "config.json").write_text(json.dumps(TINY_QWEN))
    return folder


def own_metric(server, name, label=""):
    lines = re.findall(rf"^sglang:{name}{{(.*)}} (\S+)", server.get("/metrics")[1], re.M)
    return sum(float(value) for labels, value in lines if label in labels)


def test_warn_mode_with_no_overlap_and_with_sglangs_own_metrics(launch):
    with launch(
        SGLANG, {"VLLM_E2_GUARD_DRILL": "1"}, ("--disable-overlap-schedule", "--enable-metrics")
    ) as server:
        assert generate(server, [1, OUT_OF_VOCABULARY, 2])[0] == 200
        for tokens in (12, LONG):
            assert_a_repair_stays_out_of_the_cache(server, 200, tokens)
        for suffix, length in (("", 1), ("-decode", 2)):
            _, answer = generate(server, [1, 2], 8, rid=f"fault-sampled_ids-{BAD}{suffix}")
            assert answer["meta_info"]["finish_reason"]["matched"] == "NaN happened"
            assert answer["meta_info"]["completion_tokens"] == length
        assert command("drill", "--url", server.url).returncode == 0

        time.sleep(1)
        record = settled_record(server)
        for field, mode in (("computed", "prefill_compute"), ("cached", "prefill_cache")):
            assert record[f"{field}_tokens_total"] == own_metric(
                server, "realtime_tokens_total", mode
            )
        assert record["generated_tokens_total"] == own_metric(server, "generation_tokens_total")
        assert record["forward_passes_total"]["decode"] == own_metric(
            server, "cuda_graph_passes_total", "decode"
        )
        (rank,) = parse_guard_states(server.get("/metrics")[1])
        assert rank.violations["sampled_ids"] == 2
        assert_no_hook_failed(server)


def test_tensor_parallel_ranks_agree_on_a_hit_that_only_one_saw(launch, tiny_model):
    env = TWO_RANKS | {"VLLM_E2_GUARD_MODE": "abort", "VLLM_E2_GUARD_FATAL_SITES": "slot_mapping"}
    args = ("--load-format", "dummy", "--tp-size", "2")
    with launch(SGLANG, env, args, model=tiny_model) as server:
        for tokens in (12, LONG):
            assert_a_repair_stays_out_of_the_cache(server, 500, tokens, suffix="-rank1")
        server.wait_for_log(r"violation site=positions .* rank=1")
        assert not re.search(r"violation .* rank=0", server.log)
        assert generate(server, [1, 2], rid=f"fault-block_table-{BAD}-rank1")[0] == 500
        wait_until(lambda: server.log.count("flushed the prefix") == 2, 30, "both ranks' flush")
        assert generate(server, [1, 2])[0] == 200
        assert [record["num_ranks"] for record in records(server).values()] == [2]
        assert [rank.active for rank in parse_guard_states(server.get("/metrics")[1])] == [True] * 2
        assert_no_hook_failed(server)

        generate(server, [1, 2], max_tokens=1, rid=f"fault-slot_mapping-{BAD}-rank1")
        server.wait_for_exit(30)
        assert "stopping the server: bounds-guard violation site=slot_mapping" in server.log


def test_data_parallel_attention_with_pages_and_retraction(launch, tiny_model):
    env = TWO_RANKS | {"SGLANG_TEST_RETRACT": "1"}
    args = ("--load-format", "dummy", "--tp-size", "2", "--attn-dp-size", "2", "--page-size", "16")
    with launch(SGLANG, env, args, model=tiny_model) as server:
        with ThreadPoolExecutor() as pool:
            prompts = [new_prompt(n, 20 + 15 * n) for n in range(5)]
            answers = list(pool.map(lambda prompt: generate(server, prompt, 12), prompts))
        assert [status for status, _ in answers] == [200] * len(prompts)
        assert generate(server, [1, 2])[0] == 200, "the other rank runs empty steps beside it"
        wait_until_parked(server)
        assert "bounds-guard violation" not in server.log

        assert generate(server, [1, -1, OUT_OF_VOCABULARY])[0] == 200
        # In mode warn, with overlap, where stock SGLang would die on the next step.
        _, answer = generate(server, [1, 2], 8, rid=f"fault-sampled_ids-{BAD}")
        assert answer["meta_info"]["finish_reason"]["matched"] == "NaN happened"
        fleet = records(server).values()
        assert sorted(record["dp_rank"] for record in fleet) == [0, 1]
        assert any(record["forward_passes_total"].get("idle") for record in fleet)
        retractions = sum(answer["meta_info"]["num_retractions"] for _, answer in answers)
        assert sum(record["preemptions_total"] for record in fleet) == retractions > 0

        server.process.terminate()
        server.wait_for_exit(60)
        assert not list((server.folder / "state").glob("*.json")), "a clean exit leaves no record"
        assert_no_hook_failed(server)


def test_pipeline_stages_repair_and_say_what_they_leave_uncovered(launch, tiny_model):
    args = ("--load-format", "dummy", "--pp-size", "2")
    with launch(SGLANG, TWO_RANKS, args, model=tiny_model) as server:
        assert "will NOT end a repaired request" in server.log
        assert generate(server, new_prompt("stages", LONG))[0] == 200
        assert "bounds-guard violation" not in server.log
        assert generate(server, [1, OUT_OF_VOCABULARY])[0] == 200
        server.wait_for_log("violation site=token_ids .* rank=0")
        _, answer = generate(server, [1, 2], 8, rid=f"fault-sampled_ids-{BAD}")
        assert answer["meta_info"]["finish_reason"]["matched"] == "NaN happened"
        wait_until_parked(server)
        assert settled_record(server)["num_ranks"] == 2
        assert_no_hook_failed(server)
