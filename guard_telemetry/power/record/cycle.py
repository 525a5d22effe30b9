"""The whole experiment against a server: idle, load, idle, with the GPUs recorded throughout."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from guard_telemetry.errors import InputError
from guard_telemetry.inputs.client import Client, Completion, ServerError
from guard_telemetry.power.record.recording import RecordingWriter
from guard_telemetry.power.record.sampler import Progress, Recorder, steady_s, ticks
from guard_telemetry.power.sample import Sample

_PROGRESS_S = 0.25
_ALIVE_CHECK_S = 5.0


@dataclass(frozen=True)
class Plan:
    model: str
    prompt: str
    max_tokens: int
    concurrency: int
    before_s: float
    load_s: float
    after_s: float
    interval_s: float


def run_cycle(
    client: Client,
    plan: Plan,
    sample: Callable[[], list[Sample]],
    writer: RecordingWriter,
    progress: Progress,
) -> None:
    """The last rows hold the server's figures, or else the phase `failed`."""
    load = _Load(client, plan)
    try:
        with Recorder(sample, writer, plan.interval_s, phase="baseline") as recorder:
            _idle("idle before", plan.before_s, client, recorder, progress)
            recorder.phase = "load"
            for done_s in load.run():
                recorder.check()
                progress("load", min(done_s, plan.load_s), plan.load_s, recorder.latest)
            recorder.phase = "recovery"
            _idle("idle after", plan.after_s, client, recorder, progress)
        # Taken first, so that the request which proves the server alive is no part of the log.
        unix_s, now_s, last = time.time(), steady_s(), sample()
        workload = load.figures() | {"first_token_after_idle_s": load.request().first_token_s}
        rounded = {name: value and round(value, 4) for name, value in workload.items()}
        writer.write(unix_s, last, steady_s=now_s, phase="recovery", workload=rounded)
    except BaseException as error:
        load.stop.set()
        with contextlib.suppress(InputError):  # a full disk may be the very error being raised
            writer.write(time.time(), sample(), steady_s=steady_s(), phase="failed")
        if isinstance(error, ServerError):
            raise InputError(f"the cycle failed ({writer.path} has its start): {error}") from error
        raise


def _idle(
    step: str, length_s: float, client: Client, recorder: Recorder, progress: Progress
) -> None:
    checked_s = 0.0
    for done_s in ticks(_PROGRESS_S, length_s):
        recorder.check()
        progress(step, min(done_s, length_s), length_s, recorder.latest)
        if done_s - checked_s >= _ALIVE_CHECK_S:
            checked_s = done_s
            try:
                client.get("/v1/models")  # unlike some health checks, this runs nothing on a GPU
            except ServerError as error:
                if error.status not in (404, 405):
                    raise


class _Load:
    def __init__(self, client: Client, plan: Plan) -> None:
        self.stop = threading.Event()
        self._client, self._plan = client, plan
        self._numbers = itertools.count(1)
        self._use_chat = False
        self._completions: list[Completion] = []
        self._errors: list[Exception] = []
        self._start_s = self._end_s = 0.0

    def request(self) -> Completion:
        # A different first word each time, so that no request is served from the prefix cache.
        plan, prompt = self._plan, f"{next(self._numbers)}. {self._plan.prompt}"
        if not self._use_chat:
            try:
                return self._client.complete(plan.model, prompt, plan.max_tokens)
            except ServerError as error:
                if error.status not in (404, 405):
                    raise
                self._use_chat = True
        return self._client.complete(plan.model, prompt, plan.max_tokens, chat=True)

    def run(self) -> Iterator[float]:
        """Keep the server busy, yielding the seconds done, until the last request is answered."""
        self._start_s = time.monotonic()
        workers = [
            threading.Thread(target=self._work, name="powerlog-load", daemon=True)
            for _ in range(self._plan.concurrency)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            while worker.is_alive() and not self._errors:
                yield time.monotonic() - self._start_s
                worker.join(_PROGRESS_S)
        self._end_s = time.monotonic()
        if self._errors:
            raise self._errors[0]

    def figures(self) -> dict[str, float | None]:
        counts = [completion.tokens for completion in self._completions]
        waits_s = sorted(completion.first_token_s for completion in self._completions)
        return {
            "requests": len(counts),
            "output_tokens": None if None in counts else sum(filter(None, counts)),
            "load_s": self._end_s - self._start_s,
            "first_token_s": statistics.median(waits_s),
            "first_token_p95_s": waits_s[int(0.95 * len(waits_s))],
        }

    def _work(self) -> None:
        try:
            self._completions.append(self.request())
            while time.monotonic() - self._start_s < self._plan.load_s and not self.stop.is_set():
                self._completions.append(self.request())
        except Exception as error:
            self._errors.append(error)
