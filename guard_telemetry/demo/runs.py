"""One run of the demo: rest, decode, meet a bad token id, go idle, and be judged by powerlog."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from guard_telemetry.config import Mode, Settings
from guard_telemetry.demo.cards import Card, Clock
from guard_telemetry.demo.engine import Engine
from guard_telemetry.demo.model import Decoder, build_decoder
from guard_telemetry.errors import InputError
from guard_telemetry.power.judge.verdict import DEFAULT_WITHIN_S, GpuVerdict, judge
from guard_telemetry.power.logs.reader import read_log
from guard_telemetry.power.record.recording import RecordingWriter
from guard_telemetry.power.record.sampler import ticks
from guard_telemetry.runtime import guard
from guard_telemetry.violations import Violation

GUARD_OFF, ALWAYS_POLL, IDLE_AWARE = READERS = ("guard-off", "always-poll", "idle-aware")
# On the card's clock.
BASELINE_S, LOAD_S, IDLE_S, SAMPLE_S = 4.0, 6.0, DEFAULT_WITHIN_S + 5, 0.25
BAD_INDEX, BAD_ID = 2, -1


@dataclass(frozen=True)
class Run:
    reader: str
    recording: Path
    steps: int
    load_polls: int
    idle_polls: int
    idle_skips: int
    violations: list[Violation]
    crash: str | None  # what the bad id did to an unguarded model
    power: GpuVerdict


def duration_s(card: Card) -> float:
    """Of one run, in real time."""
    return (card.settle_s + BASELINE_S + LOAD_S + IDLE_S) / card.speed


def new_run_folder(parent: Path) -> Path:
    """run-1, run-2 and so on: never one that exists."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            try:
                (folder := parent / f"run-{number}").mkdir()
                break
            except FileExistsError:
                continue
    except OSError as error:
        raise InputError(
            f"cannot make a folder in {str(parent)!r}: {error.strerror}; choose another with -o"
        ) from error
    return folder


def run_all(card: Card, folder: Path, announce: Callable[[int, str], None]) -> list[Run]:
    """One run with each of `READERS`, which `announce` is told with its place from 1 on."""
    torch.set_num_threads(1)  # on so small a model, more threads only wait for each other
    results = []
    try:
        decoder = build_decoder(card.device)
        for place, reader in enumerate(READERS, start=1):
            announce(place, reader)
            results.append(run_once(reader, decoder, card, folder))
    except torch.cuda.OutOfMemoryError as error:
        raise InputError(
            "the GPU has too little free memory; choose another with --gpu, or pass --simulate"
        ) from error
    return results


def reported_once(results: Sequence[Run]) -> bool:
    """Whether each guarded run reported the bad id, and nothing else."""
    guarded = [run for run in results if run.reader != GUARD_OFF]
    return all(sum(report.count for report in run.violations) == 1 for run in guarded)


def run_once(reader: str, decoder: Decoder, card: Card, folder: Path) -> Run:
    engine = Engine(decoder, guarded=reader != GUARD_OFF)
    Clock(card.speed).sleep(card.settle_s)
    clock, path = Clock(card.speed), folder / f"{reader}.csv"

    def decode(for_s: float) -> None:
        until_s = clock.now_s() + for_s
        engine.step()
        while clock.now_s() < until_s:
            engine.step()

    def record(phase: str, for_s: float, meanwhile: Callable[[float], None]) -> None:
        # The first tick is at once, where the phase before has just taken a sample.
        for _ in itertools.islice(ticks(SAMPLE_S, for_s, meanwhile, clock.now_s), 1, None):
            now_s, copies = clock.now_s(), engine.checker.counters.copies if engine.checker else 0
            samples = card.sample(now_s, engine.steps, copies)
            writer.write(clock.began_unix_s + now_s, samples, phase=phase)

    with RecordingWriter(path, label=reader, simulated=card.why_simulated is not None) as writer:
        record("baseline", BASELINE_S, clock.sleep)
        guard.start_reader(_settings(reader, card.speed))
        try:
            record("load", LOAD_S / 2, decode)
            crash = _meet_bad_id(engine)
            record("load", LOAD_S / 2, decode)
            load_polls = guard.stats().polls
            record("recovery", IDLE_S, clock.sleep)
            stats, violations = guard.stats(), guard.recent_violations()
        finally:
            guard.stop_reader()
    (power,) = judge(read_log(path)).gpus
    polls = (load_polls, stats.polls - load_polls)
    return Run(reader, path, engine.steps, *polls, stats.idle_skips, violations, crash, power)


def _settings(reader: str, speed: float) -> Settings:
    """The defaults, on the card's clock."""
    default = Settings()
    return Settings(
        mode=Mode.OFF if reader == GUARD_OFF else Mode.WARN,
        interval_s=default.interval_s / speed,
        idle_tail_s=math.inf if reader == ALWAYS_POLL else default.idle_tail_s / speed,
    )


def _meet_bad_id(engine: Engine) -> str | None:
    if engine.checker is None and engine.token_ids.is_cuda:
        return None  # a device-side assert would end the CUDA context, and the demo with it
    engine.token_ids[BAD_INDEX] = BAD_ID
    try:
        engine.step()
    except IndexError as error:
        engine.token_ids[BAD_INDEX] = 0  # in place of a restart
        return f"{type(error).__name__}: {error}"
    return None
