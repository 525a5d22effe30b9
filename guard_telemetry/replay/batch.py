"""The requests that wait and those that decode, each with running totals.

Decoding adds one token to every request, so the batch counts passes and a request's length follows
from that count. Any number of passes then costs the same as one, whatever the size of the batch.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from guard_telemetry.replay.cache import Node
from guard_telemetry.replay.records import Request, Work

# Admission sets no more than this aside for one request's output.
MAX_RESERVED_TOKENS = 4096


@dataclass(slots=True, eq=False)
class Job:
    """A request in an engine. While it is in the batch, the two lengths are as when it joined."""

    request: Request
    node: Node  # the end of its locked path in the cache
    tokens: int  # prompt and output so far
    tokens_left: int
    first_key: Hashable  # of its first block, in the cache
    computed_tokens: int = 0
    last_token_s: float | None = None
    joined_at_pass: int = 0


class Queue:
    def __init__(self, prompts_are_computed: bool) -> None:
        self.jobs: deque[Job] = deque()
        self._prompts_are_computed = prompts_are_computed
        self._totals = [0] * len(Work._fields)

    def add(self, job: Job) -> None:
        self.jobs.append(job)
        self._count(job, 1)

    def take(self) -> Job:
        job = self.jobs.popleft()
        self._count(job, -1)
        return job

    def work(self) -> Work:
        return Work._make(self._totals)

    def _count(self, job: Job, sign: int) -> None:
        is_decode = self._prompts_are_computed or job.last_token_s is not None
        requests, tokens = (3, 4) if is_decode else (0, 1)  # places in Work
        self._totals[requests] += sign
        self._totals[tokens] += sign * job.tokens


class Batch:
    def __init__(self, block_tokens: int) -> None:
        self.jobs: dict[int, Job] = {}
        self.context_tokens = 0
        self._block_tokens = block_tokens
        self._passes = 0
        self._tokens_left = 0
        self._endings: list[tuple[int, int]] = []  # a heap of (last pass, request id)
        self._long: set[Job] = set()  # those that joined with more left than is ever reserved
        # How many jobs open a new block at each pass, modulo the block size.
        self._openings = [0] * block_tokens

    def add(self, job: Job) -> None:
        job.joined_at_pass = self._passes
        self.jobs[job.request.id] = job
        heapq.heappush(self._endings, (self._passes + job.tokens_left, job.request.id))
        if job.tokens_left > MAX_RESERVED_TOKENS:
            self._long.add(job)
        self._count(job, 1)

    def advance(self, passes: int) -> list[Job]:
        """Decode for up to `passes_to_next_ending` passes, and remove the jobs that end."""
        self._passes += passes
        self.context_tokens += passes * len(self.jobs)
        self._tokens_left -= passes * len(self.jobs)
        ended = []
        while self._endings and self._endings[0][0] == self._passes:
            ended.append(self._remove(heapq.heappop(self._endings)[1]))
        return ended

    def retract(self) -> Job:
        """Remove the job that loses least: the fewest output tokens, then the longest prompt."""

        def loss(job: Job) -> tuple[int, int]:
            prompt = job.request.input_tokens
            return job.tokens - job.joined_at_pass - prompt, -prompt

        victim = min(self.jobs.values(), key=loss).request.id
        self._endings = sorted(ending for ending in self._endings if ending[1] != victim)
        return self._remove(victim)

    def passes_to_next_ending(self) -> int:
        return self._endings[0][0] - self._passes

    def blocks_opened(self, passes: int) -> int:
        """The blocks that the next `passes` passes need."""
        rounds, rest = divmod(passes, self._block_tokens)
        first = self._passes % self._block_tokens
        blocks = rounds * len(self.jobs) + sum(self._openings[first : first + rest])
        if first + rest > self._block_tokens:
            blocks += sum(self._openings[: first + rest - self._block_tokens])
        return blocks

    def tokens_to_reserve(self) -> int:
        tokens = self._tokens_left
        for job in self._long:
            left = job.tokens_left - (self._passes - job.joined_at_pass)
            tokens -= max(0, left - MAX_RESERVED_TOKENS)
        return tokens

    def _remove(self, request_id: int) -> Job:
        job = self.jobs.pop(request_id)
        self._long.discard(job)
        decoded = self._passes - job.joined_at_pass
        job.tokens += decoded
        job.computed_tokens += decoded
        job.tokens_left -= decoded
        self._count(job, -1)
        return job

    def _count(self, job: Job, sign: int) -> None:
        self.context_tokens += sign * job.tokens
        self._tokens_left += sign * job.tokens_left
        self._openings[(self._passes - job.computed_tokens) % self._block_tokens] += sign
