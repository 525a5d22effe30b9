"""report, verify, compare and plot, as a user runs them."""

import io
import sys
from xml.etree import ElementTree

import pytest

from tests.power.made_up import LOAD, P2, P8, record

WORK = ((5, P8), (10, LOAD))


@pytest.fixture
def stuck(tmp_path):
    return record(tmp_path / "stuck.csv", *WORK, (40, P2), label="always-poll")


@pytest.fixture
def recovered(tmp_path):
    return record(tmp_path / "recovered.csv", *WORK, (5, P2), (35, P8))


def test_report_gives_phases_energy_pstates_and_each_recovery(powerlog, tmp_path):
    path = record(tmp_path / "a", *WORK, (5, P2), (10, P8), (10, LOAD), (7, P2), (10, P8))
    report = powerlog("report", path, "--json").json
    (gpu,) = report["gpus"]
    assert [(p["kind"], p["start_s"], p["end_s"], p["recovery_s"]) for p in gpu["phases"]] == [
        ("idle", 0, 4, None),
        ("load", 4, 14, 6),
        ("idle", 14, 29, None),
        ("load", 29, 39, 8),
        ("idle", 39, 56, None),
    ]
    energy_j = 24 * 21 + 20 * 340 + 12 * 112
    assert gpu["energy_j"] == report["total"]["energy_j"] == energy_j
    assert gpu["load"]["energy_j"] + gpu["idle"]["energy_j"] == energy_j
    assert gpu["mean_power_w"] == pytest.approx(energy_j / 56, abs=1e-3)
    assert (gpu["pstate_samples"], gpu["pstate_s"]) == ({"P2": 32, "P8": 25}, {"P2": 32, "P8": 24})
    assert "P2 32.0 s, P8 24.0 s" in powerlog("report", path).out


def test_the_mean_is_weighted_by_time_and_standard_input_is_read(powerlog, monkeypatch):
    text = b"timestamp,power.draw\n0,100\n1,100\n2,10\n6,10\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text))))
    (gpu,) = powerlog("report", "-", "--json").json["gpus"]
    assert (gpu["mean_power_w"], gpu["sample_mean_power_w"]) == (32.5, 55)


def test_the_energy_counter_is_shown_where_it_disagrees_and_survives_a_restart(powerlog, tmp_path):
    counts = [(1, P8 | {"energy_j": joules}) for joules in (9e9, 9e9 + 10, 0, 10, 20)]
    assert "counter gives 30 J" in powerlog("report", record(tmp_path / "a", *counts)).out


@pytest.mark.parametrize("command", ["report", "verify", "diagnose"])
def test_a_recording_names_a_lost_card_as_lost(powerlog, tmp_path, command):
    path = record(tmp_path / "a", *WORK, (1, {"status": "lost"}))
    assert "the card is lost" in powerlog(command, path).out


def test_verify_exits_by_its_verdict(powerlog, stuck, recovered):
    assert powerlog("verify", recovered).status == 0
    assert powerlog("verify", recovered, "--within", 5).status == 1
    assert powerlog("verify", stuck, "--within", 60).status == 3
    assert powerlog("verify", stuck, "--max-idle-w", 120).status == 0
    result = powerlog("verify", stuck, "--baseline", recovered)
    assert result.status == 1
    assert "awake for 40 s after the load, at P2, 1695 MHz, 112 W; idle is P8" in result.out


def test_compare_gives_what_each_run_saves_against_the_first(powerlog, stuck, recovered):
    words = ("compare", stuck, recovered, "--idle-hours", 12, "--price", 0.3)
    first, second = powerlog(*words, "--json").json["runs"]
    assert (first["verdict"], first["idle_saved_w"]) == ("stuck", None)
    saved = [second[key] for key in ("idle_saved_w", "saved_kwh_per_year", "saved_cost_per_year")]
    assert saved == [91, 398.6, 119.57]
    assert "399 kWh" in powerlog(*words).out


def test_no_saving_is_claimed_for_a_run_under_load_or_against_a_model(powerlog, stuck, tmp_path):
    loaded = record(tmp_path / "a", *WORK)
    modelled = record(tmp_path / "b", *WORK, (40, P8), simulated=True)
    for run in powerlog("compare", stuck, loaded, modelled, "--json").json["runs"][1:]:
        assert (run["idle_saved_w"], len(run["notes"])) == (None, 1)


@pytest.mark.parametrize("command", ["report", "verify", "compare", "diagnose"])
@pytest.mark.parametrize("simulated", [True, False])
def test_simulated_watts_are_always_marked(powerlog, tmp_path, command, simulated):
    path = record(tmp_path / "a", *WORK, (40, P8), simulated=simulated)
    words = (command, path, path) if command == "compare" else (command, path)
    assert ("simulated:" in powerlog(*words).out) is simulated
    assert powerlog(*words, "--json").json["simulated"] is simulated


def test_a_plot_shows_the_verdict_the_recovery_and_a_label_as_text(powerlog, stuck, tmp_path):
    label = r"$\nope$ <b>&"
    path = record(tmp_path / "a", *WORK, (5, P2), (9, P8), label=label, simulated=True)
    assert "simulated" in powerlog("plot", stuck, path, "-o", tmp_path / "a.svg").out
    text = " ".join(ElementTree.parse(tmp_path / "a.svg").getroot().itertext())
    for words in (f"SIMULATED: {label}", "idle after 6.0 s", "stuck: awake", "P-state", "SM clock"):
        assert words in text


def test_a_plot_overwrites_nothing_unasked(powerlog, tmp_path):
    (tmp_path / "log").write_text("power.draw\n" + "20\n" * 5000)
    (picture := tmp_path / "a.png").write_text("precious")
    assert powerlog("plot", tmp_path / "log", "-o", picture).status == 2
    assert picture.read_text() == "precious"
    assert powerlog("plot", tmp_path / "log", "-o", picture, "--force").status == 0
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_plot_names_its_extra_where_matplotlib_is_missing(powerlog, stuck, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = powerlog("plot", stuck, "-o", tmp_path / "a.png")
    assert (result.status, "[plot]" in result.err) == (2, True)


def test_text_from_a_file_cannot_drive_the_terminal(powerlog, tmp_path):
    (tmp_path / "a").write_text("name,power.draw\n\x1b]0;x\x07[red],20\n")
    out = powerlog("report", tmp_path / "a").out
    assert "\x1b" not in out
    assert "[red]" in out
