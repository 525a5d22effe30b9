"""Site names, and the slot that each one counts into on every device."""

from __future__ import annotations

from collections.abc import Container

# A hit at these is the client's own error: its request ends, and nobody else is affected or paged.
CLIENT_SITES = ("masks", "embeddings")
ENGINE_SITES = (
    *("token_ids", "positions", "slot_mapping", "block_table", "sampled_ids"),
    *("logits", "seq_lens", "logits_indices", "penalty_ids"),
    *CLIENT_SITES,
)
TOKEN_IDS, POSITIONS, SLOT_MAPPING, BLOCK_TABLE, SAMPLED_IDS = range(5)
LOGITS, SEQ_LENS, LOGITS_INDICES, PENALTY_IDS, MASKS, EMBEDDINGS = range(5, len(ENGINE_SITES))
DRAFT = "draft"  # the checks inside a drafter, which count at the sites above
ALL_SITES = 2 ** len(ENGINE_SITES) - 1  # a set of sites has a bit for each one's slot
DRILL_VALUE = -7777  # illegal at every site, and no engine's sentinel
# A drill counts this far past its site's slot, so it can never mask a real hit.
DRILL_OFFSET = len(ENGINE_SITES)
OTHER = 2 * DRILL_OFFSET
MAX_NAMES = 256
SLOT_COUNT = OTHER + 1 + MAX_NAMES


def site_bits(names: Container[str]) -> int:
    return sum(1 << slot for slot, name in enumerate(ENGINE_SITES) if name in names)


def site_names(bits: int) -> tuple[str, ...]:
    return tuple(name for slot, name in enumerate(ENGINE_SITES) if bits >> slot & 1)


class Sites:
    def __init__(self) -> None:
        self._names = [*ENGINE_SITES, *ENGINE_SITES, "other"]
        self._slots = {"other": OTHER} | {name: slot for slot, name in enumerate(ENGINE_SITES)}
        self._warned = False

    def slot(self, name: str) -> int:
        slot = self._slots.get(name)
        return self._add(name) if slot is None else slot

    def name(self, slot: int) -> str:
        return self._names[slot]

    @staticmethod
    def is_drill(slot: int) -> bool:
        return DRILL_OFFSET <= slot < OTHER

    def _add(self, name: str) -> int:
        if not isinstance(name, str):
            raise ValueError(f"a site's name must be a string, not {name!r}")
        if len(self._names) < SLOT_COUNT:
            # No lock: a thread that races this one finds the same first place for the same name.
            self._names.append(name)
            if (slot := self._names.index(name, OTHER)) < SLOT_COUNT:
                return self._slots.setdefault(name, slot)
        if not self._warned:
            from guard_telemetry.log import log  # so that reading the settings loads no logging

            self._warned = True
            log.warning(
                f"bounds-guard has no room for more than {MAX_NAMES} site names: later ones are "
                "still repaired, and counted under 'other'. Use fixed names.",
                first=name,
            )
        return OTHER
