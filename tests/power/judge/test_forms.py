"""Small logs that were once misjudged give the results that were worked out for them."""

import json

import pytest

JUDGED = (
    *("desktop_blips.csv", "freed_after_idle.csv", "l40s_bare_context.csv"),
    *("late_wake_no_load.csv", "load_then_idle.csv", "no_probe.csv"),
    *("one_gpu_stops_answering.csv", "probe_every_30s.csv", "handrolled_util_name.csv"),
)


@pytest.mark.parametrize("name", JUDGED)
def test_a_small_log_gives_its_expected_result(samples, powerlog, name):
    expected = json.loads((samples / "forms" / "EXPECTED.json").read_text())[name]
    _, command, *options = expected.pop("command").split()
    document = powerlog(command, samples / "forms" / name, *options, "--json").json
    gpu = document["gpus"][0]
    (finding,) = gpu.get("findings") or [{}]
    found = gpu | finding | document | {"memory_freed_note": "freed" in str(gpu["notes"])}
    assert {key: found[key] for key in expected} == pytest.approx(expected, abs=0.05)


def test_a_desktop_and_a_spin_get_their_own_signatures(samples, powerlog):
    def diagnosed(name, *options):
        gpus = powerlog("diagnose", samples / "forms" / name, *options, "--json").json["gpus"]
        return [(gpu["state"], *(found["signature"] for found in gpu["findings"])) for gpu in gpus]

    assert diagnosed("desktop_p0_no_engine.csv") == [("awake", "display", "periodic_device_work")]
    spin = diagnosed("spin_no_limit.dmon", "--interval", 5)
    assert spin == [("idle",), ("awake", "stuck_utilization")]
