"""A full batch that decodes for ever, guarded with the four launches of a real engine."""

from __future__ import annotations

import contextlib

import torch

from guard_telemetry import sites
from guard_telemetry.demo.model import BLOCK_TOKENS, Decoder
from guard_telemetry.device.batch import BatchChecker
from guard_telemetry.device.launch import Ids, KvGroup, KvLayout, Launch, Logits, Rows
from guard_telemetry.runtime import guard
from guard_telemetry.violations import NO_STEP

WARM_UP_STEPS = 3
PAD_SLOT = 0  # in the block that is nobody's


class Engine:
    """On a GPU a step is one CUDA graph, checks included. A full request starts over."""

    def __init__(self, decoder: Decoder, guarded: bool) -> None:
        self.decoder, self.steps = decoder, 0
        shape, device = decoder.shape, decoder.head.weight.device
        count = shape.requests
        self.token_ids = torch.arange(1, count + 1, device=device)
        self.seq_lens = torch.ones_like(self.token_ids)
        self.positions, self.slots, self.sampled_ids = (
            torch.zeros_like(self.token_ids) for _ in range(3)
        )
        # Blocks go to the requests in turn, so no request's are adjacent.
        blocks = torch.arange(1, shape.blocks, dtype=torch.int32, device=device)
        self.table = blocks.view(shape.columns, count).T.contiguous()

        rows = Rows(count, tokens=count)
        tables = KvLayout([KvGroup(self.table, shape.blocks, BLOCK_TOKENS, spans=True)])
        slots = KvLayout([KvGroup(slots=self.slots, slot_high=shape.blocks * BLOCK_TOKENS)])
        ids = Ids(self.token_ids, shape.vocabulary)
        self.launches = (
            Launch(
                rows,
                ids,
                self.positions,
                shape.max_tokens,
                tables,
                self.seq_lens,
                exact_lengths=True,
            ),
            Launch(
                rows,
                groups=slots,
                logits_indices=torch.arange(count, device=device),
                pad_slot=PAD_SLOT,
            ),
            Launch(rows, Ids(self.sampled_ids, shape.vocabulary, sites.SAMPLED_IDS)),
        )
        self.checker = BatchChecker(guard.counters_on(device), count, count) if guarded else None
        self._graph = self._capture() if device.type == "cuda" else None

    def step(self) -> list[int]:
        """Decode one token of each request, and wait for them."""
        with guard.activity.step() if self.checker else contextlib.nullcontext():
            if self._graph is None:
                self._advance(guard.activity.steps)
            else:
                self._graph.replay()
        self.steps += 1
        return self.sampled_ids.tolist()

    @torch.inference_mode()
    def _advance(self, step: int) -> None:
        inputs, slots, sampled = self.launches
        self._check(inputs, step)
        block = self.table.gather(1, self.positions[:, None] // BLOCK_TOKENS)[:, 0]
        self.slots.copy_(block * BLOCK_TOKENS + self.positions % BLOCK_TOKENS)
        self._check(slots, step)
        logits = self.decoder(self.token_ids, self.positions, self.slots, self.table, self.seq_lens)
        if self.checker:
            self.checker.check_logits(Logits(logits, len(logits)), step)
        self.sampled_ids.copy_(logits.argmax(dim=1))
        self._check(sampled, step)
        self.token_ids.copy_(self.sampled_ids)
        self.positions.copy_(self.seq_lens % self.decoder.shape.max_tokens)
        self.seq_lens.copy_(self.positions + 1)

    def _check(self, launch: Launch, step: int) -> None:
        if self.checker:
            self.checker.check(launch, step)

    def _capture(self) -> torch.cuda.CUDAGraph:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with guard.suspended() if self.checker else contextlib.nullcontext():
            with torch.cuda.stream(stream):
                for _ in range(WARM_UP_STEPS):
                    self._advance(NO_STEP)
            with torch.cuda.graph(graph, stream=stream):
                self._advance(NO_STEP)
        return graph
