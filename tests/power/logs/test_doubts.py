"""Logs in which a name, a unit or an index could mean two things."""

import json

import pytest

from guard_telemetry.errors import InputError


def table(header, *rows, count=6):
    return header + "\n" + "".join(f"{row.format(s=s)}\n" for s in range(count) for row in rows)


def first_watts(log):
    return {gpu.number: gpu["power_w"][0] for gpu in log.gpus}


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("cpu_power,gpu_power,total_power", "30,100,130"),
        ("power_w,gpu_power_w", "400,100"),
        ("Total Power [W],Total Power [W],GPU Power [W]", "1.25,1.5,100"),  # of HWiNFO's DIMMs
        ("Board Power Draw [W],GPU Chip Power Draw [W]", "100,50"),
        ("power,gpu_power_avg", "100,90"),
        ("power,current_power", "100,100"),
        ("power.draw [W],power.draw [W]", "100.00 W,100.00 W"),
        ("power_consumption (kWh),watts", "0.5,100"),
        ("power (uW)", "100000000"),
        ("power in W", "100"),
        ("data.power_w", "100"),
    ],
)
def test_of_several_power_columns_the_cards_is_read(log_of, names, cells):
    assert first_watts(log_of(table(f"t,{names}", "{s}," + cells))) == {None: 100}


def test_two_cards_may_be_pasted_side_by_side(log_of):
    log = log_of(table("t,power.draw [W],power.draw [W]", "{s},100.00 W,200.00 W"))
    assert first_watts(log) == {0: 100, 1: 200}


def test_a_spreadsheets_rows_of_totals_are_no_samples(log_of):
    rows = table("timestamp,elapsed_s,power_w", "2026-03-04T10:00:0{s},{s},100")
    log = log_of(rows + "Total,15,600\nAverage,2.5,100\n")
    assert (log.gpus[0]["power_w"].tolist(), log.skipped_rows) == ([100] * 6, 2)


@pytest.mark.parametrize("step_s", [1, 7, 420, 600, 1800])
def test_a_spreadsheets_serial_days_are_read_so_with_a_note(log_of, step_s):
    log = log_of("t,w\n" + "".join(f"{46158.375 + n * step_s / 86400:.8f},9\n" for n in range(6)))
    assert log.gpus[0].time_s[-1] == pytest.approx(5 * step_s, abs=0.01)
    assert "read as a spreadsheet's days" in log.notes[0]


@pytest.mark.parametrize(
    ("name", "first", "step_s", "digits"),
    [
        ("t", 46158.375, 600, 4),
        ("t", 46158.375, 7200, 6),
        ("date", 46158, 86400, 0),
        ("t", 0.375, 1, 8),
    ],
    ids=["rounded", "two hours apart", "whole days", "with no date"],
)
def test_serial_days_have_other_shapes(log_of, name, first, step_s, digits):
    rows = "".join(f"{first + n * step_s / 86400:.{digits}f},9\n" for n in range(6))
    assert log_of(f"{name},w\n{rows}").gpus[0].time_s[-1] == pytest.approx(5 * step_s, rel=0.01)


def test_a_tight_loop_that_starts_late_is_no_time_of_day(log_of):
    log = log_of(table("t,watts", "0.05{s}5,100", "0.05{s}9,100"), None, 1)
    assert (log.gpus[0].time_s[-1], log.notes) == (0.0054, [])


def test_an_uptime_that_may_be_serial_days_gets_a_note(log_of):
    log = log_of(table("t,watts", "46158.{s},100"))
    assert log.gpus[0].time_s[-1] == 0.5
    assert "read as seconds; --columns can call them time_days" in log.notes[0]


@pytest.mark.parametrize(
    ("header", "rows", "columns"),
    [
        ("t,part,watts", ("{s},cpu,30", "{s},gpu,100"), None),
        ("t,what,id,juice", ("{s},util,0,30", "{s},draw,0,100"), ["t", "_", "gpu", "watts"]),
    ],
)
def test_rows_of_several_kinds_are_never_averaged(log_of, header, rows, columns):
    with pytest.raises(InputError, match=r"several kinds, going by '(part|what)'"):
        log_of(table(header, *rows), columns)


def sorted_by_kind(header, *rows):
    return header + "\n" + "".join(f"{row.format(s=s)}\n" for row in rows for s in range(300))


SEVERAL_KINDS = {
    "sorted": sorted_by_kind("t,part,watts", "{s},cpu,30", "{s},gpu,200"),
    "sorted, on two clocks": sorted_by_kind("t,part,watts", "{s},a,200", "{s}.5,b,201"),
    "a moment apart": table("t,gpu,part,watts", "{s},0,core,30", "{s}.01,0,board,200"),
    "codes": table("t,gpu,field_id,watts", "{s},0,155,200", "{s},0,203,30"),
    "rails": table("t,gpu,part,watts", "{s},0,12V,200", "{s},0,3.3V,3"),
    "no times": table("part,watts", "cpu,30", "gpu,200"),
    "one begins late": table("t,gpu,part,watts", "{s},0,gpu,200", count=200)
    + "".join(f"{s},0,gpu,200\n{s},0,cpu,30\n" for s in range(200, 250)),
    "json": "".join(
        json.dumps({"t": s, "type": kind, "watts": watts}) + "\n"
        for kind, watts in (("cpu", 30), ("gpu", 200))
        for s in range(300)
    ),
}


@pytest.mark.parametrize("form", SEVERAL_KINDS)
def test_several_kinds_are_found_wherever_their_rows_stand(log_of, form):
    with pytest.raises(InputError, match="several kinds"):
        log_of(SEVERAL_KINDS[form])


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        (table("t,gpu,stage,watts", "{s},0,before,30", "{s}.5,0,after,200"), None),
        (table("t,gpu,process,watts", "{s},0,python,200", "{s},0,Xorg,200"), None),
        (sorted_by_kind("t,run,watts", "{s},plain,200", "{s},tuned,100"), None),
        (SEVERAL_KINDS["sorted"], ["t", "run", "watts"]),
        (table("t,which,watts", "{s}.1,a100-0,30", "{s}.11,a100-1,200"), None),
    ],
    ids=["stages", "processes", "runs", "called runs", "gpus in rounds"],
)
def test_a_label_need_not_be_a_kind(log_of, content, columns):
    assert sum(map(len, log_of(content, columns).gpus)) == content.count("\n") - 1


@pytest.mark.parametrize(
    "content",
    [
        table("timestamp,duration,emissions,gpu_power", "2026-03-04T1{s}:00:00,6{s},0.1,200"),
        table("timestamp,duration,emissions,gpu_power", "2026-03-04T10:00:00,6,0.1,200", count=1),
        table("t,model,duration_s,avg_power_w,energy_j", "{s}000,m{s},60,200,12000"),
        table("t,duration_s,watts,energy_j", "{s}000,10,200,2000"),
        table("t,model,avg_power_w,energy_j", "{s}000,m{s},200,12000"),
        table("t,mean_power,energy_wh", "{s}000,200,3.3"),
        table("t,batch,duration_s,watts,energy_j", "{s}000,{s},1{s}0,200,2{s}000"),
        table("time,runtime_s,avg_power_w", "{s}000,60,200"),
        table("t,duration,emissions,gpu_power", "{s}00,100,0.1,200"),
        table("t,duration,watts,energy_j", "{s}00,70,200,9", "{s}70,30,100,9", count=4)
        + "400,70,9,9\n",
    ],
)
def test_rows_that_each_sum_up_a_run_are_refused(log_of, content):
    with pytest.raises(InputError, match="each row sums up a run"):
        log_of(content)


@pytest.mark.parametrize("cells", ["{s}00,100", "1,100", "600,{s}00"])
def test_samples_may_have_a_duration_and_an_energy(log_of, cells):
    log = log_of(table("t,watts,duration,total_energy", "{s},100," + cells))
    assert first_watts(log) == {None: 100}


@pytest.mark.parametrize(
    ("names", "cells"),
    [("duration,energy_j", "100,9000"), ("emissions", "0.{s}"), ("duration", "2")],
)
def test_slow_samples_are_no_runs(log_of, names, cells):
    assert len(log_of(table(f"time_s,watts,{names}", "{s}00,100," + cells)).gpus[0]) == 6


@pytest.mark.parametrize(
    ("name", "cell"), [("energy_j", "9000"), ("energy_j", "{s}0000"), ("energy", "250")]
)
def test_a_meter_may_give_means_and_energies(log_of, name, cell):
    assert len(log_of(table(f"time_s,avg_power_w,{name}", "{s}00,100," + cell)).gpus[0]) == 6


@pytest.mark.parametrize("lengths_s", [(90, 90, 90, 90), (60, 90, 150, 300)])
def test_runs_with_short_pauses_between_them_are_no_samples(log_of, lengths_s):
    rows = (f"{sum(lengths_s[:n]) + 10 * n},{s},200,{200 * s}\n" for n, s in enumerate(lengths_s))
    with pytest.raises(InputError, match="each row sums up a run"):
        log_of("time_s,duration_s,avg_power_w,energy_j\n" + "".join(rows))


def test_the_hosts_memory_clock_is_not_the_cards(log_of):
    header = "t,Memory Clock [MHz],GPU Power [W],GPU Memory Clock [MHz]"
    assert log_of(table(header, "{s},3000,100,405")).gpus[0]["mem_clock_mhz"][0] == 405


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("time_ns", "150{s}000000000"),  # uptimes, each the size of a Unix time in another unit
        ("time_ns", "200000{s}000000000"),
        ("time_ms", "200000{s}000"),
        ("timestamp_s", "177261840{s}000"),
        ("timestamp_unix_ms", "177261840{s}"),
        ("query_time", "2026-03-04T10:00:0{s}"),
        ("timestamp", "2026_03_04_10_00_0{s}"),
        ("timestamp", "Wed Mar  4 10:00:0{s} MSK 2026"),
        ("date,uptime", "2026-03-04 10:00:0{s},3 days"),
        ("timestamp,time", "2026-03-04,10:00:0{s}"),
    ],
)
def test_samples_a_second_apart_are_read_so(log_of, name, cell):
    log = log_of(table(f"{name},watts", f"{cell},100"))
    assert (log.gpus[0].time_s.tolist(), log.notes) == ([*range(6)], [])


def test_a_date_under_another_name_counts(log_of):
    log = log_of(table("day,time,watts", "2026-03-1{s},10:00:00,100"))
    assert log.gpus[0].time_s[-1] == 5 * 86400


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("t,hostname,index,watts", ("{s},a,0,100", "{s}.4,b,0,200")),
        ("host,gpu,watts", ("a,0,100", "b,0,200")),
        ("t,uuid,index,watts", ("{s},GPU-a1,0,100", "{s}.4,GPU-b2,0,200")),
        ("t,name,watts", ("{s},RTX 3090,100", "{s}.5,RTX 4090,200")),
    ],
)
def test_two_gpus_under_one_index_are_never_merged(log_of, header, rows):
    with pytest.raises(InputError, match=r"mixes the rows of several GPUs.*--columns"):
        log_of(table(header, *rows))


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ("t,host,gpu,watts\n0,a,0,9\n1,a,0,9\n2,renamed,0,9\n", [0]),
        ("t,host,gpu,watts\n0,a,0,9\n0,b,1,9\n1,a,0,9\n1,b,1,9\n", [0, 1]),
        ("t,name,watts\n0,RTX 3090,9\n1,N/A,9\n2,RTX 3090,9\n", [None]),
        ("t,name,watts\n0,prefill,9\n1,decode,9\n2,prefill,9\n", [None]),
    ],
)
def test_a_name_that_changes_need_not_be_another_gpu(log_of, content, numbers):
    gpus = log_of(content).gpus
    assert ([gpu.number for gpu in gpus], list(gpus[0].readings)) == (numbers, ["power_w"])


@pytest.mark.parametrize(
    "content",
    [
        table("t,gpu,watts", "{s},all,300", "{s}.2,2,100", "{s}.4,3,200"),
        table("index,t,gpu_id,watts", "1{s},{s},2,100", "2{s},{s},3,200"),
        table("t,gpu,power1", "{s},2,100", "{s},3,200"),
        table(
            '{"gpu": "RTX 3090"}',
            '{{"t": {s}, "gpu": 2, "w": 100}}',
            '{{"t": 0, "gpu": 3, "w": 200}}',
            count=1,
        ),
        json.dumps({"t": 0, "gpus": [{"id": 2, "watts": 100}, {"id": 3, "watts": 200}]}),
    ],
)
def test_the_index_is_found(log_of, content):
    assert first_watts(log_of(content)) == {2: 100, 3: 200}


@pytest.mark.parametrize("loads", [(0, 0, 0, 100, 100, 100), (0, 0, 0, 0, 7, 12)])
def test_a_utilization_named_gpu_gets_a_note(log_of, loads):
    log = log_of("t,gpu,watts\n" + "".join(f"{s},{pct},9\n" for s, pct in enumerate(loads)))
    assert "call it _ or util" in log.notes[0]


def test_a_utilization_may_be_a_fraction(log_of):
    content = table("t,watts,gpu_util", "{s},100,0.75")
    log = log_of(content)
    assert (log.gpus[0]["utilization_pct"][0], "a fraction" in log.notes[0]) == (75, True)
    assert log_of(content, ["t", "watts", "util[%]"]).gpus[0]["utilization_pct"][0] == 0.75


def test_columns_may_name_more_cells_than_the_header_does(log_of):
    log = log_of(table("time,power", "2026-03-04 10:00:0{s},123,100"), ["time", "_", "power"])
    assert (first_watts(log), len(log.gpus[0])) == ({None: 100}, 6)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-32"])
def test_the_rarer_encodings_of_powershell(log_of, encoding):
    assert first_watts(log_of(table("t,watts", "{s},100").encode(encoding))) == {None: 100}


def test_a_log_that_was_rotated_in_place_begins_with_zeros(log_of):
    log = log_of("\0" * 64 + table("t,watts", "{s},100"))
    assert first_watts(log) == {None: 100}


def test_a_stopwatch_with_one_colon_gets_a_note(log_of):
    assert "read as hours and minutes" in log_of(table("elapsed,watts", "00:0{s},100")).notes[0]


@pytest.mark.parametrize("name", ["index", "idx"])
def test_an_index_that_counts_rows_is_no_gpu(log_of, name):
    (gpu,) = log_of(table(f"{name},t,watts", "{s},{s},100", count=30)).gpus
    assert (gpu.number, gpu.time_s[-1]) == (None, 29)


def test_the_epochs_of_a_training_log_are_no_times(log_of):
    log = log_of(table("epoch,watts,elapsed", "{s},100,{s}0"))
    assert log.gpus[0].time_s[-1] == 50
    assert not log_of(table("epoch,watts", "{s},100")).has_times


@pytest.mark.parametrize(("unit", "step_s"), [("mins", 60), ("hr", 3600), ("usec", 1e-6)])
def test_a_unit_of_time_has_several_spellings(log_of, unit, step_s):
    log = log_of(table(f"Time ({unit}),Power (milliwatt)", "{s}00,900"))
    assert log.gpus[0].time_s[1] == pytest.approx(100 * step_s)
    assert first_watts(log) == {None: pytest.approx(0.9)}


def test_gpus_that_are_polled_slowly_in_turn_are_not_merged_in_silence(log_of):
    log = log_of(table("t,watts", "{s}0e-1,100", "{s}5e-1,200", count=20))
    assert "its watts repeat every 2 rows" in log.notes[0]
    log = log_of("t,watts\n" + "".join(f"{2 * s}.1,100\n{2 * s}.9,200\n" for s in range(20)))
    assert first_watts(log) == {0: 100, 1: 200}


def test_each_gpu_of_a_row_has_its_own_uuid(log_of):
    line = json.dumps({"t": 0, "gpus": [{"uuid": f"GPU-{n}", "watts": 9} for n in range(2)]})
    assert [gpu.uuid for gpu in log_of(line).gpus] == ["GPU-0", "GPU-1"]


def test_the_unit_of_a_lone_column_is_part_of_its_name(log_of):
    log = log_of(table("power.draw [W]", "100.00 W"))
    assert log.columns == ([("power.draw [W]", "power_w")], [])


def test_dmon_may_be_copied_from_a_web_page(log_of):
    text = table("# gpu  pwr  pclk\n# Idx  W  MHz", "  0  100  210").replace(" ", "\xa0")
    assert log_of(text).gpus[0]["sm_clock_mhz"][0] == 210
