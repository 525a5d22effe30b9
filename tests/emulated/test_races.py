"""The racing tests of tests/gpu notice when our kernels lose an atomic, or their barriers."""

import re
from pathlib import Path

import pytest
import triton  # noqa: F401  (once, before the forks)

import guard_telemetry
from tests.emulated import device
from tests.emulated.forked import Forked

PACKAGE = Path(guard_telemetry.__file__).parent


def kind_of_removal(line):
    """Memory is sequentially consistent here, so an exchange with no result is only a store."""
    return "update" if line.strip().startswith("tl.atomic_xchg") else "atomic"


ATOMICS = {
    text.strip(): f"{kind_of_removal(text)} {path.name}:{number}"
    for path in sorted(PACKAGE.rglob("*.py"))
    for number, text in enumerate(path.read_text().splitlines(), start=1)
    if re.search(r"\btl\.atomic_", text)
}
# Triton's own go too. The layout that it now picks gets by without ours, so each of those is held
# by tests/device/test_barriers.py.
REMOVALS = ATOMICS | {"the barriers": "barrier *"}


def run_the_racing_tests(_, removed):
    device.remove_instructions(removed)
    return pytest.main([str(PACKAGE.parent / "tests" / "gpu"), "-x", "-k", "racing"])


def test_they_pass_when_nothing_is_removed(tmp_path):
    assert ATOMICS
    with Forked(tmp_path / "log") as child:
        assert child.call(run_the_racing_tests, removed="") == pytest.ExitCode.OK, child.log


@pytest.mark.parametrize("removed", REMOVALS.values(), ids=REMOVALS)
def test_a_removal_fails_them(removed, tmp_path):
    with Forked(tmp_path / "log") as child:
        assert child.call(run_the_racing_tests, removed) == pytest.ExitCode.TESTS_FAILED, child.log
