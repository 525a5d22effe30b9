import json

import pytest

from guard_telemetry.cli.main import main
from guard_telemetry.engines.sglang import health


class Diagnosis:
    def __init__(self, status, document):
        self.status, self.json = status, document

    def at(self, level):
        """'message | remedy' of each finding of that level, one a line."""
        findings = (each for each in self.json["findings"] if each["level"] == level)
        return "\n".join(f"{each['message']} | {each['remedy']}" for each in findings)


@pytest.fixture
def doctor(capsys, monkeypatch):
    for name in ("VLLM_PLUGINS", "SGLANG_PLUGINS", "VLLM_USE_RUST_FRONTEND", health.GENERATES):
        monkeypatch.delenv(name, raising=False)

    def run(*words, **env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        status = main(["doctor", "--json", *words])
        document = json.loads(capsys.readouterr().out)
        assert all(each["remedy"] for each in document["findings"] if each["level"] != "ok")
        return Diagnosis(status, document)

    return run
