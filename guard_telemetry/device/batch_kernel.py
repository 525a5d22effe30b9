"""The Triton kernel that checks a whole batch in one launch, with one program per request.

Tensors are passed as addresses, with the lowest bit set for int64 and 0 for an absent one. That
leaves one variant for every engine, dtype and combination of sites.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl

from guard_telemetry import sites, violations
from guard_telemetry.device.batch import PLACEHOLDER_ID, BatchChecker, Launch
from guard_telemetry.device.descriptions import GROUP_WORDS, Descriptions, address
from guard_telemetry.device.kernel import STEP_WORD, record, unspecialized, wide

BLOCK_TOKENS = 512

_POSITIONS = tl.constexpr(sites.POSITIONS)
_SLOT_MAPPING = tl.constexpr(sites.SLOT_MAPPING)
_BLOCK_TABLE = tl.constexpr(sites.BLOCK_TABLE)
_DRILL_OFFSET = tl.constexpr(sites.DRILL_OFFSET)
_DRAFT_ROW = tl.constexpr(violations.DRAFT_ROW)
_PLACEHOLDER_ID = tl.constexpr(PLACEHOLDER_ID)
_GROUP_WORDS = tl.constexpr(GROUP_WORDS)


@triton.jit
def _load(address, index, mask):
    if address & 1 != 0:
        values = tl.load((address - 1).to(tl.pointer_type(tl.int64)) + index, mask=mask, other=0)
    else:
        narrow = tl.load(address.to(tl.pointer_type(tl.int32)) + index, mask=mask, other=0)
        values = narrow.to(tl.int64)
    return values


@triton.jit
def _fill(address, index, value, mask):
    if address & 1 != 0:
        tl.store((address - 1).to(tl.pointer_type(tl.int64)) + index, value, mask=mask)
    else:
        tl.store(address.to(tl.pointer_type(tl.int32)) + index, value.to(tl.int32), mask=mask)


@triton.jit
def _entry(address, index, present, default):
    return tl.where(present, _load(wide(address), index, present), default)


@unspecialized
def batch_kernel(
    counters,
    flags,
    voided,
    flags_at: tl.int64,
    step: tl.int64,
    drill_row: tl.int64,
    tokens: tl.int64,
    starts: tl.int64,
    start_count: tl.int64,
    width: tl.int64,
    used: tl.int64,
    ids: tl.int64,
    id_site: tl.int64,
    id_high: tl.int64,
    placeholders: tl.int64,
    exempt_from: tl.int64,
    is_id: tl.int64,
    positions: tl.int64,
    position_high: tl.int64,
    descriptions,
    described_at: tl.int64,
    first_slots: tl.int64,
    group_count: tl.int64,
    seq_lens: tl.int64,
    table_rows: tl.int64,
    pad_row: tl.int64,
    pad_slot: tl.int64,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    zero = wide(0)
    draft = flags_at < 0
    owner = tl.where(draft, _DRAFT_ROW, row)
    shift = tl.where(row == drill_row, _DRILL_OFFSET, zero)
    if (row == 0) & (step != 0):
        tl.store(counters + STEP_WORD, wide(step))

    # Clipped, so that a corrupt length cannot send the guard itself out of bounds.
    begin = tl.maximum(_entry(starts, row, starts != 0, row * width), 0)
    length = tl.minimum(_entry(used, row, used != 0, wide(width)), width)
    end = _entry(starts, row + 1, row + 1 < start_count, wide(tokens))
    end = tl.minimum(tl.where(starts != 0, end, begin + length), tokens)

    hits = zero
    if ids != 0:
        for first in range(begin, end, BLOCK):
            at = first + lanes
            live = at < end
            if is_id != 0:
                live &= tl.load(wide(is_id).to(tl.pointer_type(tl.int8)) + at, live, other=0) != 0
            values = _load(wide(ids), at, live)
            meant = (placeholders != 0) & (values == _PLACEHOLDER_ID) & (at > begin)
            meant |= (exempt_from != 0) & (values >= exempt_from)
            bad = live & ((values < 0) | (values >= id_high)) & ~meant
            hits += record(counters, id_site + shift, bad, at, values, 0, id_high - 1, step, owner)
            _fill(wide(ids), at, zero, bad)

    if positions != 0:
        for first in range(begin, end, BLOCK):
            at = first + lanes
            values = _load(wide(positions), at, at < end)
            bad = (at < end) & ((values < 0) | (values >= position_high))
            last = position_high - 1
            hits += record(counters, _POSITIONS + shift, bad, at, values, 0, last, step, owner)
            _fill(wide(positions), at, zero, bad)
            tl.store(voided + at, tl.where(bad, wide(step), -1), mask=at < end)
        tl.debug_barrier()  # other threads of this program may read those

    table_row = _entry(table_rows, row, table_rows != 0, row)
    seq_len = _entry(seq_lens, row, seq_lens != 0, zero)
    row_hits = zero  # 1 once this request's entry of table_rows is repaired
    for group in range(zero, wide(group_count)):
        described = descriptions + described_at + group * _GROUP_WORDS
        table = tl.load(described)
        table_hits = zero
        if (table != 0) & (row_hits == 0):
            height, columns = tl.load(described + 1), tl.load(described + 2)
            lost = (table_row < 0) | (table_row >= height)
            if lost & (pad_row >= 0) & (table_rows != 0):
                only = lanes == 0
                site = _BLOCK_TABLE + shift
                at, values = row + lanes, table_row + lanes
                row_hits = record(counters, site, only, at, values, 0, height - 1, step, owner)
                _fill(wide(table_rows), at, wide(pad_row), only)
            per_column = tl.load(described + 4)
            in_use = tl.where(seq_len > 0, tl.minimum((seq_len - 1) // per_column + 1, columns), 0)
            in_use = tl.where(lost, 0, in_use)
            last = tl.load(described + 5) - 1
            for first in range(zero, in_use, BLOCK):
                column = first + lanes
                at = table_row * tl.load(described + 3) + column
                values = _load(table, at, column < in_use)
                bad = (column < in_use) & ((values < 0) | (values > last))
                index = table_row * columns + column
                site = _BLOCK_TABLE + shift
                table_hits += record(counters, site, bad, index, values, 0, last, step, owner)
                _fill(table, at, zero, bad)
        hits += table_hits

        if tl.load(described + 6) != 0:
            slots = first_slots + tl.load(described + 7)
            last = tl.load(described + 8) - 1
            for first in range(begin, end, BLOCK):
                at = first + lanes
                live = at < end
                void = tl.load(voided + at, mask=live, other=-1) == step
                void |= table_hits + row_hits > 0
                values = _load(slots, at, live)
                bad = live & ~void & ((values < pad_slot) | (values > last))
                site = _SLOT_MAPPING + shift
                hits += record(counters, site, bad, at, values, pad_slot, last, step, owner)
                _fill(slots, at, wide(pad_slot), bad | (live & void))

    if (hits + row_hits > 0) & (flags_at >= 0):
        tl.store(flags + flags_at + 1 + row, wide(step))
        tl.store(flags + flags_at, wide(step))


class BatchKernel:
    def __init__(self, checker: BatchChecker) -> None:
        self._counters = checker.counters
        self._buffers = (checker.counters.buffer, checker.flags, checker.voided)
        self._steps_kept, _, self._flag_words = checker.flags.shape
        self._descriptions = Descriptions(checker.counters)
        self._kernel = batch_kernel

    def run(self, launch: Launch, step: int, drill_row: int) -> None:
        rows, ids = launch.rows, launch.ids
        sampled = ids is not None and ids.site == sites.SAMPLED_IDS
        flags_at = (step % self._steps_kept * 2 + sampled) * self._flag_words
        with self._counters.made_current():
            compiled = self._kernel[rows.count, 1, 1](
                *self._buffers,
                -1 if launch.draft else flags_at,
                step,
                drill_row,
                rows.tokens,
                address(rows.starts),
                0 if rows.starts is None else rows.starts.numel(),
                rows.width,
                address(rows.used),
                *(
                    (0, 0, 0, 0, 0, 0)
                    if ids is None
                    else (
                        address(ids.tensor),
                        ids.site,
                        ids.high,
                        int(ids.placeholders),
                        ids.exempt_from or 0,
                        address(ids.is_id),
                    )
                ),
                address(launch.positions),
                launch.position_high,
                *self._descriptions.of(launch.groups),
                len(launch.groups),
                address(launch.seq_lens),
                address(launch.table_rows),
                launch.pad_row,
                launch.pad_slot,
                BLOCK_TOKENS,
            )
        if compiled is not None:  # launched directly, it skips Triton's search for a variant
            self._kernel = compiled
