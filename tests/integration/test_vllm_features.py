"""No false alarm and no missed fault with vLLM's features on. The checks are in vllm_scenarios."""

import subprocess

import pytest

from tests.integration.servers import VLLM_V1, VLLM_V2, engine_env


@pytest.mark.parametrize(
    ("engine", "mode", "scenario"),
    [
        (VLLM_V1, "retry", "scheduling"),
        (VLLM_V2, "retry", "scheduling"),
        (VLLM_V1, "retry", "shared_prefixes"),
        (VLLM_V2, "retry", "shared_prefixes"),
        (VLLM_V2, "retry", "shared_windows"),
        (VLLM_V1, "retry", "connector"),
        (VLLM_V1, "retry", "encoder_outputs"),
        (VLLM_V2, "retry", "encoder_outputs"),
        (VLLM_V1, "warn", "ngram"),
        (VLLM_V2, "warn", "ngram"),
        (VLLM_V1, "retry", "drafter eagle"),
        (VLLM_V2, "retry", "drafter eagle"),
        (VLLM_V2, "retry", "drafter draft_model"),
        (VLLM_V1, "abort", "groups_lora_and_embeddings"),
        (VLLM_V2, "abort", "groups_lora_and_embeddings"),
        (VLLM_V1, "abort", "pooling"),
        (VLLM_V2, "abort", "pooling"),
        (VLLM_V1, "abort", "multimodal"),
    ],
    ids=str,
)
def test_the_guard_holds_in_the_scenario(engine, mode, scenario, site, tmp_path):
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_E2_GUARD_MODE": mode}
    if scenario == "scheduling" or scenario.startswith("shared"):
        env |= {"GUARD_TEST_ASYNC": "1", "VLLM_E2_GUARD_DRILL": "1"}
    if scenario == "ngram":
        env["VLLM_COMPUTE_NANS_IN_LOGITS"] = "1"
    python = engine.home / "bin" / "python"
    done = subprocess.run(
        [python, "-m", "guard_test_plugins.vllm_scenarios", *scenario.split()],
        env=engine_env(engine, site, env),
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert "scenario passed" in done.stdout, done.stdout[-8000:]
    assert "NO step history" not in done.stdout
    assert "site=draft" not in done.stdout
