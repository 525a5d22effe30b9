"""The Triton kernel that checks a whole batch in one launch, with one program per request.

Tensors are passed as addresses, with the lowest bit set for int64 and 0 for an absent one. That
leaves one variant for every engine, dtype and combination of sites. Each part gives a bit for
every slot that it counted into.
"""

# mypy: allow-untyped-defs, allow-untyped-decorators, allow-incomplete-defs

import triton
import triton.language as tl

from guard_telemetry import sites, violations
from guard_telemetry.device.arguments import INT64_MAX
from guard_telemetry.device.counters import TALLY_WORD
from guard_telemetry.device.kernel import (
    FLAGS_WORD,
    STEP_WORD,
    flag,
    record,
    unspecialized,
    wide,
    words_at,
)
from guard_telemetry.device.launch import MAX_GROUPS, PLACEHOLDER_ID

BLOCK_TOKENS = MAX_GROUPS  # the groups are looked at in one block, too
# The bits of `switches` above those of the sites.
DRILL, DRAFT, PLACEHOLDERS, EXACT_LENGTHS = (sites.ALL_SITES + 1 << n for n in range(4))
GROUP_WORDS = 13

_POSITIONS = tl.constexpr(sites.POSITIONS)
_SLOT_MAPPING = tl.constexpr(sites.SLOT_MAPPING)
_BLOCK_TABLE = tl.constexpr(sites.BLOCK_TABLE)
_SEQ_LENS = tl.constexpr(sites.SEQ_LENS)
_LOGITS_INDICES = tl.constexpr(sites.LOGITS_INDICES)
_PENALTY_IDS = tl.constexpr(sites.PENALTY_IDS)
_DRILL_OFFSET = tl.constexpr(sites.DRILL_OFFSET)
_DRILL_VALUE = tl.constexpr(sites.DRILL_VALUE)
_DRAFT_ROW = tl.constexpr(violations.DRAFT_ROW)
_PLACEHOLDER_ID = tl.constexpr(PLACEHOLDER_ID)
_NO_ROW = tl.constexpr(violations.NO_ROW)
_TALLY_WORD = tl.constexpr(TALLY_WORD)
_INT64_MAX = tl.constexpr(INT64_MAX)
_DRILL, _DRAFT = tl.constexpr(DRILL), tl.constexpr(DRAFT)
_PLACEHOLDERS, _EXACT_LENGTHS = tl.constexpr(PLACEHOLDERS), tl.constexpr(EXACT_LENGTHS)
_GROUP_WORDS = tl.constexpr(GROUP_WORDS)
# A group's words, as batch_launcher.py writes them.
_TABLE, _HEIGHT, _COLUMNS, _STRIDE, _PER_COLUMN, _BLOCK_HIGH = map(tl.constexpr, range(6))
_LOOKAHEAD, _HELD_AT, _GATHERED, _SPANS, _SITE, _SLOTS, _SLOT_HIGH = map(tl.constexpr, range(6, 13))


@triton.jit
def load(address, index, mask):
    if address & 1 != 0:
        values = tl.load(words_at(address - 1) + index, mask=mask, other=0)
    else:
        narrow = tl.load(wide(address).to(tl.pointer_type(tl.int32)) + index, mask=mask, other=0)
        values = narrow.to(tl.int64)
    return values


@triton.jit
def _fill(address, index, value, mask):
    if address & 1 != 0:
        tl.store(words_at(address - 1) + index, value, mask=mask)
    else:
        tl.store(wide(address).to(tl.pointer_type(tl.int32)) + index, value.to(tl.int32), mask=mask)


@triton.jit
def _entry(address, index, present, default):
    return tl.where(present, load(address, index, present), default)


@triton.jit
def _is_on(switches, site):
    return (switches >> site) & 1 != 0


@triton.jit
def _count(report, site, bad, indices, values, low, last):
    counters, switches, step, owner = report
    hits = wide(0)
    if tl.sum(bad.to(tl.int32)) > 0:
        drilled = (values == _DRILL_VALUE) & (switches & _DRILL != 0)
        for is_drill in range(1 + (switches & _DRILL != 0).to(tl.int32)):
            slot = wide(site) + is_drill * _DRILL_OFFSET
            part = bad & (drilled == (is_drill != 0))
            counted = record(counters, slot, part, indices, values, low, last, step, owner)
            hits |= (counted > 0).to(tl.int64) << slot
    return hits


@triton.jit
def _check_range(report, site, address, begin, end, last, fill, shift, BLOCK: tl.constexpr):
    """Entries `begin` to `end` must lie in 0 to `last`. Their reported index is `shift` less."""
    hits = wide(0)
    for first in range(begin, end, BLOCK):
        at = first + tl.arange(0, BLOCK).to(tl.int64)
        values = load(address, at, at < end)
        bad = (at < end) & ((values < 0) | (values > last))
        hits |= _count(report, site, bad, at - shift, values, 0, last)
        _fill(address, at, wide(fill), bad)
    return hits


@triton.jit
def _is_padding(padded_slots, pad_slot, at, live):
    return (padded_slots != 0) & (load(padded_slots, at, live & (padded_slots != 0)) == pad_slot)


@triton.jit
def _check_starts(counters, flags, step, starts, entries, tokens, BLOCK: tl.constexpr):
    """Say whether the rows' starts are out of order. If so, the tokens are divided evenly.

    Every program reads them all, so all agree. Only the last to arrive may then write.
    """
    first_bad = wide(entries)
    for first in range(wide(0), wide(entries), BLOCK):
        at = first + tl.arange(0, BLOCK).to(tl.int64)
        values, low = (
            load(starts, at, at < entries),
            load(starts, at - 1, (at < entries) & (at > 0)),
        )
        bad = (at < entries) & ((values < low) | (values > tl.where(at > 0, wide(tokens), 0)))
        first_bad = tl.minimum(first_bad, tl.min(tl.where(bad, at, entries)))
    if first_bad < entries:  # noqa: SIM102
        if tl.atomic_add(counters + _TALLY_WORD, 1) + 1 == tl.num_programs(0):
            tl.store(counters + _TALLY_WORD, wide(0))
            index = first_bad + tl.zeros((1,), tl.int64)
            value, least = (
                load(starts, index, index >= 0),
                load(starts, first_bad - 1, first_bad > 0),
            )
            last = tl.where(first_bad > 0, wide(tokens), 0)
            record(counters, _SEQ_LENS, index >= 0, index, value, least, last, step, _NO_ROW)
            flag(flags, _NO_ROW, step, wide(1) << _SEQ_LENS)
            for first in range(wide(0), wide(entries), BLOCK):
                at = first + tl.arange(0, BLOCK).to(tl.int64)
                _fill(starts, at, at * tokens // tl.num_programs(0), at < entries)
    return first_bad < entries


@unspecialized
def batch_kernel(
    flags: tl.int64,
    step: tl.int64,
    step_switches: tl.int64,
    tokens: tl.int64,
    counters: tl.int64,
    voided: tl.int64,
    layout_switches: tl.int64,
    starts: tl.int64,
    start_count: tl.int64,
    width: tl.int64,
    used: tl.int64,
    ids: tl.int64,
    id_site: tl.int64,
    id_high: tl.int64,
    exempt_from: tl.int64,
    is_id: tl.int64,
    positions: tl.int64,
    position_high: tl.int64,
    description: tl.int64,
    group_count: tl.int64,
    first_slots: tl.int64,
    seq_lens: tl.int64,
    table_rows: tl.int64,
    held: tl.int64,
    logits_indices: tl.int64,
    logit_count: tl.int64,
    logit_ends: tl.int64,
    penalty_ids: tl.int64,
    penalty_width: tl.int64,
    penalty_pad: tl.int64,
    pad_row: tl.int64,
    pad_slot: tl.int64,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    lanes = tl.arange(0, BLOCK).to(tl.int64)
    zero, only = wide(0), lanes == 0
    switches = wide(step_switches) | layout_switches
    draft = switches & _DRAFT != 0
    report = (words_at(counters), switches, wide(step), tl.where(draft, _DRAFT_ROW, row))
    if (row == 0) & (step != 0):
        tl.store(words_at(counters) + STEP_WORD, wide(step))
        tl.store(words_at(counters) + FLAGS_WORD, wide(flags))

    # Clipped, so that a corrupt length cannot send the guard itself out of bounds.
    begin = tl.maximum(_entry(starts, row, starts != 0, row * width), 0)
    length = tl.minimum(_entry(used, row, used != 0, wide(width)), width)
    end = _entry(starts, row + 1, row + 1 < start_count, wide(tokens))
    end = tl.minimum(tl.where(starts != 0, end, begin + length), tokens)
    is_shuffled = zero != 0  # then no token is known to be this row's, and none may write KV
    if (starts != 0) & ~draft & _is_on(switches, _SEQ_LENS):
        entries = tl.minimum(wide(start_count), tl.num_programs(0) + 1)
        is_shuffled = _check_starts(words_at(counters), flags, step, starts, entries, tokens, BLOCK)
    if is_shuffled:
        begin, end = row * tokens // tl.num_programs(0), (row + 1) * tokens // tl.num_programs(0)
    padded_slots = tl.where(draft, wide(first_slots), zero)

    hits = zero
    if (ids != 0) & _is_on(switches, id_site):
        for first in range(begin, end, BLOCK):
            at = first + lanes
            live = at < end
            if is_id != 0:
                live &= tl.load(wide(is_id).to(tl.pointer_type(tl.int8)) + at, live, other=0) != 0
            values = load(ids, at, live)
            meant = (switches & _PLACEHOLDERS != 0) & (values == _PLACEHOLDER_ID) & (at > begin)
            meant |= (exempt_from != 0) & (values >= exempt_from)
            bad = live & ((values < 0) | (values >= id_high)) & ~meant
            counts = bad & ~_is_padding(padded_slots, pad_slot, at, bad)
            hits |= _count(report, id_site, counts, at, values, 0, id_high - 1)
            _fill(ids, at, zero, bad)

    position_hits = zero
    if positions != 0:
        for first in range(begin, end, BLOCK):
            at = first + lanes
            values = load(positions, at, at < end)
            bad = (at < end) & ((values < 0) | (values >= position_high))
            bad &= _is_on(switches, _POSITIONS)
            counts = bad & ~_is_padding(padded_slots, pad_slot, at, bad)
            position_hits |= _count(report, _POSITIONS, counts, at, values, 0, position_high - 1)
            _fill(positions, at, zero, bad)
            tl.store(words_at(voided) + at, tl.where(bad | is_shuffled, wide(step), -1), at < end)
        tl.debug_barrier()  # other threads of this program may read those
    hits |= position_hits

    # All groups at once: `held` can lie in host memory, where each read is slow.
    table_row = _entry(table_rows, row, table_rows != 0, row)
    is_group = lanes < group_count
    groups = words_at(description) + lanes * _GROUP_WORDS
    held_at = tl.load(groups + _HELD_AT, is_group, other=-1)
    is_held = (held_at >= 0) & (table_row >= 0)
    is_held &= table_row < tl.load(groups + _HEIGHT, is_group, other=0)
    held_columns = load(held, held_at + table_row, is_held)

    seq_len = _entry(seq_lens, row, seq_lens != 0, zero)
    is_exact = (switches & _EXACT_LENGTHS != 0) & (positions != 0) & (seq_lens != 0)
    if is_exact & is_shuffled:  # attention would look before the first token of a shorter one
        seq_len = tl.maximum(seq_len, end - begin)
        _fill(seq_lens, row + lanes, seq_len, only)
    elif is_exact & (end > begin) & _is_on(switches, _SEQ_LENS):
        room = tl.load(groups + _COLUMNS, is_group, other=0)
        room = tl.where(is_held, tl.minimum(held_columns, room), room)
        room *= tl.load(groups + _PER_COLUMN, is_group, other=0)
        spans = tl.load(groups + _SPANS, is_group, other=0) != 0
        longest = tl.min(tl.where(spans, room, _INT64_MAX))
        shortest = end - begin
        if position_hits == 0:  # a repaired position says nothing of the length
            shortest = load(positions, end - 1, end > begin) + 1
            longest = tl.minimum(shortest, longest)
        wrong = only & ((seq_len < shortest) | (seq_len > longest))
        found = _count(report, _SEQ_LENS, wrong, row + lanes, seq_len + lanes, shortest, longest)
        if found != 0:
            seq_len = tl.minimum(shortest, longest)
            _fill(seq_lens, row + lanes, seq_len, only)
            for first in range(begin, end, BLOCK):
                tl.store(words_at(voided) + first + lanes, wide(step), mask=first + lanes < end)
            tl.debug_barrier()
        hits |= found

    row_hits = zero  # once this request's entry of table_rows is repaired
    for group in range(zero, wide(group_count)):
        words = words_at(description) + group * _GROUP_WORDS
        table, site = tl.load(words + _TABLE), tl.load(words + _SITE)
        table_hits = zero
        if (table != 0) & (row_hits == 0) & _is_on(switches, site):
            height, columns = tl.load(words + _HEIGHT), tl.load(words + _COLUMNS)
            is_indirect = (tl.load(words + _GATHERED) == 0) & (table_rows != 0)
            own = tl.where(is_indirect, table_row, row)
            lost = (own < 0) | (own >= height)
            if lost & is_indirect & (pad_row >= 0):
                row_hits = _count(report, site, only, row + lanes, own + lanes, 0, height - 1)
                _fill(table_rows, row + lanes, wide(pad_row), only)
            per_column = tl.load(words + _PER_COLUMN)
            reach = tl.minimum(tl.maximum(seq_len, 0), columns * per_column)
            reach = (reach + tl.load(words + _LOOKAHEAD) + per_column - 1) // per_column
            if held != 0:
                reach = tl.maximum(reach, tl.sum(tl.where(lanes == group, held_columns, 0)))
            reach = tl.where(lost, 0, tl.minimum(reach, columns))
            start = tl.where(lost, 0, own) * tl.load(words + _STRIDE)
            last, shift = tl.load(words + _BLOCK_HIGH) - 1, start - own * columns
            table_hits = _check_range(
                report, site, table, start, start + reach, last, 0, shift, BLOCK
            )
        hits |= table_hits

        slots = tl.where(group == 0, wide(first_slots), tl.load(words + _SLOTS))
        if slots != 0:
            last = tl.load(words + _SLOT_HIGH) - 1
            for first in range(begin, end, BLOCK):
                at = first + lanes
                live = at < end
                void = tl.load(words_at(voided) + at, mask=live, other=-1) == step
                void |= ((table_hits | row_hits) != 0) | is_shuffled
                values = load(slots, at, live)
                bad = live & ~void & ((values < pad_slot) | (values > last))
                bad &= _is_on(switches, _SLOT_MAPPING)
                hits |= _count(report, _SLOT_MAPPING, bad, at, values, pad_slot, last)
                _fill(slots, at, wide(pad_slot), bad | (live & void))

    if (logits_indices != 0) & (end > begin) & _is_on(switches, _LOGITS_INDICES):
        first_own = _entry(logit_ends, row - 1, (logit_ends != 0) & (row > 0), row)
        past_own = tl.minimum(_entry(logit_ends, row, logit_ends != 0, row + 1), logit_count)
        for first in range(tl.maximum(first_own, 0), past_own, BLOCK):
            at = first + lanes
            values = load(logits_indices, at, at < past_own)
            bad = (at < past_own) & ((values < begin) | (values >= end))
            hits |= _count(report, _LOGITS_INDICES, bad, at, values, begin, end - 1)
            _fill(logits_indices, at, tl.maximum(end - past_own + at, begin), bad)

    if (penalty_ids != 0) & _is_on(switches, _PENALTY_IDS):
        start, pad = row * penalty_width, wide(penalty_pad)
        hits |= _check_range(
            report, _PENALTY_IDS, penalty_ids, start, start + penalty_width, pad, pad, 0, BLOCK
        )

    if ((hits | row_hits) != 0) & ~draft:
        flag(flags, row, step, hits | row_hits)
