"""Logs of people's own scripts and of other tools."""

import json

import pytest

from guard_telemetry.errors import InputError

BY_REPORT = (
    *("dcgmi_dmon.txt", "gpuz.txt", "handrolled_ts.csv", "hwinfo_cp1252.csv", "power_lines.jsonl"),
    *("power_used_header.csv", "smi_q.txt", "smi_table_loop.txt", "watts_header.csv"),
    "wide_one_column_per_gpu.csv",
)
EXPORTS = (
    *("afterburner.hml", "afterburner_percent.hml", "banner_and_aligned_table.log"),
    *("dcgm_long.csv", "grafana_dcgm_labels.csv", "prometheus_range.json", "smi_q.xml"),
    *("sensor_freezes_under_load.csv", "spreadsheet_serial_times.csv", "wandb_chart.csv"),
    "wandb_events.jsonl",
)
FIGURES = {"samples", "duration_s", "mean_power_w", "energy_j", "frozen_sensor"}


def watts(log):
    return {gpu.number: gpu["power_w"].tolist() for gpu in log.gpus}


def first_readings(gpu):
    return {name: values[0] for name, values in gpu.readings.items()}


@pytest.mark.parametrize("name", BY_REPORT + EXPORTS)
def test_a_small_log_gives_its_expected_figures(samples, powerlog, name):
    folder = samples / ("more-forms" if name in EXPORTS else "forms")
    expected = json.loads((folder / "EXPECTED.json").read_text())[name]
    _, command, *options = expected["command"].split()
    report = powerlog(command, folder / name, *options, "--json").json
    for gpu, figures in zip(report["gpus"], expected.get("gpus", [expected]), strict=True):
        for key in figures.keys() & FIGURES:
            assert gpu[key] == pytest.approx(figures[key], abs=0.06)
    assert report["skipped_rows"] == 0


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("codecarbon_runs.csv", "each row sums up a run"),
        ("tegrastats.log", "tegrastats' output, which is not read"),
        ("smi_noheader_with_units.csv", "has no header; name its columns"),
    ],
)
def test_a_small_log_that_cannot_be_read_is_told_why(samples, powerlog, name, words):
    result = powerlog("report", samples / "more-forms" / name)
    assert (result.status, words in result.err) == (2, True)


def smi_table(second, power):
    return f"""Wed Mar  4 10:00:{second:02} 2026
+-----------------------------------------------------------------------------+
| NVIDIA-SMI 470.82       Driver Version: 470.82       CUDA Version: 11.4     |
| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |
| Fan  Temp  Perf  Pwr:Usage/Cap|         Memory-Usage | GPU-Util  Compute M. |
|===============================+======================+======================|
|   0  Tesla V100-SXM2...  Off  | 00000000:1A:00.0 Off |                    0 |
| N/A   41C    P0   {power}W / 300W |   1210MiB / 32510MiB |      7%      Default |
|                               |                      |                  N/A |
|   1  NVIDIA RTX A2000   WDDM  | 00000000:1B:00.0  On |                  N/A |
|ERR!   35C    P8    N/A /  N/A |        Not Supported |     N/A      Default |
| Processes:                                                                  |
|    0   N/A  N/A      4242      C   python                           1207MiB |
"""


def test_nvidia_smis_table_in_a_loop(log_of):
    log = log_of(smi_table(0, 120) + smi_table(2, 60))
    first, second = log.gpus
    assert (first.time_s.tolist(), watts(log)[0], log.notes) == ([0, 2], [120, 60], [])
    assert (first.name, first.power_limit_w) == ("Tesla V100-SXM2...", 300)
    assert (first["memory_used_mib"][0], first["utilization_pct"][0]) == (1210, 7)
    assert first_readings(second) == {"pstate": 8, "temperature_c": 35}


def smi_query(second, *powers):
    cards = (
        f"""GPU 00000000:0{slot}:00.0
    Product Name                          : NVIDIA GH200
    Performance State                     : P0
    FB Memory Usage
        Used                              : 900 MiB
    BAR1 Memory Usage
        Used                              : 3 MiB
    Utilization
        GPU                               : 12 %
    GPU Power Readings
        Average Power Draw                : N/A
        Instantaneous Power Draw          : {power}.00 W
        Current Power Limit               : 700.00 W
    Module Power Readings
        Average Power Draw                : 555.00 W
    Clocks
        SM                                : 345 MHz
    Max Clocks
        SM                                : 1980 MHz
"""
        for slot, power in enumerate(powers)
    )
    stamp = f"Timestamp                                 : Wed Mar  4 10:00:{second:02} 2026"
    return f"\n==============NVSMI LOG==============\n\n{stamp}\n\n" + "".join(cards)


def test_nvidia_smis_query_gives_the_cards_own_readings_and_not_the_modules(log_of):
    log = log_of(smi_query(0, 80, 90) + smi_query(3, 81, 91))
    assert watts(log) == {0: [80, 81], 1: [90, 91]}
    assert first_readings(log.gpus[1]) == {
        "power_w": 90,
        "pstate": 0,
        "memory_used_mib": 900,
        "utilization_pct": 12,
        "sm_clock_mhz": 345,
    }
    assert (log.gpus[1].time_s.tolist(), log.gpus[1].power_limit_w) == ([0, 3], 700)


@pytest.mark.parametrize("page", [smi_table, smi_query])
def test_a_failure_of_nvidia_smi_in_a_loop_is_shown(log_of, page):
    log = log_of(page(0, 80) + "Unable to determine the device handle for GPU0: GPU is lost\n")
    assert (watts(log)[0], "Unable to determine" in log.notes[0]) == ([80], True)


def test_nvidia_smis_xml_gives_the_cards_own_readings(log_of):
    card = """<gpu id="00000000:0{0}:00.0">
        <fb_memory_usage>\n<used>900 MiB</used>\n</fb_memory_usage>
        <bar1_memory_usage>\n<used>3 MiB</used>\n</bar1_memory_usage>
        <utilization>\n<gpu_util>12 %</gpu_util>\n</utilization>
        <gpu_power_readings>\n<instant_power_draw>8{0}.50 W</instant_power_draw>
        </gpu_power_readings>
        <module_power_readings>\n<power_draw>555.00 W</power_draw>\n</module_power_readings>
        <clocks>\n<sm_clock>345 MHz</sm_clock>\n</clocks>
        <max_clocks>\n<sm_clock>1980 MHz</sm_clock>\n</max_clocks>\n</gpu>\n"""
    page = '<?xml version="1.0" ?>\n<nvidia_smi_log>\n<timestamp>Wed Mar  4 10:00:0{} 2026'
    page += f"</timestamp>\n{card.format(0)}{card.format(1)}</nvidia_smi_log>\n"
    log = log_of(page.format(0) + page.format(3))
    assert (watts(log), log.gpus[1].time_s.tolist()) == ({0: [80.5] * 2, 1: [81.5] * 2}, [0, 3])
    assert first_readings(log.gpus[0]) == {
        "power_w": 80.5,
        "memory_used_mib": 900,
        "utilization_pct": 12,
        "sm_clock_mhz": 345,
    }


def afterburner(sensors, units, *rows):
    lines = [("00", "Hardware monitoring log v1.6"), ("02", sensors)]
    lines += [("03", f"{place}   ,{unit}   ,0.000") for place, unit in enumerate(units)]
    head = "".join(f"{kind}, 01-02-2026 23:59:58, {text}\n" for kind, text in lines)
    stamps = ("01-02-2026 23:59:59", "02-02-2026 00:00:00", "02-02-2026 00:00:01")
    return head + "".join(f"80, {stamps[n]}, {row}\n" for n, row in enumerate(rows))


def test_afterburner_gives_each_cards_watts_and_not_the_processors(log_of):
    sensors = "CPU power  ,GPU1 power  ,GPU2 power  ,GPU1 memory usage  "
    rows = (
        "65.000,10.000,20.000,812.125",
        "65.000,11.000,21.000,812.125",
        "6.000,1.000,2.000,8",
    )
    log = log_of(afterburner(sensors, ("W", "W", "W", "MB"), *rows))
    assert (watts(log), log.skipped_rows) == ({0: [10, 11], 1: [20, 21]}, 1)
    assert (log.gpus[0].time_s.tolist(), log.gpus[0]["memory_used_mib"][0]) == ([0, 1], 812.125)


def test_afterburners_power_may_be_a_percentage(log_of):
    log = log_of(afterburner("GPU usage,Power", "%%", "5.000,40.000", "5.000,41.000"))
    assert not log.gpus[0].has("power_w")
    assert "is a percentage" in log.notes[0] and "--columns" not in log.notes[0]


def test_an_aligned_table_may_have_a_banner_and_spaces_in_its_cells(log_of):
    head = "Watching power, ^C ends it\n=======\nTime                 Mem Used  Power\n-------\n"
    log = log_of(head + "".join(f"2026-03-04 10:00:0{s}   900 MiB   1{s} W\n" for s in (0, 2)))
    assert (watts(log), log.gpus[0].time_s.tolist(), log.notes) == ({None: [10, 12]}, [0, 2], [])


@pytest.mark.parametrize(
    ("content", "what"),
    [
        ("03-04-2026 10:00:00 RAM 900/7000MB (lfb 8x4MB) VDD_IN 3000mW/3000mW\n", "tegrastats"),
        ('# TYPE DCGM_FI_DEV_POWER_USAGE gauge\nDCGM_FI_DEV_POWER_USAGE{gpu="0"} 9\n', "scrape"),
        ("== ROCm System Management Interface ==\n0  35.0c  20.0W\n", "rocm-smi"),
        ("<!DOCTYPE html>\n<html>\n", "a web page"),
        ("2026-03-04 10:00:00,123 INFO the card draws 100 W\n" * 3, "not a GPU log"),
        ('{"status": "error", "error": "no such query"}', "not a GPU log"),
    ],
)
def test_columns_is_not_advised_where_it_cannot_work(log_of, content, what):
    with pytest.raises(InputError, match=what) as caught:
        log_of(content)
    assert "--columns" not in str(caught.value)


def test_dcgmi_repeats_its_header_and_may_list_other_entities(log_of):
    page = "#Entity  POWER   GPUTL\nID       W\nGPU 1    50.500  N/A\nGPU 0    60.000  3\n"
    log = log_of(page + "GPU-I 4  N/A  1\n" + page, None, 1)
    assert (watts(log), log.skipped_rows) == ({0: [60, 60], 1: [50.5, 50.5]}, 1)


def test_hwinfo_with_two_graphics_chips_and_unpadded_times(log_of):
    header = (
        'Date,Time,"CPU Package Power [W]","GPU Clock [MHz]","+3.3V [V]","Fan [RPM]",'
        '"GPU Power [W]","GPU 8-pin #1 Power [W]","GPU Clock [MHz]","GPU Memory Usage [%]",\n'
    )
    rows = "".join(f"4.3.2026,9:5:{s}.5,35,400.0,3.3,900,120.000,80,210.000,9,\n" for s in (9, 10))
    (gpu,) = log_of(header + rows + header + ",,CPU [#0],GPU [#0],,,GPU [#1],,,,\n").gpus
    assert (gpu.time_s.tolist(), first_readings(gpu)) == (
        [0, 1],
        {"power_w": 120, "sm_clock_mhz": 210},
    )


@pytest.mark.parametrize(
    "content",
    [
        "t,gpu0_power_w,gpu0_util,gpu1_power_w,gpu1_util\n0,10,1,20,2\n1,11,1,21,2\n",
        "t,Power GPU 1 (mW),Power GPU 0 (mW)\n0,20000,10000\n1,21000,11000\n",
        "t,GPU0 [W],GPU0 [%],GPU1 [W],GPU1 [%]\n0,10,1,20,2\n1,11,1,21,2\n",
        "t,total_power_w,gpu0_w,gpu1_w\n0,30,10,20\n1,32,11,21\n",
        "t,GPU Power [W],GPU Power [W]\n0,10,20\n1,11,21\n",
        "t,device,watts\n0,cuda:0,10\n0,cuda:1,20\n1,cuda:0,11\n1,cuda:1,21\n",
        "t,gpu,watts\n0,GPU-a1,10\n0,GPU-b2,20\n1,GPU-a1,11\n1,GPU-b2,21\n",
        "t gpu watts\n0 0 10\n0 1 20\n1 0 11\n1 1 21\n",
        '{"t": 0, "gpus": [{"watts": 10}, {"watts": 20}]}\n'
        '{"t": 1, "gpus": [{"watts": 11}, {"watts": 21}]}\n',
        '{"t": 0, "watts": [10, 20]}\n{"t": 1, "watts": [11, 21]}\n',
    ],
)
def test_each_way_to_log_two_gpus(log_of, content):
    assert watts(log_of(content)) == {0: [10, 11], 1: [20, 21]}


def test_milliwatts_under_a_name_with_no_unit_are_read_so_with_a_note(log_of):
    rows = "t,power\n0,65000\n1,8000\n"
    assert watts(log_of(rows)) == {None: [65, 8]}
    assert "read as mW; --columns" in log_of(rows).notes[0]
    assert watts(log_of("t,power\n0,8000\n", ["t", "power[mW]"])) == {None: [8]}


def test_columns_overrides_a_header_and_keeps_its_units(log_of):
    log = log_of("time_ms,power,wall\n0,10,300\n500,10,310\n", ["timestamp", "_", "power.draw"])
    assert (watts(log), log.gpus[0].time_s.tolist()) == ({None: [300, 310]}, [0, 0.5])
    assert (log.skipped_rows, log.columns.ignored) == (0, ["power"])
    assert "the header was used" in log_of("t,watts\n0,10\n", ["power.draw"]).notes[0]


def test_the_output_says_what_each_column_was_taken_for(powerlog, saved):
    path = saved("ts,fan,Power (W)\n0,30,10\n1,30,10\n")
    assert "Read ts as time, Power (W) as power_w. Ignored fan." in powerlog("report", path).out
    assert powerlog("verify", path, "--json").json["columns"] == {
        "used": [
            {"column": "ts", "meaning": "time"},
            {"column": "Power (W)", "meaning": "power_w"},
        ],
        "ignored": ["fan"],
    }


def test_a_file_with_no_power_column_has_its_columns_listed(log_of):
    for content in ("Title\nwhen,juice\n0,10\n", "when juice\n0 10\n", '{"when": 0, "juice": 10}'):
        with pytest.raises(InputError, match=r"its columns are 'when, juice'.*--columns"):
            log_of(content)
    assert "its columns are t, util, juice" in log_of("t,util,juice\n0,5,10\n").notes[0]


def rounds(steps_ms, powers):
    rows, at_ms = [], 0
    for row in range(40):
        rows.append(f"12:00:{at_ms / 1000:06.3f},{powers[row % len(powers)]}\n")
        at_ms += steps_ms[row % len(steps_ms)]
    return "timestamp,power.draw\n" + "".join(rows)


def test_gpus_with_no_index_and_hardly_a_pause_are_not_merged_in_silence(log_of):
    four = log_of(rounds([20, 20, 20, 40], [100, 150, 200, 250]))
    assert watts(four) == {n: [100 + 50 * n] * 10 for n in range(4)}
    assert "if they are 4 GPUs, add index" in log_of(rounds([25], [100, 150, 200, 250])).notes[0]
    one = log_of(rounds([20, 20, 20, 40], range(100, 300, 5)))
    assert (len(one.gpus), one.notes) == (1, [])


def test_two_rows_swapped_at_midnight_add_no_time(log_of):
    clocks = ("23:59:57", "23:59:58", "00:00:00", "23:59:59", "00:00:01", "00:00:02")
    log = log_of("time,watts\n" + "".join(f"{clock},1{clock[-1]}\n" for clock in clocks))
    assert (log.gpus[0].time_s.tolist(), watts(log)[None]) == (
        [*range(6)],
        [17, 18, 19, 10, 11, 12],
    )


def test_a_date_under_its_own_key_counts(log_of):
    line = '{{"date": "2026-03-0{}", "time": "10:00:00", "watts": 10}}\n'
    assert log_of(line.format(4) + line.format(6)).gpus[0].time_s.tolist() == [0, 2 * 86400]


def test_a_monotonic_clock_is_not_taken_for_a_spreadsheets_days(log_of):
    assert log_of("t,watts\n50000.123456,10\n50001.123456,10\n").gpus[0].time_s.tolist() == [0, 1]


def test_bare_times_that_may_be_milliseconds_get_a_note(log_of):
    assert "read as 100 s apart; --columns" in log_of("time,watts\n0,10\n100,10\n").notes[0]


def test_a_lost_card_is_marked(log_of):
    smi = log_of("timestamp, power.draw [W]\n10:00:00, 10.00 W\n10:00:01, [GPU is lost]\n")
    recording = log_of("elapsed_s,power_w,status,format_version\n0,10,ok,1\n1,,lost,1\n")
    assert [log.gpus[0]["lost"].tolist() for log in (smi, recording)] == [[0, 1]] * 2
    assert recording.gpus[0]["asleep"].tolist() == [0, 0]


def test_decimal_commas_in_quotes_make_points_thousands(log_of):
    (gpu,) = log_of('elapsed_s,power_w,memory.used\n0 s,"21,50",20.000\n1 s,"21,50",20.000\n').gpus
    assert first_readings(gpu) == {"power_w": 21.5, "memory_used_mib": 20_000}
