"""What a batch's launches must do, one entry at a time in plain Python."""

from collections import defaultdict

from guard_telemetry import sites
from guard_telemetry.device.launch import PLACEHOLDER_ID
from guard_telemetry.device.workspace import STEPS_KEPT
from guard_telemetry.violations import DRAFT_ROW, NO_ROW
from tests.device.batch_cases import Case, tokens_of
from tests.device.check_oracle import witness_of


def assert_batch_matches_oracle(seed, checker, step=41):
    """Give the slots that were hit."""
    expected, actual = Case(seed), Case(seed, checker.counters.device)
    oracle = Oracle(expected.sites, expected.drill)
    for launch in expected.launches:
        oracle.run(launch)
    for launch in actual.launches:
        checker.check(launch, step, actual.sites, actual.drill)

    assert [t.tolist() for t in actual.tensors] == [t.tolist() for t in expected.tensors]
    for slot in range(sites.OTHER + 1):
        count, witness, seen_step = witness_of(checker.counters, slot)
        assert count == len(oracle.offenders.get(slot, ()))
        assert not count or (witness in oracle.offenders[slot] and seen_step == step)
    assert checker.counters.step_word.item() == step
    assert checker.flagged(step) == oracle.flagged
    assert checker.flagged(step + STEPS_KEPT) == {}
    return set(oracle.offenders)


class Oracle:
    def __init__(self, on, drill):
        self.offenders = defaultdict(list)  # slot: [(index, value, row, low, last)]
        self.flagged = defaultdict(int)  # row: a bit for each slot
        self._on, self._drill = on, drill
        self._voided = set()

    def run(self, launch):
        self._launch, self._slots = launch, [group.slots for group in launch.groups]
        if launch.slots is not None:
            self._slots[0] = launch.slots
        self._shuffled = self._check_starts(launch.rows)
        for row in range(launch.rows.count):
            self._row, self._lost, self._tokens = row, False, tokens_of(launch.rows, row)
            self._table_row = row if launch.table_rows is None else int(launch.table_rows[row])
            if launch.ids is not None:
                self._check_ids(launch.ids)
            if launch.positions is not None:
                self._check_positions_and_length(launch.positions)
            for group, slots in zip(launch.groups, self._slots, strict=True):
                void = group.table is not None and not self._lost and self._check_table(group)
                if slots is not None:
                    self._check_slots(slots, group.slot_high, void or self._lost or self._shuffled)
            if launch.logits_indices is not None and self._tokens:
                self._check_logits_indices(launch.logits_indices, launch.logit_ends)
            if (ids := launch.penalty_ids) is not None:
                pad, width = launch.penalty_pad, ids.shape[1]
                for at in range(row * width, (row + 1) * width):
                    self._repair(sites.PENALTY_IDS, ids.view(-1), at, 0, pad, pad)

    def _check_starts(self, rows):
        if rows.starts is None or self._launch.draft or not self._on >> sites.SEQ_LENS & 1:
            return False
        starts, low, last = rows.starts[: rows.count + 1].tolist(), 0, 0
        for index, start in enumerate(starts):
            if not low <= start <= last:
                self.offenders[sites.SEQ_LENS].append((index, start, NO_ROW, low, last))
                self.flagged[NO_ROW] |= 1 << sites.SEQ_LENS
                for row in range(len(starts)):
                    rows.starts[row] = row * rows.tokens // rows.count
                return True
            low, last = start, rows.tokens
        return False

    def _is_padding(self, at):
        launch, slots = self._launch, self._slots and self._slots[0]
        return launch.draft and hasattr(slots, "shape") and slots[at] == launch.pad_slot

    def _check_ids(self, ids):
        for at in self._tokens:
            value = int(ids.tensor[at])
            is_meant = (
                (ids.placeholders and value == PLACEHOLDER_ID and at != self._tokens[0])
                or (ids.exempt_from is not None and value >= ids.exempt_from)
                or (ids.is_id is not None and not ids.is_id[at])
            )
            if not is_meant:
                self._repair(ids.site, ids.tensor, at, 0, ids.high - 1, 0, self._is_padding(at))

    def _check_positions_and_length(self, positions):
        launch, moved = self._launch, False
        for at in self._tokens:
            last, quiet = launch.position_high - 1, self._is_padding(at)
            if self._repair(sites.POSITIONS, positions, at, 0, last, 0, quiet):
                self._voided.add(at)
                moved |= not quiet
        if self._shuffled:
            self._voided.update(self._tokens)
            if launch.exact_lengths:
                launch.seq_lens[self._row] = max(launch.seq_lens[self._row], len(self._tokens))
        if self._shuffled or not launch.exact_lengths or not self._tokens:
            return
        exact = (int(positions[self._tokens[-1]]) + 1 + 2**63) % 2**64 - 2**63
        rooms = [2**63 - 1 if moved else exact]
        for group in launch.groups:
            if group.spans and group.table is not None:
                held, columns = self._held(group), group.table.shape[1]
                rooms.append(
                    min(columns if held is None else held, columns) * group.tokens_per_column
                )
        low, last = len(self._tokens) if moved else exact, min(rooms)
        if self._repair(sites.SEQ_LENS, launch.seq_lens, self._row, low, last, min(low, last)):
            self._voided.update(self._tokens)

    def _held(self, group):
        if group.held_at is not None and 0 <= self._table_row < len(group.table):
            return int(self._launch.held[group.held_at + self._table_row])

    def _check_table(self, group):
        launch, row = self._launch, self._row
        height, columns = group.table.shape
        own = row if group.gathered else self._table_row
        if not 0 <= own < height:
            if launch.pad_row >= 0 and self._on >> group.site & 1:
                launch.table_rows[row] = own
                self._lost = self._repair(
                    group.site, launch.table_rows, row, 0, height - 1, launch.pad_row
                )
            return False
        tokens, repaired = max(0, int(launch.seq_lens[row])) + group.lookahead, False
        for column in range(columns):
            if column * group.tokens_per_column < tokens or column < (self._held(group) or 0):
                place, index = (own, column), own * columns + column
                last = group.block_high - 1
                repaired |= self._repair(group.site, group.table, place, 0, last, 0, index=index)
        return repaired

    def _check_slots(self, slots, high, void):
        pad = self._launch.pad_slot
        for at in self._tokens:
            if void or at in self._voided:
                slots[at] = pad
            else:
                self._repair(sites.SLOT_MAPPING, slots, at, pad, high - 1, pad)

    def _check_logits_indices(self, indices, ends):
        row, first, last = self._row, self._tokens[0], self._tokens[-1]
        begin, end = (row, row + 1) if ends is None else [0, *ends.tolist()][row : row + 2]
        end = min(end, len(indices))
        for at in range(begin, end):
            own = max(last - (end - 1 - at), first)
            self._repair(sites.LOGITS_INDICES, indices, at, first, last, own)

    def _repair(self, site, tensor, place, low, last, fill, quiet=False, index=None):
        launch, row, value = self._launch, self._row, int(tensor[place])
        if low <= value <= last or not self._on >> site & 1:
            return False
        bits = 8 * tensor.element_size()
        tensor[place] = (fill + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        if quiet:
            return True
        slot = site + sites.DRILL_OFFSET * (self._drill and value == sites.DRILL_VALUE)
        owner = DRAFT_ROW if launch.draft else row
        self.offenders[slot].append((place if index is None else index, value, owner, low, last))
        if not launch.draft:
            self.flagged[row] |= 1 << slot
        return True
