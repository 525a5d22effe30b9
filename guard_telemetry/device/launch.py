"""An engine's batch as the guards see it: what one launch checks, and against which bounds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from guard_telemetry.device.arguments import INT64_MAX
from guard_telemetry.sites import BLOCK_TABLE, ENGINE_SITES, TOKEN_IDS

PLACEHOLDER_ID = -1
MAX_GROUPS = 512
WHOLE_ROW = 2**40  # as a lookahead
# Far below any real logit, yet finite in every dtype and at any temperature.
REPAIRED_LOGIT = -1e4


@dataclass(slots=True)
class Rows:
    """How `tokens` tokens divide among `count` requests.

    Row r begins at `starts[r]` and ends where the next begins. With no `starts`, each row is
    `width` long, and only its first `used[r]` entries mean anything if `used` is given.
    Starts must rise from 0 to at most `tokens`. If not, that is a hit at `seq_lens` which names no
    row: the tokens are divided evenly, and none keeps its slot.
    """

    count: int
    tokens: int
    starts: torch.Tensor | None = None
    width: int = 1
    used: torch.Tensor | None = None

    @classmethod
    def of_draft(cls, tokens: int, width: int = 512) -> Rows:
        """A draft's hit names no request, so its rows only share the work among programs."""
        return cls(-(-tokens // width), tokens, width=width)


@dataclass(slots=True)
class Ids:
    """Token ids. Legal: `0 <= id < high`, and what the engine puts there on purpose."""

    tensor: torch.Tensor
    high: int
    site: int = TOKEN_IDS
    placeholders: bool = False  # -1 stands for a missing draft, after a row's first token
    exempt_from: int | None = None  # multimodal sentinels begin here
    is_id: torch.Tensor | None = None  # false where the row holds an embedding, not an id


@dataclass(frozen=True, slots=True)
class KvGroup:
    """One KV cache group: its table of blocks by request, and its slot for each token.

    A request's row is checked as far as its length and the lookahead reach, and as far as the
    blocks that it holds. With another `site`, the table is any list of ids by request.
    """

    table: torch.Tensor | None = None
    block_high: int = 0
    tokens_per_column: int = 1
    slots: torch.Tensor | None = None
    slot_high: int = INT64_MAX
    lookahead: int = 0  # tokens
    held_at: int | None = None  # where its counts of blocks begin in the launch's `held`
    gathered: bool = False  # its rows are in the batch's order, whatever `table_rows` says
    spans: bool = False  # it has a column for every token, so no request can be longer than it
    site: int = BLOCK_TABLE


class KvLayout:
    """The groups of a launch. Keep it between steps: it is validated and described only once."""

    def __init__(self, groups: Sequence[KvGroup] = ()) -> None:
        self.groups = tuple(groups)
        self.facts: Any = None  # the checker's
        self.description: torch.Tensor | None = None  # the kernel's

    def __iter__(self) -> Iterator[KvGroup]:
        return iter(self.groups)


NO_GROUPS = KvLayout()


@dataclass(slots=True)
class Launch:
    """All that one launch checks. Tensors are int32 or int64, and dense along their last axis.

    Ids and positions are repaired to 0, blocks to the null block 0, and slots to `pad_slot`.
    A token whose position was repaired in this step gets `pad_slot` too, and so does every token
    of a row whose length or table was repaired: their slots may belong to another request.
    """

    rows: Rows
    ids: Ids | None = None
    positions: torch.Tensor | None = None
    position_high: int = 0
    groups: KvLayout | Sequence[KvGroup] = NO_GROUPS
    seq_lens: torch.Tensor | None = None  # tokens per request
    table_rows: torch.Tensor | None = None  # each request's row in the tables, if not its own
    held: torch.Tensor | None = None  # blocks per request, by group and then by table row
    # Each length must be its row's last position plus one, and fit every table that spans.
    exact_lengths: bool = False
    slots: torch.Tensor | None = None  # the first group's, where the engine makes them anew
    logits_indices: torch.Tensor | None = None  # the tokens that requests sample from
    logit_ends: torch.Tensor | None = None  # where each request's end, if it may have several
    penalty_ids: torch.Tensor | None = None  # a row for each request
    penalty_pad: int = 0  # the greatest legal one, which a bad one becomes
    pad_row: int = -1  # what a bad entry of table_rows becomes; -1 leaves it, and skips the row
    pad_slot: int = -1  # also the least legal slot
    # A wrong draft is rejected later, so it flags no request. A draft token that has no slot in
    # the first group is padding, which is repaired and not counted.
    draft: bool = False

    def tensor_at(self, site: str) -> torch.Tensor | None:
        """The tensor of one entry a token, a request or a logit that is checked at `site`."""
        if self.ids is not None and ENGINE_SITES[self.ids.site] == site:
            return self.ids.tensor
        slots = (self.slots, *(group.slots for group in self.groups))
        return {
            "positions": self.positions,
            "slot_mapping": next((each for each in slots if each is not None), None),
            "seq_lens": self.seq_lens if self.exact_lengths else None,
            "logits_indices": self.logits_indices,
        }.get(site)


@dataclass(slots=True)
class Logits:
    """A model's raw logits. Legal: a row with a finite value, and with no NaN and no +inf.

    In any other row, the offending values become `REPAIRED_LOGIT`. The row counts as one hit,
    whose index is the first offending token and whose value is how many there were.
    """

    tensor: torch.Tensor
    count: int  # of requests
    ends: torch.Tensor | None = None  # where each request's rows end, if it may have several
    # Not 0 for a request whose client sent embeddings. Its hit counts at that site instead.
    has_embeddings: torch.Tensor | None = None
