"""Checks of what happens round vLLM's sampler: masks, embeddings, seeds and its count of NaN."""

import importlib
import math
from types import SimpleNamespace
from unittest import mock

import torch
import vllm.envs

from guard_telemetry.engines.drill import drill_request_id
from guard_telemetry.sites import CLIENT_SITES
from guard_test_plugins.tiny_models import HIDDEN
from guard_test_plugins.vllm_engine import BAD, new_reports, prompt


def let_the_interpreter_count_nan():
    """The V2 runner's kernel calls libdevice, which Triton's interpreter lacks."""
    kernels = importlib.import_module("vllm.v1.worker.gpu.metrics.logits")
    kernels.libdevice = SimpleNamespace(isnan=lambda values: values != values)


def only(allowed, *bad_words, **more):
    return {"allowed_token_ids": allowed, "_bad_words_token_ids": [*bad_words]} | more


def hits():
    return {(report.site, report.request_id) for report in new_reports()}


def check_masks(engine):
    """A drafter that repeats the prompt proposes tokens after which nothing is allowed."""
    bystander = prompt(70, "beside masks")
    clean = engine.answer(bystander, max_tokens=6)
    sampling = {
        "ends in time": only([5], [5, 5, 5, 5], max_tokens=3, logprobs=1),
        "wrong drafts": only([5, 6], [6], [6, 5]),
    }
    prompts = {"ends in time": [5] * 8, "wrong drafts": [9, 5, 6, 5, 6, 5, 9]}
    answers = engine.run(prompts, 6, sampling)
    assert [answers[name][:2] for name in prompts] == [([5] * 3, "length"), ([5] * 6, "length")]
    assert hits() == set()

    for name, ids, params, tokens in (
        ("at once", prompt(200, "in chunks"), only([5], [5], temperature=1), []),
        ("too short", [5], only([5], min_tokens=2, stop_token_ids=[5]), []),
        ("later", [5] * 8, only([5], [5, 5, 5, 5], logprobs=1), [5] * 3),
    ):
        answers = engine.run({"bystander": bystander, name: ids}, 6, {name: params})
        assert answers[name][:2] == (tokens, "error"), answers
        assert answers["bystander"][:2] == clean[:2]
        assert answers["bystander"].cached_tokens, "nothing is evicted"
        reports = new_reports()
        assert {(r.site, r.request_id, r.action) for r in reports} == {("masks", name, "end")}
        assert reports[0].position >= len(ids) - 1, "an unfinished prefill samples nothing"


def check_masks_when_drafts_are_verified_in_parts(engine):
    verifier = importlib.import_module(type(engine.runner.rejection_sampler).__module__)
    sampling = {"before": only([5]), "hit": only([5], [5, 5, 5, 5]), "after": only([5])}
    with mock.patch.object(verifier, "get_max_chunk_logits", return_value=4):
        answers = engine.run(dict.fromkeys(sampling, [5] * 8), 10, sampling)
    assert [answers[name].tokens for name in sampling] == [[5] * 10, [5] * 3, [5] * 10], answers
    assert hits() == {("masks", "hit")}


def check_embeddings(engine):
    bystander, embeddings = prompt(40, "beside embeddings"), torch.randn(40, HIDDEN)
    clean = engine.answer(bystander)
    embeddings[35] = math.nan
    answers = engine.run({"bystander": bystander, "nan": {"prompt_embeds": embeddings}})
    assert answers["nan"][:2] == ([], "error")
    assert answers["bystander"][:2] == engine.answer(bystander)[:2] == clean[:2]
    assert hits() == {("embeddings", "nan")}


def check_drills_of_a_clients_errors(engine):
    clean, before = engine.answer(prompt(5, 0), max_tokens=2), engine.rank.status()
    names = [drill_request_id(site, "ends") for site in CLIENT_SITES]
    answers = engine.run(dict.fromkeys(["bystander", *names], prompt(5, 0)), 2)
    assert [answer[:2] for answer in map(answers.get, names)] == [([], "error")] * len(names)
    assert answers["bystander"][:2] == clean[:2]
    assert {(r.site, r.drill) for r in new_reports()} == {(site, True) for site in CLIENT_SITES}
    assert engine.rank.status().drills_ended - before.drills_ended == len(names)


def check_seeds(engine):
    """The second request shares the first one's prefix. At 150 tokens a prefill takes two steps."""
    seeded = [{"temperature": 1, "seed": seed} for seed in (1, 2)]
    for fault, length in (
        (f"token_ids-{BAD}", 40),
        ("logits-3-decode", 150),
        ("nan_kv-0-decode", 40),
    ):
        answers, shared = [], prompt(length, fault)
        for first in ("seeded", f"seeded-fault-{fault}-once"):
            assert engine.llm.reset_prefix_cache()
            sampling = dict(zip((first, "sharer"), seeded, strict=True))
            found = engine.run(dict.fromkeys(sampling, shared), 5, sampling)
            answers.append([found[name][:2] for name in sampling])
        assert answers[0] == answers[1], (fault, answers)
        assert answers[0][0] != answers[0][1], "the seeds must matter"
        assert new_reports()


def check_that_vllm_counts_nan(engine):
    """With VLLM_COMPUTE_NANS_IN_LOGITS set. Call it last: it leaves the engine as a crash would."""
    counts, update = {}, engine.scheduler.update_from_output

    def note(step, output):
        found = output.num_nans_in_logits or {}
        counts.update({name: found[name] for name in output.req_ids if found.get(name)})
        return update(step, output)

    with mock.patch.object(engine.scheduler, "update_from_output", note):
        engine.run({"clean": prompt(5, 0), "counted-fault-logits-3-once": prompt(6, 0)})
    assert [*counts.values()] == [3] and next(iter(counts)).startswith("counted"), counts
    assert {site for site, _ in hits()} == {"logits"}

    with mock.patch.object(vllm.envs, "VLLM_RAISE_ON_LOGIT_NANS", True):
        try:
            engine.run({"raises-fault-logits-3-once": prompt(6, 0)})
        except RuntimeError as error:
            assert "NaN" in str(error)
        else:
            raise AssertionError("vLLM did not raise")
