"""All that the plugin needs of SGLang, and the probe of its that keeps a GPU awake."""

from __future__ import annotations

from guard_telemetry.doctor.parts import Engine, Part, seams_in
from guard_telemetry.doctor.report import Section
from guard_telemetry.engines.hooks import Seam
from guard_telemetry.engines.sglang import seams
from guard_telemetry.sites import ENGINE_SITES

HEALTH_GENERATES = "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"

_PLUGINS = Seam("sglang.srt.plugins", {"load_plugins": ()})
_PARTS = (
    Part("drafters", [seams.SPECULATIVE_WORKER], "drafts are not checked"),
    Part("state", seams.STATE, "no state record is published"),
)
_CORE = (*seams_in(seams, besides=_PARTS), _PLUGINS)
SGLANG = Engine(
    "sglang",
    "SGLang",
    plugin_group="sglang.srt.plugins",
    allow_list="SGLANG_PLUGINS",
    core=Part("scheduler and runner", _CORE, "nothing is guarded", ENGINE_SITES),
    parts=_PARTS,
)


def warn_of_health_probes(section: Section) -> None:
    section.warning(
        "by default SGLang's /health runs a forward pass, so a probe on it keeps an idle GPU awake",
        f"probe /model_info, or start SGLang with {HEALTH_GENERATES}=0",
    )
