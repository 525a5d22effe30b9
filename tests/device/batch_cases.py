"""Seeded batches, with every feature of a launch and corrupt entries at every site."""

import itertools
import random

import torch

from guard_telemetry import sites
from guard_telemetry.device.batch import NO_DRILL, Ids, KvGroup, Launch, Rows

MAX_ROWS, MAX_TOKENS = 6, 4096
VOCABULARY, POSITIONS, BLOCKS, SLOTS = 1000, 300, 50, 800
SPARE = 3  # entries past those in use, which may be corrupt and must stay so


class Case:
    """One step: its `launches` and its `drill_row`. `tensors` is all the memory behind them."""

    def __init__(self, seed, device="cpu"):
        self._rng = rng = random.Random(seed)
        self._device = device
        self._odds = rng.choice([0, 0.03, 0.2, 0.5])
        self.tensors = []
        rows = self._rows()
        self.drill_row = rng.randrange(rows.count) if rng.random() < 0.25 else NO_DRILL
        draft, pad_slot = rng.random() < 0.15, rng.choice([-1, -1, 0])
        ids, positions = self._maybe(self._ids, rows), self._maybe(self._entries, rows, POSITIONS)
        groups = [self._group(rows) for _ in range(rng.choice([0, 1, 1, 2, 3]))]
        lengths = [rng.choice([0, 1, 4, 5, 16, 17, 30, 2100, -3]) for _ in range(rows.count)]
        tables = {
            "seq_lens": self._tensor(lengths),
            "table_rows": self._maybe(self._table_rows, rows),
            "pad_row": rng.choice([-1, 0, 0]),
        }
        common = {"pad_slot": pad_slot, "draft": draft, **tables}
        self.launches = [Launch(rows, ids, positions, POSITIONS, groups, **common)]
        if rng.random() < 0.3:  # as an engine does it: before it computes slots, and after
            first = [KvGroup(g.table, g.block_high, g.tokens_per_column) for g in groups]
            second = [KvGroup(slots=g.slots, slot_high=g.slot_high) for g in groups]
            self.launches = [
                Launch(rows, None, positions, POSITIONS, first, **common),
                Launch(rows, ids, groups=second, **common),
            ]

    def _maybe(self, make, *arguments):
        return make(*arguments) if self._rng.random() < 0.75 else None

    def _tensor(self, values, dtype=None):
        """At any alignment, between two entries that nothing may touch."""
        dtype = dtype or self._rng.choice([torch.int32, torch.int64])
        lead = self._rng.randint(1, 3)
        whole = torch.tensor([-9] * lead + values + [-9], dtype=dtype, device=self._device)
        self.tensors.append(whole)
        return whole[lead:-1]

    def _values(self, count, high):
        rng = self._rng
        dtype, bits = rng.choice([(torch.int32, 31), (torch.int64, 63)])
        odd = [-1, -1, -2, 0, high - 1, high, high + 1, high + 500, -(2**bits), 2**bits - 1]
        odd += [2**32 + 1] * (bits > 32)
        values = [
            rng.choice(odd) if rng.random() < self._odds else rng.randrange(1, high)
            for _ in range(count)
        ]
        return self._tensor(values, dtype)

    def _entries(self, rows, high):
        return self._values(rows.tokens + SPARE, high)

    def _rows(self):
        rng = self._rng
        count = rng.randint(1, MAX_ROWS - 1)
        if rng.random() < 0.35:
            width = rng.choice([1, 1, 4, 4, 4, 520])
            used = self._maybe(self._tensor, [rng.randint(-1, width + 1) for _ in range(count)])
            return Rows(count, count * width - rng.randrange(width), width=width, used=used)
        lengths = [rng.choice([0, 1, 1, 1, 2, 5, 5, 9] * 3 + [512, 513]) for _ in range(count)]
        starts = [0, *itertools.accumulate(lengths)]
        tokens = max(0, starts[-1] + rng.choice([0, 0, 2, -1]))  # padded, or cut short
        ends = rng.choice([[], starts[-1:], [starts[-1], 0, 0]])  # stale entries may follow
        return Rows(count, tokens, self._tensor(starts[:-1] + ends))

    def _ids(self, rows):
        rng = self._rng
        ids = Ids(self._entries(rows, VOCABULARY), VOCABULARY, placeholders=rng.random() < 0.5)
        ids.site = rng.choice([sites.TOKEN_IDS, sites.SAMPLED_IDS])
        ids.exempt_from = rng.choice([None, None, VOCABULARY, VOCABULARY + 100])
        if rng.random() < 0.3:
            ids.is_id = self._tensor([rng.random() < 0.7 for _ in range(rows.tokens)], torch.bool)
        return ids

    def _group(self, rows):
        slots = self._maybe(self._entries, rows, SLOTS)
        return KvGroup(self._maybe(self._table), BLOCKS, self._rng.choice([1, 4, 16]), slots, SLOTS)

    def _table(self):
        rng = self._rng
        height, columns = MAX_ROWS + rng.randint(0, 1), rng.choice([1, 3, 8] * 5 + [520])
        stride = columns + rng.choice([0, 2])
        return self._values(height * stride, BLOCKS).view(height, stride)[:, :columns]

    def _table_rows(self, rows):
        rng = self._rng
        picked = rng.sample(range(1, MAX_ROWS), rows.count)
        if rng.random() < 2 * self._odds:
            picked[rng.randrange(rows.count)] = rng.choice([-1, MAX_ROWS, MAX_ROWS + 1, 2**31 - 1])
        return self._tensor(picked)
