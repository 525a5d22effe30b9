"""All that the plugin needs of SGLang, and the probe of its that keeps a GPU awake."""

from __future__ import annotations

from guard_telemetry.doctor.report import Section
from guard_telemetry.engines.checks import Check, Engine, Part
from guard_telemetry.engines.hooks import Seam
from guard_telemetry.engines.sglang import health, seams
from guard_telemetry.sites import ENGINE_SITES

HEALTH_GENERATES = health.GENERATES

_PLUGINS = Seam("sglang.srt.plugins", {"load_plugins": ()})
_PARTS = (
    Part("drafters", [seams.SPECULATIVE_WORKER], "drafts are not checked"),
    Part("state", seams.STATE, "no state record is published"),
    Part("savings", seams.SAVINGS, "VLLM_E2_GUARD_SAVE saves less"),
)
_CORE = (seams.SCHEDULER, seams.RUNNER, _PLUGINS)
SGLANG = Engine(
    "sglang",
    "SGLang",
    plugin_group="sglang.srt.plugins",
    allow_list="SGLANG_PLUGINS",
    core=Part("scheduler and runner", _CORE, "nothing is guarded", [*map(Check, ENGINE_SITES)]),
    parts=_PARTS,
)


def judge_health_probes(section: Section, runs_model: bool) -> None:
    if not runs_model:
        section.ok("/health runs no forward pass, so probing it lets the GPU idle")
        return
    section.warning(
        "by default SGLang's /health runs a forward pass, so a probe on it keeps an idle GPU awake",
        f"start SGLang with VLLM_E2_GUARD_SAVE=on and without {HEALTH_GENERATES}, "
        "which also lets its idle loop sleep",
    )
