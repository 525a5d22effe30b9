"""An engine's seams, grouped by what is lost without them, and which of them a source has."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType

from guard_telemetry.doctor.source import Source
from guard_telemetry.engines.hooks import Seam
from guard_telemetry.sites import ENGINE_SITES


@dataclass(frozen=True, eq=False)
class Part:
    name: str
    seams: Sequence[Seam]
    loss: str  # what happens if one is missing
    sites: Sequence[str] = ()  # those that it checks
    optional: bool = False  # a release without its first seam's module has no such feature


@dataclass(frozen=True)
class Engine:
    name: str  # of its distribution and its package
    title: str
    plugin_group: str
    allow_list: str  # the variable that names the plugins to load
    core: Part  # without it no site is checked
    parts: Sequence[Part]
    old_names: Mapping[str, str] = field(default_factory=dict)  # owner: what it was called before


@dataclass(frozen=True)
class Survey:
    missing: dict[Part, list[str]]  # for each part that the release has
    sites: list[str]

    @property
    def is_complete(self) -> bool:
        return bool(self.sites) and not any(self.missing.values())


def survey(engine: Engine, source: Source) -> Survey:
    def located(seam: Seam) -> Seam:
        if seam.owner in engine.old_names and not is_there(seam):
            return dataclasses.replace(seam, owner=engine.old_names[seam.owner])
        return seam

    def is_there(seam: Seam) -> bool:
        return source.file_of(seam.owner.partition(":")[0]) is not None

    missing = {
        part: list(dict.fromkeys(n for seam in part.seams for n in source.missing(located(seam))))
        for part in (engine.core, *engine.parts)
        if not part.optional or is_there(located(part.seams[0]))
    }
    whole = [] if missing[engine.core] else [part for part in missing if not missing[part]]
    return Survey(missing, [s for s in ENGINE_SITES if any(s in part.sites for part in whole)])


def seams_in(module: ModuleType, besides: Iterable[Part] = ()) -> list[Seam]:
    """So that a seam which is added to the plugin is checked, although no part names it."""
    taken = [seam for part in besides for seam in part.seams]
    values = (v if isinstance(v, tuple | list) else [v] for v in vars(module).values())
    seams = {id(v): v for group in values for v in group if isinstance(v, Seam) and v not in taken}
    return list(seams.values())
