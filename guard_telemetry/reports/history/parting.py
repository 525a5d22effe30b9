"""Lays the rings of an engine's ranks side by side, and finds the first step where they part."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from guard_telemetry.reports.history.ring import PHASES, Slot

_VERBS = {"ended": "ended it", "running": "stayed in it", "failed": "raised in it"}


def find_parting(
    rings: Mapping[int, Sequence[Slot]], functions: Mapping[int, str | None]
) -> tuple[int, str] | None:
    """The first step that the ranks did not all run alike and end, and what each did in it.

    `functions` has the one that each rank is in, which tells apart those that are in one step.
    """
    if len(rings) < 2:
        return None
    by_sequence = {rank: {slot.sequence: slot for slot in ring} for rank, ring in rings.items()}
    oldest_shared = max((ring[0].sequence for ring in rings.values() if ring), default=1)
    latest = max((ring[-1].sequence for ring in rings.values() if ring), default=0)
    for sequence in range(oldest_shared, latest + 1):
        slots = {rank: ring.get(sequence) for rank, ring in by_sequence.items()}
        begun = [slot for slot in slots.values() if slot]
        differ = len({(slot.phase, slot.tokens, slot.ids) for slot in begun}) > 1
        all_ended = all(slot and slot.state == "ended" for slot in slots.values())
        if begun and (differ or not all_ended):
            return begun[0].step, _in_words(slots, functions, differ)
    return None


def _in_words(
    slots: Mapping[int, Slot | None], functions: Mapping[int, str | None], with_batch: bool
) -> str:
    alike: dict[tuple[str, bytes], list[str]] = {}
    for rank, slot in slots.items():
        words = _VERBS[slot.state] if slot else "never began it"
        if slot and slot.state == "running" and functions.get(rank):
            words += f", in {functions[rank]}()"
        if slot and with_batch:
            words += f" ({PHASES[slot.phase]}, requests={slot.request_count}, tokens={slot.tokens})"
        alike.setdefault((words, slot.ids if slot else b""), []).append(str(rank))
    groups = (
        f"rank{'s' if len(ranks) > 1 else ''} {', '.join(ranks)} {words}"
        for (words, _), ranks in alike.items()
    )
    return ("their batches differ: " if with_batch else "") + "; ".join(groups)
