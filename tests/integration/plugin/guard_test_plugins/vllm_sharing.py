"""Checks that bad KV reaches no request that shares its prefix, by any way that vLLM has."""

import math
from unittest import mock

import numpy as np

from guard_test_plugins.tiny_models import AUDIO_ID
from guard_test_plugins.vllm_engine import BAD, new_reports, prompt


def check_a_lasting_nan_beside_a_sharer(engine):
    """With priorities, requests that are preempted together are admitted together again."""
    shared, faulty = prompt(70, "lasting"), "fault-nan_kv-0-decode"
    clean = engine.answer(shared, max_tokens=6)
    for names in ([faulty, "healthy"], ["healthy", faulty]):
        assert engine.llm.reset_prefix_cache()
        answers = engine.run(dict.fromkeys(names, shared), max_tokens=6)
        assert answers["healthy"][:2] == clean[:2], (answers, clean)
        sent, ending, _ = answers[faulty]
        assert (sent, ending) == (clean.tokens[: len(sent)], "error"), (answers, clean)
        assert engine.answer(shared).tokens == clean.tokens[:4]
    assert {report.site for report in new_reports()} == {"logits"}


def check_a_hang_up_in_the_step_of_the_hit(engine):
    shared, other = prompt(70, "hang-up"), prompt(70, "someone else's")
    clean, scheduler = engine.answer(shared), engine.scheduler
    assert engine.llm.reset_prefix_cache()
    engine.answer(other)
    faulty, process_aborts = f"fault-token_ids-{BAD}", engine.core._process_aborts_queue

    def hang_up():
        if any(name.startswith(faulty) for name in scheduler.requests):
            engine.llm.llm_engine.abort_request([faulty])
        process_aborts()

    with mock.patch.object(engine.core, "_process_aborts_queue", hang_up):
        answers = engine.run({faulty: shared, "sharer": shared})
    assert answers["sharer"][:2] == clean[:2], (answers, clean)
    assert engine.answer(shared)[:2] == clean[:2]
    assert engine.answer(other).cached_tokens == 64, "only the bad blocks were evicted"
    assert {report.site for report in new_reports()} == {"token_ids"}


def check_a_connector(engine):
    """It saves a prompt's KV in the very step that computes it."""
    healthy, spoiled = prompt(70, "healthy"), prompt(70, "spoiled")
    clean = engine.answer(healthy)
    assert engine.llm.reset_prefix_cache()
    assert engine.answer(healthy) == clean._replace(cached_tokens=64), "the connector works"

    faulty = f"fault-token_ids-{BAD}-once"
    healed = engine.run({faulty: spoiled})[faulty]
    assert [report.action for report in new_reports()] == ["heal"]
    assert engine.llm.reset_prefix_cache()
    later = engine.answer(spoiled)
    assert (later.tokens, later.cached_tokens) == (healed.tokens, 0)
    assert engine.answer(healthy).cached_tokens == 64


def about(sound):
    ids = [AUDIO_ID, *prompt(20, "sound")]
    return {"prompt_token_ids": ids, "multi_modal_data": {"audio": (sound, 16_000)}}


def check_encoder_outputs(engine):
    sound = np.sin(np.arange(16_000, dtype=np.float32))
    asked = about(sound)
    clean, faulty = engine.answer(asked), "fault-logits-3-decode-once"
    assert engine.answer(asked) == clean._replace(cached_tokens=32), "its sound is in the prefix"
    assert engine.run({faulty: asked})[faulty][:2] == clean[:2]

    assert engine.llm.reset_prefix_cache()
    engine.core.reset_encoder_cache()
    model, scales = engine.runner.get_model(), [math.nan]
    embed = model.embed_multimodal

    def spoil_once(**inputs):
        scale = scales.pop() if scales else 1
        return [each * scale for each in embed(**inputs)]

    with mock.patch.object(model, "embed_multimodal", spoil_once):
        answers = engine.run({"first": asked, "sharer": asked})
    assert [each[:2] for each in (*answers.values(), engine.answer(asked))] == [clean[:2]] * 3
    assert not scales and {report.site for report in new_reports()} == {"logits"}

    broken = engine.answer(about(sound * math.nan))
    assert (broken[:2], engine.answer(asked)[:2]) == (([], "error"), clean[:2])
    assert {report.site for report in new_reports()} == {"embeddings"}
