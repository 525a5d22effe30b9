"""Runs one scenario on a real vLLM in this process, where a test controls each step's batch."""

import collections
import logging
import random
import sys
from unittest import mock

import torch
from vllm import LLM, PoolingParams, SamplingParams
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

import guard_telemetry as gt
from guard_telemetry.config import Mode, Settings
from guard_telemetry.device.batch import BatchChecker
from guard_telemetry.runtime import guard
from guard_telemetry.sites import ENGINE_SITES
from guard_test_plugins import tiny_models, vllm_faults
from guard_test_plugins.tiny_models import HIDDEN, POSITIONS, VOCAB

BAD = 2**30
Answer = collections.namedtuple("Answer", "tokens finish_reason cached_tokens")


class Engine:
    def __init__(self, model, **options):
        defaults = {
            "dtype": "float32",
            "enforce_eager": True,
            "skip_tokenizer_init": True,
            "max_model_len": POSITIONS,
            "max_num_seqs": 4,
            "block_size": 32,
            "kv_cache_memory_bytes": 10_000_000,
        }
        self.llm = LLM(model, **defaults | options)
        core = self.llm.llm_engine.engine_core.engine_core
        self.scheduler = core.scheduler
        self.worker = core.model_executor.driver_worker.worker
        self.runner = self.worker.model_runner

    def run(self, prompts, max_tokens=4, **options):
        """{request id: prompt} are all queued before the first step."""
        engine, answers = self.llm.llm_engine, {}
        params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True)
        for request_id, prompt in prompts.items():
            prompt = {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt
            engine.add_request(request_id, prompt, params.clone(), **options)
        while engine.has_unfinished_requests() or self.scheduler.has_requests():
            for output in engine.step():
                choice = output.outputs[0]
                answers[output.request_id] = Answer(
                    list(choice.token_ids), choice.finish_reason, output.num_cached_tokens
                )
        return answers

    def answer(self, prompt, **options):
        return self.run({"one": prompt}, **options)["one"]


def prompt(length, seed):
    return random.Random(seed).choices(range(3, VOCAB), k=length)


def new_reports(seen=[]):  # noqa: B006
    assert gt.drain()
    reports = gt.recent_violations()[len(seen) :]
    seen += reports
    return reports


def assert_no_false_alarm():
    assert new_reports() == []
    assert gt.stats().steps_seen > 0


def check_every_site(engine):
    ends = guard.settings.mode is Mode.ABORT
    bystander = prompt(9, "bystander")
    clean = engine.answer(bystander)
    for site in ENGINE_SITES:
        for suffix, phase in (("", "prefill"), ("-decode", "decode")):
            name = f"fault-{site}-{BAD}{suffix}"
            answers = engine.run({"first": bystander, name: prompt(7, name)})
            assert answers["first"].tokens == clean.tokens, name
            assert answers[name].finish_reason == ("error" if ends else "length"), name
            seen = {(r.site, r.value, r.phase, r.request_id) for r in new_reports()}
            assert seen == {(site, BAD, phase, name)}, (name, seen)


def check_two_offenders_of_one_token(engine):
    names = [f"a-fault-token_ids-{BAD}", "clean", f"b-fault-sampled_ids-{VOCAB}"]
    answers = engine.run({name: prompt(5, name) for name in names}, max_tokens=1)
    assert len({report.step for report in new_reports()}) == 1
    if guard.settings.mode is Mode.ABORT:
        assert [answers[name].finish_reason for name in names] == ["error", "length", "error"]
        assert [len(answers[name].tokens) for name in names] == [0, 1, 0]


def check_the_prefix_cache(engine):
    """The second request finds the first one's blocks in the cache before they are written."""
    shared, faulty = prompt(100, "shared"), f"fault-token_ids-{BAD}"
    clean = engine.answer(shared, max_tokens=8)
    assert engine.answer(shared).cached_tokens > 0
    for sharers in ({}, {"sharer": shared}):
        assert engine.llm.reset_prefix_cache()
        answers = engine.run({faulty: shared, **sharers}, max_tokens=8)
        assert answers[faulty].tokens != clean.tokens
        for name in sharers:
            assert answers[name][:2] == clean[:2], (answers, clean)
        later = engine.answer(shared, max_tokens=8)
        assert later.tokens == clean.tokens
        assert sharers or later.cached_tokens == 0

    # Blocks that it fills long after the repair are as wrong as the first.
    start = prompt(20, "start")
    wrong = engine.run({faulty: start}, max_tokens=16)[faulty].tokens
    assert engine.answer(start + wrong + [5], max_tokens=1).cached_tokens == 0
    assert {report.site for report in new_reports()} == {"token_ids"}


def check_launches_per_step(engine):
    launches = collections.Counter()
    check = BatchChecker.check

    def count(self, launch, step, *args):
        launches[step] += not launch.draft
        check(self, launch, step, *args)

    with mock.patch.object(BatchChecker, "check", count):
        engine.answer(prompt(5, "launches"))
    assert max(launches.values()) == 3


def scheduling():
    """Chunked prefill, prefix caching, preemption and asynchronous scheduling."""
    engine = Engine(tiny_models.llama(), max_num_batched_tokens=128, num_gpu_blocks_override=10)
    assert type(engine.scheduler).__name__ == "AsyncScheduler"
    with mock.patch.object(
        engine.scheduler, "_preempt_request", wraps=engine.scheduler._preempt_request
    ) as preempt:
        engine.run({f"r{n}": prompt(62, n) for n in range(4)} | {"long": prompt(200, 9)}, 8)
    assert preempt.called
    engine.answer(prompt(POSITIONS - 3, "to the end"), max_tokens=3)
    assert_no_false_alarm()
    check_every_site(engine)
    check_two_offenders_of_one_token(engine)
    check_the_prefix_cache(engine)
    check_launches_per_step(engine)
    check_the_worker_signals(engine)
    check_a_failing_hook(engine)
    check_a_vllm_that_cannot_be_guarded(engine)


def check_the_worker_signals(engine):
    from vllm.v1.core.sched.output import SchedulerOutput

    worker, open_steps = engine.worker, []
    marks = guard.activity.read()
    worker.execute_model(SchedulerOutput.make_empty())
    assert guard.activity.read() == marks, "an empty step must not wake the reader"

    def note(*_, **__):
        open_steps.append(guard.activity.open_steps)

    with mock.patch.object(engine.runner, "_dummy_run", note):
        worker.execute_dummy_batch()
    with mock.patch.object(engine.runner, "sample_tokens", note):
        worker.sample_tokens(None)
    assert open_steps == [1, 1]

    worker.sleep(level=1)
    worker.wake_up(tags=["weights"])
    assert not gt.drain(), "the reader stays suspended while part of the memory sleeps"
    worker.wake_up(tags=["kv_cache"])
    assert gt.drain()


class Warnings(logging.Handler):
    def __enter__(self):
        self.lines = []
        logging.getLogger("guard_telemetry").addHandler(self)
        return self.lines

    def __exit__(self, *_):
        logging.getLogger("guard_telemetry").removeHandler(self)

    def emit(self, record):
        if record.levelno >= logging.WARNING:
            self.lines.append(record.getMessage())


def check_a_failing_hook(engine):
    clean = engine.answer(prompt(5, "hook"))
    with Warnings() as lines, mock.patch.object(BatchChecker, "check", side_effect=OSError("bug")):
        assert engine.answer(prompt(5, "hook")).tokens == clean.tokens
    for site in ENGINE_SITES:
        assert any(f"site not active rank=0 site={site} " in line for line in lines), lines


def check_a_vllm_that_cannot_be_guarded(engine):
    from guard_telemetry.engines.vllm import seams
    from guard_telemetry.engines.vllm.worker import GuardedWorker

    worker = engine.worker
    with mock.patch.object(type(worker), "shutdown"):
        worker.shutdown()
    assert gt.stats().state == "stopped"

    def start(**settings):
        GuardedWorker(worker, Settings(**settings))
        try:
            with Warnings() as lines:
                worker.compile_or_warm_up_model()
        finally:
            del worker.compile_or_warm_up_model
        assert gt.stats().state == "stopped"
        assert "execute_model" not in vars(worker)
        return lines

    sampler = "_sample" if hasattr(engine.runner, "_sample") else "sample"
    with (
        mock.patch.object(type(worker), "compile_or_warm_up_model"),
        mock.patch.object(type(engine.runner), sampler, None),
    ):
        [warning] = start()
        assert f"NOT guarding this engine: this vLLM has no GPUModelRunner.{sampler}()" in warning
        try:
            start(require=True)
        except gt.GuardError as error:
            assert "VLLM_E2_GUARD_REQUIRE=1" in str(error)
        else:
            raise AssertionError("it started unguarded")
        with mock.patch.object(seams, "FORK_READER", "vllm.v1.worker.worker_base"):
            [warning] = start()
        assert "no second reader" in warning


def ngram():
    config = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    engine = Engine(tiny_models.llama(), speculative_config=config | {"prompt_lookup_min": 1})
    drafted = []
    vllm_faults.after(
        type(engine.scheduler),
        "schedule",
        lambda _, output, *__: drafted.extend(output.scheduled_spec_decode_tokens),
    )
    engine.run({"drafts": list(range(3, 240)), "none": prompt(3, 0)}, max_tokens=19)
    assert drafted
    assert_no_false_alarm()
    check_every_site(engine)
    check_two_offenders_of_one_token(engine)
    check_the_prefix_cache(engine)


def drafter(method):
    target = tiny_models.llama()
    model = tiny_models.eagle() if method == "eagle" else target
    config = {"method": method, "model": model, "num_speculative_tokens": 3}
    engine = Engine(target, speculative_config=config)
    engine.run({"short": prompt(5, 0), "to the end": prompt(POSITIONS - 6, 1)}, max_tokens=6)
    assert_no_false_alarm()
    check_launches_per_step(engine)

    clean = engine.answer(prompt(5, 0))
    proposer = getattr(engine.runner, "speculator", None) or engine.runner.drafter
    hook = "_run_model" if hasattr(proposer, "_run_model") else "_get_slot_mapping"
    buffers, guarded = getattr(proposer, "input_buffers", proposer), getattr(proposer, hook)
    # Draft padding, a multimodal sentinel, and a position past the drafter's RoPE table.
    for site, value in (("token_ids", -1), ("token_ids", 1_000_000), ("positions", POSITIONS)):

        def corrupt(*args, site=site, value=value, **kwargs):
            given = args if torch.is_tensor(args[0]) else (buffers.input_ids, buffers.positions)
            given[site == "positions"][0] = value
            return guarded(*args, **kwargs)

        with mock.patch.object(proposer, hook, corrupt):
            answer = engine.answer(prompt(5, 0))
        assert answer[:2] == clean[:2], "a repaired draft is only a wrong guess"
        seen = {(r.site, r.value, r.phase, r.request_id) for r in new_reports()}
        assert seen == {(site, value, "draft", "one")}, seen


def groups_lora_and_embeddings():
    from vllm.lora.request import LoRARequest

    model = tiny_models.sliding_and_full_attention()
    engine = Engine(model, enable_lora=True, max_lora_rank=8, enable_prompt_embeds=True)
    assert len(engine.runner.kv_cache_config.kv_cache_groups) == 2
    engine.run({"slides": prompt(120, 0), "short": prompt(4, 1)}, max_tokens=12)
    engine.answer(prompt(4, 1), lora_request=LoRARequest("a", 1, tiny_models.lora()))
    assert engine.llm.llm_engine.list_loras() == {1}
    engine.run({"embedded": {"prompt_embeds": torch.randn(40, HIDDEN)}, "ids": prompt(9, 2)})
    assert_no_false_alarm()
    check_every_site(engine)


def pooling():
    engine = Engine(
        "sentence-transformers/all-MiniLM-L6-v2", runner="pooling", skip_tokenizer_init=False
    )
    engine.llm.embed([{"prompt_token_ids": prompt(n, n)} for n in (3, 40, 200)])
    assert_no_false_alarm()
    core = engine.llm.llm_engine
    name = f"fault-token_ids-{BAD}"
    core.add_request(name, {"prompt_token_ids": prompt(5, 0)}, PoolingParams(task="embed"))
    sent = []
    vllm_faults.after(
        engine.scheduler, "update_from_output", lambda _, out, *__: sent.extend(out.values())
    )
    while not (outputs := core.step()):
        assert core.has_unfinished_requests()
    [ended] = outputs
    assert ended.finished
    assert ended.outputs.data.numel() == 0
    # As it crosses from the engine to a server's front end.
    arrived = MsgpackDecoder(type(sent[0])).decode(MsgpackEncoder().encode(sent[0]))
    assert arrived.outputs[0].pooling_output.numel() == 0
    assert [(r.site, r.request_id) for r in new_reports()] == [("token_ids", name)]


def multimodal():
    """Audio placeholders, an encoder, and a cross-attention KV group."""
    engine = Engine(
        "openai/whisper-tiny",
        skip_tokenizer_init=False,
        kv_cache_memory_bytes=10**8,
        max_num_batched_tokens=2048,
    )
    audio = {"audio": (torch.zeros(16_000).numpy(), 16_000)}
    engine.answer({"prompt": "<|startoftranscript|>", "multi_modal_data": audio})
    assert_no_false_alarm()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("scenario passed")
