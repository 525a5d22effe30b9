"""Which rows of an engine's table of checks its source has all the seams for."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from guard_telemetry.doctor.source import Source
from guard_telemetry.engines.checks import Engine, Part
from guard_telemetry.engines.seam import Seam
from guard_telemetry.engines.sglang.checks import SGLANG
from guard_telemetry.engines.vllm.checks import VLLM
from guard_telemetry.sites import ENGINE_SITES

ENGINES = (VLLM, SGLANG)


@dataclass(frozen=True)
class Survey:
    missing: dict[Part, list[str]]  # for each part that the release has
    losses: dict[Part, str]  # for each part that lacks a seam: what happens because of it
    sites: list[str]

    @property
    def is_complete(self) -> bool:
        return bool(self.sites) and not self.losses


def survey(engine: Engine, source: Source) -> Survey:
    def spellings(seam: Seam) -> list[Seam]:
        if (older := engine.older.get(seam.owner)) is None:
            return [seam]
        is_renamed = not older.methods and not older.fields
        return [seam, dataclasses.replace(seam, owner=older.owner) if is_renamed else older]

    def lacks(seams: Iterable[Seam]) -> list[str]:
        found = ([source.missing(each) for each in spellings(seam)] for seam in seams)
        return list(dict.fromkeys(name for names in found if all(names) for name in names[0]))

    def has(part: Part) -> bool:
        modules = (seam.owner.partition(":")[0] for seam in spellings(part.seams[0]))
        return any(map(source.file_of, modules))

    missing, losses = {}, {}
    working: set[str] = set()
    for part in (engine.core, *engine.parts):
        if part.optional and not has(part):
            continue
        missing[part] = lacks(part.all_seams())
        if lacks(part.seams):
            losses[part] = part.loss
            continue
        if lost := [row.name for row in part.checks if lacks(row.seams)]:
            losses[part] = f"{', '.join(lost)} will be off"
        working.update(row.name for row in part.checks if row.hooks and row.name not in lost)
    sites = [] if lacks(engine.core.seams) else [site for site in ENGINE_SITES if site in working]
    return Survey(missing, losses, sites)
