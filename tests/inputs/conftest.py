import pytest

from guard_telemetry.power.logs.parse import read_log
from guard_telemetry.replay.trace import ReadOptions, read_trace


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("inputs") / "file"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


@pytest.fixture(scope="session")
def log_of(saved):
    return lambda content, *options: read_log(saved(content), *options)


@pytest.fixture(scope="session")
def trace_of(saved):
    return lambda content, **options: read_trace(saved(content), ReadOptions(**options))
