"""What a batch's launches must do, one entry at a time in plain Python."""

from collections import defaultdict

from guard_telemetry import sites
from guard_telemetry.device.batch import PLACEHOLDER_ID
from guard_telemetry.violations import DRAFT_ROW
from tests.device.batch_cases import Case
from tests.device.check_oracle import witness_of


def assert_batch_matches_oracle(seed, checker, step=41):
    """Give the slots that were hit."""
    expected, actual = Case(seed), Case(seed, checker.counters.device)
    oracle = Oracle(expected.drill_row)
    for launch in expected.launches:
        oracle.run(launch)
    for launch in actual.launches:
        checker.check(launch, step, actual.drill_row)

    assert [t.tolist() for t in actual.tensors] == [t.tolist() for t in expected.tensors]
    for slot in range(sites.OTHER + 1):
        count, witness, seen_step = witness_of(checker.counters, slot)
        assert count == len(oracle.offenders.get(slot, ()))
        assert not count or (witness in oracle.offenders[slot] and seen_step == step)
    assert checker.counters.step_word.item() == step
    for sampled in (False, True):
        assert checker.flagged_rows(step, sampled) == sorted(oracle.flagged[sampled])
        assert checker.flagged_rows(step + checker.STEPS_KEPT, sampled) == []
    return set(oracle.offenders)


class Oracle:
    def __init__(self, drill_row):
        self.offenders = defaultdict(list)  # slot: [(index, value, row, low, last)]
        self.flagged = {False: set(), True: set()}
        self._drill_row = drill_row
        self._voided = set()

    def run(self, launch):
        self._launch = launch
        for row in range(launch.rows.count):
            self._row, self._lost = row, False
            tokens = tokens_of(launch.rows, row)
            if launch.ids is not None:
                self._check_ids(launch.ids, tokens)
            for at in tokens if launch.positions is not None else ():
                if self._repair(sites.POSITIONS, launch.positions, at, at, launch.position_high):
                    self._voided.add(at)
            for group in launch.groups:
                void = group.table is not None and not self._lost and self._check_table(group)
                for at in tokens if group.slots is not None else ():
                    pad = launch.pad_slot
                    if void or self._lost or at in self._voided:
                        group.slots[at] = pad
                    else:
                        self._repair(
                            sites.SLOT_MAPPING, group.slots, at, at, group.slot_high, pad, pad
                        )

    def _check_ids(self, ids, tokens):
        for at in tokens:
            value = int(ids.tensor[at])
            is_meant = (
                (ids.placeholders and value == PLACEHOLDER_ID and at != tokens[0])
                or (ids.exempt_from is not None and value >= ids.exempt_from)
                or (ids.is_id is not None and not ids.is_id[at])
            )
            if not is_meant:
                self._repair(ids.site, ids.tensor, at, at, ids.high)

    def _check_table(self, group):
        launch, row, site = self._launch, self._row, sites.BLOCK_TABLE
        height, columns = group.table.shape
        table_row = row if launch.table_rows is None else int(launch.table_rows[row])
        if not 0 <= table_row < height:
            if launch.pad_row >= 0:
                self._lost = self._repair(
                    site, launch.table_rows, row, row, height, 0, launch.pad_row
                )
            return False
        seq_len, repaired = int(launch.seq_lens[row]), False
        for column in range(columns):
            if column * group.tokens_per_column < seq_len:
                index = table_row * columns + column
                repaired |= self._repair(
                    site, group.table, (table_row, column), index, group.block_high
                )
        return repaired

    def _repair(self, site, tensor, place, index, high, low=0, fill=0):
        launch, row, value = self._launch, self._row, int(tensor[place])
        if low <= value < high:
            return False
        tensor[place] = fill
        slot = site + sites.DRILL_OFFSET * (row == self._drill_row)
        self.offenders[slot].append(
            (index, value, DRAFT_ROW if launch.draft else row, low, high - 1)
        )
        if not launch.draft:
            self.flagged[launch.ids is not None and launch.ids.site == sites.SAMPLED_IDS].add(row)
        return True


def tokens_of(rows, row):
    if rows.starts is None:
        length = rows.width if rows.used is None else min(int(rows.used[row]), rows.width)
        begin, end = row * rows.width, row * rows.width + length
    else:
        begin, end = [*rows.starts.tolist(), rows.tokens][row : row + 2]
    return range(begin, min(end, rows.tokens))
