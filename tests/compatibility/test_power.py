"""The keys that powerlog's JSON has been released with, and its signatures."""

import json

import pytest

from guard_telemetry.cli.powerlog import main
from guard_telemetry.power.diagnose.diagnosis import CAUSES
from tests.power.made_up import LOAD, P2, P8, record

ABOUT = "file label simulated skipped_rows notes"
KEYS = {
    "report": f"{ABOUT} gpus total",
    "report gpus": "gpu name uuid samples power_samples duration_s mean_power_w min_power_w "
    "sample_mean_power_w max_power_w energy_j counter_energy_j pstate_samples pstate_s load idle "
    "loads phases phases_omitted xids frozen_sensor",
    "report gpus load": "duration_s mean_power_w energy_j",
    "report gpus phases": "kind start_s end_s mean_power_w energy_j recovery_s",
    "report total": "duration_s mean_power_w energy_j load_energy_j idle_energy_j",
    "verify": f"{ABOUT} verdict within_s gpus",
    "verify gpus": "gpu verdict recovery_s reason idle_power_w idle_state load_end_s "
    "context_cost_w xids notes",
    "compare": "simulated idle_hours_per_day price_per_kwh runs",
    "compare runs": "file label simulated gpu_count verdict recovery_s duration_s mean_power_w "
    "energy_j idle_power_w xids serving notes idle_saved_w saved_kwh_per_year saved_cost_per_year",
    "diagnose": "simulated gpus notes",
    "diagnose gpus": "gpu name state summary findings processes xids notes",
    "diagnose gpus findings": "signature evidence cause remedy processes",
}
SIGNATURES = (
    "periodic_device_work health_probe high_idle_power spinning_kernel context_boost "
    "held_by_memory cpu_spin monitor_wakeups held_open fixed_clocks display"
)


@pytest.mark.parametrize("place", KEYS)
def test_a_document_keeps_its_keys(place, tmp_path, capsys):
    command, *steps = place.split()
    path = str(record(tmp_path / "log", (5, P8), (10, LOAD), (40, P2)))
    main([command, *[path] * (1 + (command == "compare")), "--json"])
    found = json.loads(capsys.readouterr().out)
    for step in steps:
        found = found[step][0] if isinstance(found[step], list) else found[step]
    assert set(KEYS[place].split()) <= found.keys()


def test_every_signature_is_still_known():
    assert set(SIGNATURES.split()) <= CAUSES.keys()
