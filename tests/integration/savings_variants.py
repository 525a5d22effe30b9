"""The savings in SGLang's other layouts. Each needs a server, so they run only when named:

pytest tests/integration/savings_variants.py
"""

from tests.integration.savings_cases import SleepingSglang
from tests.integration.sglang_variants import tiny_model  # noqa: F401


class TestOneRank(SleepingSglang):
    pass


class TestTensorParallelWithSharedMemorySync(SleepingSglang):
    ARGS = ("--tp-size", "2")
    ENV = (("SGLANG_OPT_SCHEDULER_SHM_SYNC", "1"),)
    RANKS = 2


class TestPipelineParallelWithSglangsOwnSleeper(SleepingSglang):
    ARGS = ("--pp-size", "2", "--sleep-on-idle")
    RANKS = 2
