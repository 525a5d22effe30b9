"""What Prometheus, Grafana and Weights & Biases export: a series for each metric and GPU."""

import json

import pytest

from guard_telemetry.errors import InputError

POWER, UTILIZATION = "DCGM_FI_DEV_POWER_USAGE", "DCGM_FI_DEV_GPU_UTIL"


def answer(*series, indent=None):
    """Each series is its name, its labels and its value."""
    result = [
        {
            "metric": {"__name__": name, **labels},
            "values": [[1_772_618_400 + at_s, str(value)] for at_s in (0, 15)],
        }
        for name, labels, value in series
    ]
    document = {"status": "success", "data": {"resultType": "matrix", "result": result}}
    return json.dumps(document, indent=indent)


def readings(log):
    assert {tuple(gpu.time_s) for gpu in log.gpus} == {(0, 15)}
    return [{name: values[0] for name, values in gpu.readings.items()} for gpu in log.gpus]


def rows(header, *cells):
    stamps = ("2026-03-04 10:00:00", "2026-03-04 10:00:15")
    return header + "\n" + "".join(f"{stamp},{row}\n" for row in cells for stamp in stamps)


GPUS = [{"gpu": "0", "Hostname": "a"}, {"gpu": "1", "Hostname": "a"}]
SERIES = [(POWER, GPUS[0], 100), (POWER, GPUS[1], 200), (UTILIZATION, GPUS[0], 7)]
FORMS = {
    "prometheus": answer(*SERIES),
    "prometheus through jq": answer(*SERIES, indent=2),
    "grafana": rows(
        f'"Time","{POWER}{{gpu=""0""}}","{POWER}{{gpu=""1""}}","{UTILIZATION}{{gpu=""0""}}"',
        "100 W,200 W,7%",
    ),
    "long": rows(
        "timestamp,metric_name,gpu_id,value",
        f"{UTILIZATION},0,7",
        f"{POWER},0,100",
        f"{POWER},1,200",
    ),
    "long by type": rows("time,type,gpu,value", "util,0,7", "power,0,100", "power,1,200"),
    "long by name": rows(
        "time,name,type,gpu,value", "util,gauge,0,7", "power,gauge,0,100", "power,gauge,1,200"
    ),
    "long with units": rows(
        "time,name,gpu,value,unit", "util,0,7,%", "power,0,0.1,kW", "power,1,0.2,kW", "power,1,50,%"
    ),
    "wandb chart": rows(
        "Wall Time,a - system/gpu.0.powerWatts,a - system/gpu.0.powerWatts__MAX,"
        "a - system/gpu.1.powerWatts,a - system/gpu.0.gpu",
        "100,150,200,7",
    ),
    "wandb history": "".join(
        f'{{"system.gpu.0.gpu": 7, "system.gpu.0.powerWatts": 100, '
        f'"system.gpu.process.0.powerWatts": 100, "system.gpu.1.powerWatts": 200, '
        f'"system.gpu.0.powerPercent": 25, "system.cpu.powerWatts": 30, '
        f'"_timestamp": {1_772_618_400 + at_s}}}\n'
        for at_s in (0, 15)
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_metric_becomes_its_own_reading(log_of, form):
    log = log_of(FORMS[form])
    assert readings(log) == [{"power_w": 100, "utilization_pct": 7}, {"power_w": 200}]
    assert (log.skipped_rows, log.notes) == (0, [])


def test_columns_cannot_make_watts_of_another_metric(log_of):
    log = log_of(FORMS["long"], ["time", "_", "gpu", "power"])
    assert [gpu["power_w"] for gpu in readings(log)] == [100, 200]


def test_our_daemons_own_series_are_read_in_their_units(log_of):
    values = {"power_watts": 21, "sm_clock_hertz": 210_000_000, "utilization_ratio": 0.5, "up": 1}
    log = log_of(answer(*((f"guard_telemetry_gpu_{k}", GPUS[0], v) for k, v in values.items())))
    assert readings(log) == [{"power_w": 21, "sm_clock_mhz": 210, "utilization_pct": 50}]


@pytest.mark.parametrize(
    "content",
    [
        answer((POWER, GPUS[0], 100), (POWER, {"gpu": "0", "Hostname": "b"}, 200)),
        rows('"Time","GPU 0","GPU 0"', "100 W,200 W"),
        rows("Wall Time,a - system/gpu.0.powerWatts,b - system/gpu.0.powerWatts", "100,200"),
    ],
)
def test_the_gpus_of_two_hosts_stay_apart(log_of, content):
    assert readings(log_of(content)) == [{"power_w": 100}, {"power_w": 200}]


def test_grafana_gives_a_gpu_a_new_column_with_each_pod(log_of):
    names = ",".join(f'"{POWER}{{gpu=""0"", pod=""{pod}""}}"' for pod in "ab")
    log = log_of(f"Time,{names}\n1772618400000,100,undefined\n1772618415000,undefined,200\n")
    assert log.gpus[0]["power_w"].tolist() == [100, 200]


def test_the_mig_instances_of_a_card_count_once(log_of):
    series = ((POWER, GPUS[0] | {"GPU_I_ID": instance}, 100) for instance in "12")
    assert readings(log_of(answer(*series))) == [{"power_w": 100}]


def test_a_series_with_no_name_is_read_as_watts_with_a_note(log_of):
    log = log_of(answer(("", {}, 100)))
    assert (readings(log), "name no metric" in log.notes[0]) == ([{"power_w": 100}], True)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (
            answer(("node_load1", {}, 1)),
            "no series of power over time; its metrics are 'node_load1'",
        ),
        (answer((POWER, {"pod": "a"}, 1), (POWER, {"pod": "b"}, 2)), "several values"),
        (answer(), "has no history"),
        (answer(*SERIES).replace("matrix", "vector"), "has no history"),
        (answer(*SERIES, indent=2)[:-5], "cut short"),
    ],
)
def test_an_export_that_gives_no_one_power_for_each_gpu_is_refused(log_of, content, problem):
    with pytest.raises(InputError, match=problem):
        log_of(content)
