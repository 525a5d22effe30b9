"""Other people's real logs give the figures that were worked out for them independently."""

import json

import pytest

COLUMNS = {
    "epoch_prefix_noheader_nounits.csv": "time,index,power.draw,_,clocks.gr,utilization.gpu",
    "noheader_units_5s.csv": "timestamp,utilization.gpu,_,memory.used,_,temperature.gpu,power.draw",
    "power_only_noheader.txt": "power.draw",
}


@pytest.fixture
def logs(samples):
    expected = json.loads((samples / "power" / "EXPECTED.json").read_text())
    return [
        ((samples / "power" / name, *(["--columns", COLUMNS[name]] if name in COLUMNS else [])), it)
        for name, it in expected.items()
    ]


def test_every_real_log_gives_its_expected_figures(logs, powerlog):
    for words, expected in logs:
        report = powerlog("report", *words, "--json").json
        assert report["skipped_rows"] == 0
        for gpu, figures in zip(report["gpus"], expected["gpus"], strict=True):
            for name, value in figures.items():
                close = (
                    pytest.approx(value, abs=0.002 + 1e-6 * value)
                    if isinstance(value, float)
                    else value
                )
                assert gpu[name] == close, (words, name)


def test_every_real_log_gives_its_expected_verdict(logs, powerlog):
    judged = [(words, expected["verdict"]) for words, expected in logs if "verdict" in expected]
    assert judged
    for words, verdict in judged:
        result = powerlog("verify", *words, "--interval", 1, "--json")
        assert (result.json["verdict"], result.status) == (
            verdict,
            0 if verdict == "recovered" else 3,
        )
