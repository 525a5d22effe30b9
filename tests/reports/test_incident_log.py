import fcntl
import gzip
import json
import os
import socket
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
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
from guard_telemetry.reports.reading import MAX_LINE_CHARS, MAX_LINES, Skipped, read_incidents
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
    skipped = Skipped()
    assert (len(list(read_incidents([path, path + ".1"], skipped))), skipped.count) == (400, 0)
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
        assert list(read_incidents([str(path)]))
    except InputError as error:
        assert str(path) in str(error)


def test_anothers_lock_on_the_log_stops_neither_reports_nor_raise(start, tmp_path):
    with open(tmp_path / "log", "w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        start(LOG=tmp_path / "log", MODE="raise")
        gt.check("mine", torch.tensor([-1]), low=0, high=9, fill=0)
        assert gt.drain(30)
        with pytest.raises(gt.GuardError):
            gt.check_pending()
        assert json.loads((tmp_path / "log").read_text())["site"] == "mine"


def test_a_named_pipe_gets_each_line_and_stays_open_in_between(tmp_path, caplog):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as pipe:
        log = IncidentLog(str(tmp_path / "pipe"), "warn", {})
        assert pipe.read() is None  # and not the end of the file
        log.write(Violation("token_ids", 1))
        assert json.loads(pipe.read())["kind"] == "violation"
        for _ in range(1000):  # with nobody reading
            log.write(Violation("token_ids", 1))
        assert caplog.text.count("nobody is reading it") == 1


@pytest.mark.parametrize("kind", ["pipe", "socket", "file"])
def test_standard_output_takes_the_log_whatever_it_is(kind, tmp_path):
    code = (
        "from guard_telemetry.reports.incident_log import *; print('before', flush=True); "
        "IncidentLog('/dev/stdout', 'warn', {}).write(Violation('mine', 1)); print('after')"
    )
    if kind == "file":
        ends = [os.open(tmp_path / "out", os.O_RDWR | os.O_CREAT) for _ in range(2)]
    else:
        ends = os.pipe() if kind == "pipe" else [end.detach() for end in socket.socketpair()]
    subprocess.run([sys.executable, "-c", code], stdout=ends[1], check=True)
    os.close(ends[1])
    with open(ends[0]) as output:
        before, line, after = output.read().splitlines()
    assert (before, json.loads(line)["site"], after) == ("before", "mine", "after")


def test_a_link_to_the_log_survives_its_rotation(tmp_path, monkeypatch):
    monkeypatch.setattr(incidents, "MAX_FILE_BYTES", 600)
    (tmp_path / "link").symlink_to(tmp_path / "target")
    log = IncidentLog(str(tmp_path / "link"), "warn", {})
    for step in range(3):
        log.write(Violation("token_ids", 1, step=step))
    assert (tmp_path / "link").is_symlink()
    steps = [json.loads((tmp_path / name).read_text())["step"] for name in ("target.1", "target")]
    assert steps == [1, 2]


def test_equal_lines_of_one_log_all_count_and_its_copy_adds_nothing(tmp_path, capsys):
    line = STORED.read_text().splitlines(keepends=True)[0]
    (tmp_path / "log").write_text(line * 3)
    (tmp_path / "older copy").write_text(line * 2)
    assert summary(capsys, tmp_path / "older copy", tmp_path / "log")["sites"][0]["reports"] == 3


@pytest.mark.parametrize("flags", [[], ["--json"], ["--report"]], ids=str)
def test_a_log_of_the_most_lines_would_be_read_in_under_500_mb(flags, tmp_path, monkeypatch):
    line, lines = STORED.read_text().splitlines(keepends=True)[0], 6000
    (tmp_path / "log").write_text("".join(line.replace("-a-", f"-{n}-") for n in range(lines)))
    with open(os.devnull, "w") as nowhere:
        monkeypatch.setattr(sys, "stdout", nowhere)
        main(["incidents", str(STORED), *flags])  # so that its imports are not counted
        tracemalloc.start()
        try:
            assert main(["incidents", str(tmp_path / "log"), *flags]) == 0
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert peak_bytes / lines * MAX_LINES < 450e6


@pytest.mark.parametrize(
    ("since", "count"),
    [
        ("2026-12-25", 3),
        ("2026-12-25 13:31:51.464", 2),
        ("2026-12-25T13:31:51.464Z", 2),
        ("2026-12-25T14:31:51.464+01:00", 2),
        ("2026-12-25 13:32 UTC", 0),
    ],
)
def test_since_keeps_what_came_at_that_time_or_later(since, count, capsys):
    assert len(summary(capsys, STORED, "--since", since)["incidents"]) == count


def test_since_takes_a_time_ago_and_refuses_what_is_no_time(tmp_path, capsys):
    old = {"format": 1, "site": "old", "count": 1}
    old["time"] = (datetime.now(timezone.utc) - timedelta(hours=2)).isoformat()
    (tmp_path / "log").write_text(json.dumps(old) + "\n")
    found = [summary(capsys, tmp_path / "log", "--since", ago)["sites"] for ago in ("90m", "1d")]
    assert [len(sites) for sites in found] == [0, 1]
    assert main(["incidents", str(STORED), "--since", "lately"]) == 2
    assert "use 30m" in capsys.readouterr().err


def test_a_request_id_that_is_no_unicode_does_not_cost_its_line(tmp_path, capsys):
    log = IncidentLog(str(tmp_path / "log"), "warn", {})
    log.write(Violation("token_ids", 1, 0, -1, 0, 9, 1, request_id="a\ud800b\N{SLOTH}"))
    (incident,) = summary(capsys, tmp_path / "log")["incidents"]
    assert incident["request_id"] == "a?b\N{SLOTH}"


SHARED_OUTPUT = """
import os
from guard_telemetry.reports.incident_log import IncidentLog

def write_and_let_the_engine_log(descriptor, data, write=os.write):
    written = write(descriptor, data)
    write(1, b"INFO a line of the engine\\n")
    return written

os.write = write_and_let_the_engine_log
IncidentLog("/dev/stdout", "warn", {}).append(b"x" * 30_000 + b"\\n")
"""


@pytest.mark.parametrize("redirect", ["| cat >", ">"], ids=["pipe", "file"])
def test_a_long_line_stays_whole_on_an_output_that_others_write_to(redirect, tmp_path):
    command = f'"$0" -c "$1" {redirect} "$2"'
    subprocess.run(["sh", "-c", command, sys.executable, SHARED_OUTPUT, tmp_path / "out"])
    assert (tmp_path / "out").read_text().splitlines() == [
        "x" * 30_000,
        "INFO a line of the engine",
    ]
