"""Checks that a request which met a passing fault gets its right answer, and so does the next."""

from guard_telemetry.engines.drill import drill_request_id
from guard_test_plugins.tiny_models import VOCAB
from guard_test_plugins.vllm_engine import BAD, FAULT_SITES, new_reports, prompt

PASSING = (
    *(f"{site}-{BAD}-decode" for site in FAULT_SITES if site != "logits"),
    *(f"logits-{VOCAB}", "infinite_logit-9-decode", "masked_logits-0-decode"),
    *("seq_lens-8-decode", "seq_lens-0", "neighbours_token-0-decode", "token_ids-m1"),
)


def check_passing_faults(engine, faults=PASSING, **sampling):
    """Three at a time, beside a bystander. The prompts end on either side of a block's edge."""
    for first in range(0, len(faults), 3):
        names = [f"fault-{fault}-once" for fault in faults[first : first + 3]]
        prompts = {name: prompt(31 + n, name) for n, name in enumerate(["bystander", *names])}
        clean = engine.run({str(n): ids for n, ids in enumerate(prompts.values())})
        assert engine.llm.reset_prefix_cache()
        before = engine.rank.status()
        answers = engine.run(prompts, sampling=dict.fromkeys(prompts, sampling))
        for n, name in enumerate(prompts):
            assert answers[name][:2] == clean[str(n)][:2], (name, answers, clean)
        reports = new_reports()
        assert {report.action for report in reports} == {"heal"}, reports
        assert {report.request_id for report in reports} <= set(names), reports
        after = engine.rank.status()
        assert (after.healed - before.healed, after.ended) == (len(names), before.ended), names


def check_that_nan_does_not_spread(engine):
    """It lies in a prefix that two requests share, and its block is given to later ones."""
    shared, short = prompt(40, "shared prefix"), {str(n): prompt(3, n) for n in range(4)}
    clean, clean_short = engine.answer(shared), engine.run(short, 2)
    for n, suffix in enumerate(["-once", ""]):
        faulty = f"{n}-fault-nan_kv-0-decode{suffix}"
        if suffix:  # the second request finds the first one's block in the cache
            answers = engine.run({"sharer": shared, faulty: shared})
            assert answers["sharer"][:2] == answers[faulty][:2] == clean[:2], (answers, clean)
        else:
            assert engine.llm.reset_prefix_cache()
            engine.run({faulty: prompt(9, "for good")})
        assert {report.site for report in new_reports()} == {"logits"}
        assert engine.run(short, 2) == clean_short
        assert not any(cache.isnan().any() for cache in engine.runner.kv_caches)
        assert engine.answer(shared)[:2] == clean[:2]
        assert new_reports() == []


def check_ids_that_the_sampler_indexes_by(engine):
    clean = engine.answer(prompt(5, 0))
    for kind in ("bad_word", "allowed_id", "stop_id", "sampler"):
        name = f"fault-{kind}-{VOCAB + 7}"
        prompts = {"bystander": prompt(5, 0), name: prompt(6, kind)}
        answers = engine.run(prompts, sampling={name: {"logprobs": 1}})
        assert answers["bystander"][:2] == clean[:2]
        site = "sampled_ids" if kind == "sampler" else "penalty_ids"
        expected = set() if kind == "bad_word" else {(site, VOCAB + 7, name)}
        assert {(r.site, r.value, r.request_id) for r in new_reports()} == expected
        assert expected or answers[name].finish_reason == "length"


def check_drills(engine):
    """Several in one batch, and each is healed."""
    clean = engine.answer(prompt(5, 0), max_tokens=2)
    for first in range(0, len(FAULT_SITES), 3):
        sites = FAULT_SITES[first : first + 3]
        names = [drill_request_id(site, "x") for site in sites]
        answers = engine.run(dict.fromkeys(names, prompt(5, 0)), 2)
        assert [answers[name][:2] for name in names] == [clean[:2]] * len(names), answers
        assert {(r.site, r.drill) for r in new_reports()} == {(site, True) for site in sites}
    assert engine.rank.status().drills_healed == len(FAULT_SITES)
