"""How releases differ."""

from types import SimpleNamespace as Fields

import pytest

from guard_telemetry.engines.seam import Seam
from guard_telemetry.engines.vllm import seams


@pytest.mark.parametrize(
    ("more", "asked"),
    [({}, "own"), ({"unprojected_specs": ()}, "own"), ({"unprojected_specs": ["all"]}, "all")],
)
def test_a_groups_kind_comes_from_the_layers_of_every_pipeline_stage(monkeypatch, more, asked):
    vllm = Fields(get_kv_cache_kind=lambda _, specs: Fields(name=" ".join(specs)))
    monkeypatch.setattr(Seam, "load", lambda _: vllm)
    group = Fields(manager_config=None, kv_cache_specs={"layer": "own"}, **more)
    assert seams.kind_of(group) == asked
