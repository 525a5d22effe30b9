"""Seeded batches, with every feature of a launch and corrupt entries at every site."""

import dataclasses
import itertools
import random

import torch

from guard_telemetry import sites
from guard_telemetry.device.launch import WHOLE_ROW, Ids, KvGroup, Launch, Rows

MAX_ROWS, MAX_TOKENS = 6, 4096
VOCABULARY, POSITIONS, BLOCKS, SLOTS = 1000, 300, 50, 800
HELD_STRIDE = MAX_ROWS + 1
DRILL = sites.DRILL_VALUE
SPARE = 3  # entries past those in use, which may be corrupt and must stay so


class Case:
    """One step: its `launches`, the `sites` that are on, and whether it has a `drill`.

    `tensors` is all the memory behind the launches.
    """

    def __init__(self, seed, device="cpu"):
        self._rng = rng = random.Random(seed)
        self._device = device
        self._odds = rng.choice([0, 0.03, 0.2, 0.5])
        self.tensors = []
        rows = self._rows()
        self.drill = rng.random() < 0.3
        self.sites = sites.ALL_SITES if rng.random() < 0.7 else rng.randrange(sites.ALL_SITES)
        draft, pad_slot = rng.random() < 0.15, rng.choice([-1, -1, 0])
        ids, positions = self._maybe(self._ids, rows), self._maybe(self._entries, rows, POSITIONS)
        groups = [self._group(rows, n) for n in range(rng.choice([0, 1, 1, 2, 3]))]
        common = {
            "seq_lens": self._lengths(rows, positions),
            "table_rows": self._maybe(self._table_rows, rows),
            "held": self._tensor([rng.choice([0, 1, 2, 8, 999]) for _ in range(3 * HELD_STRIDE)]),
            "pad_row": rng.choice([-1, 0, 0]),
            "pad_slot": pad_slot,
            "draft": draft,
        }
        early = {"exact_lengths": rng.random() < 0.5, **common}
        late = self._sampling(rows)
        self.launches = [Launch(rows, ids, positions, POSITIONS, groups, **early, **late)]
        if groups and rng.random() < 0.3:
            self.launches[0].slots = self._entries(rows, SLOTS)
        elif rng.random() < 0.3:  # as an engine does it: before it computes slots, and after
            first = [dataclasses.replace(group, slots=None) for group in groups]
            second = [KvGroup(slots=g.slots, slot_high=g.slot_high) for g in groups]
            self.launches = [
                Launch(rows, None, positions, POSITIONS, first, **early),
                Launch(rows, ids, groups=second, **common, **late),
            ]

    def _lengths(self, rows, positions):
        rng = self._rng
        lengths = [rng.choice([0, 1, 4, 5, 16, 17, 30, 2100, -3, DRILL]) for _ in range(rows.count)]
        if positions is not None and not positions.is_meta:
            for row in range(rows.count):
                if (tokens := tokens_of(rows, row)) and rng.random() < 0.7:
                    lengths[row] = int(positions[tokens[-1]]) % POSITIONS + 1
        return self._tensor(lengths)

    def _sampling(self, rows):
        rng, parts = self._rng, {}
        if rng.random() < 0.4:
            ends = list(itertools.accumulate(rng.choice([0, 1, 1, 4]) for _ in range(rows.count)))
            several = rng.random() < 0.5
            count = max(0, (ends[-1] if several else rows.count) + rng.choice([0, 0, 1, -1]))
            parts["logits_indices"] = self._values(count, rows.tokens + 2)
            parts["logit_ends"] = self._tensor(ends) if several else None
        if rng.random() < 0.3:
            width = rng.choice([1, 7, 7, 520])
            ids = self._values((rows.count + 1) * width, VOCABULARY).view(-1, width)
            parts |= {"penalty_ids": ids, "penalty_pad": VOCABULARY}
        return parts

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
        odd += [DRILL] * 3 + [2**32 + 1] * (bits > 32)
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

    def _group(self, rows, number):
        rng = self._rng
        return KvGroup(
            *(self._maybe(self._table), BLOCKS, rng.choice([1, 4, 16, 400])),
            *(self._maybe(self._entries, rows, SLOTS), SLOTS),
            lookahead=rng.choice([0, 0, 3, WHOLE_ROW]),
            held_at=rng.choice([None, number * HELD_STRIDE]),
            gathered=rng.random() < 0.3,
            spans=rng.random() < 0.5,
            site=rng.choice([sites.BLOCK_TABLE] * 4 + [sites.PENALTY_IDS]),
        )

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


def tokens_of(rows, row):
    if rows.starts is None:
        length = rows.width if rows.used is None else min(int(rows.used[row]), rows.width)
        begin, end = row * rows.width, row * rows.width + length
    else:
        begin, end = [*rows.starts.tolist(), rows.tokens][row : row + 2]
    return range(begin, min(end, rows.tokens))
