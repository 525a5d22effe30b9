import gzip
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import guard_telemetry as gt
from guard_telemetry.cli.main import main
from guard_telemetry.errors import InputError
from guard_telemetry.reports import incident_log as incidents
from guard_telemetry.reports.incident_log import IncidentLog
from guard_telemetry.reports.summary import MAX_LINE_CHARS, read_incidents
from guard_telemetry.violations import Violation

STORED = Path(__file__).parents[1] / "data" / "incidents_v1.jsonl"


def summary(capsys, *words):
    assert main(["incidents", *map(str, words), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_report_is_appended_as_versioned_json(start, tmp_path):
    start(LOG=tmp_path / "log")
    gt.check("mine", torch.tensor([5, 2**63 - 1]), low=0, high=9, fill=0)
    gt.drain()
    record = json.loads((tmp_path / "log").read_text())
    assert (record["format"], record["site"], record["value"]) == (1, "mine", 2**63 - 1)
    assert record["versions"]["guard-telemetry"] == gt.__version__


def test_a_log_that_cannot_be_written_is_named_at_the_start_and_stops_nothing(
    start, tmp_path, caplog
):
    start(LOG=tmp_path / "missing" / "log")
    assert "cannot write its incident log" in caplog.text
    gt.check("mine", torch.tensor([-1]), low=0, high=9, fill=0)
    gt.drain()
    assert caplog.text.count("cannot write") == 1
    assert gt.stats().violations == {"mine": 1}


def test_ranks_share_a_log_across_its_rotation_without_losing_a_line(tmp_path, monkeypatch):
    path = str(tmp_path / "log")
    monkeypatch.setattr(incidents, "MAX_FILE_BYTES", 100_000)

    def write(rank):
        log = IncidentLog(path, "warn", {})
        for step in range(100):
            log.write(Violation("token_ids", 1, step=step, rank=rank))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    merged = read_incidents([path, path + ".1"])
    assert (len(merged.incidents), merged.skipped) == (400, [])
    for rank in range(4, 12):
        write(rank)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 200_000


def test_a_cut_line_spoils_only_itself(tmp_path, capsys):
    path = tmp_path / "log"
    path.write_text('{"format": 1, "time": "20')
    IncidentLog(str(path), "warn", {}).write(Violation("positions", 3))
    read = summary(capsys, path)
    assert (read["skipped_lines"], read["sites"][0]["count"]) == (1, 3)


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-16"),
        lambda text: text.encode("utf-8-sig") * 2,
    ],
)
def test_a_log_of_the_first_format_opens_however_it_was_saved(save, tmp_path, capsys):
    (tmp_path / "log").write_bytes(save(STORED.read_text()))
    read = summary(capsys, tmp_path / "log", STORED)
    assert read["skipped_lines"] == 0
    assert [(s["site"], s["drill"], s["count"], s["ranks"]) for s in read["sites"]] == [
        ("token_ids", False, 3, [0, 1]),
        ("block_table", True, 1, [0]),
    ]
    assert read["sites"][0]["common_features"] == ["prefix_caching"]


def test_one_request_can_be_looked_up(capsys):
    assert [i["value"] for i in summary(capsys, STORED, "--request", "cmpl-b")["incidents"]] == [-1]


def test_a_request_id_stays_text_on_the_terminal(tmp_path, capsys):
    report = Violation("token_ids", 1, request_id="[red]\x1b[2J" + "x" * 10_000)
    IncidentLog(str(tmp_path / "log"), "warn", {}).write(report)
    assert main(["incidents", str(tmp_path / "log")]) == 0
    assert "[red]\\x1b[2J" in capsys.readouterr().out
    assert (tmp_path / "log").stat().st_size < 1000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n", "holds no incident"),
        ('{"format": 2}\n', "upgrade guard-telemetry"),
        ("x" * MAX_LINE_CHARS, "past the limits"),
        (None, "No such file"),
    ],
    ids=["unrelated", "newer", "huge", "absent"],
)
def test_an_unusable_file_gets_one_clear_line(content, message, tmp_path, capsys):
    if content is not None:
        (tmp_path / "log").write_text(content)
    assert main(["incidents", str(tmp_path / "log")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@given(st.integers(0, 500), st.binary(max_size=20), st.integers(0, 20))
def test_a_damaged_log_gives_incidents_or_a_clear_error(tmp_path_factory, at, junk, cut):
    path, whole = tmp_path_factory.getbasetemp() / "damaged", STORED.read_bytes()
    path.write_bytes(whole[:at] + junk + whole[at + cut :])
    try:
        assert read_incidents([str(path)]).incidents
    except InputError as error:
        assert str(path) in str(error)
