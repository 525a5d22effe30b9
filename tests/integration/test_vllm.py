import pytest

from tests.integration.end_to_end import EndToEnd
from tests.integration.servers import VLLM_V1, VLLM_V2


@pytest.mark.parametrize("engine", [VLLM_V1, VLLM_V2], ids=str)
class TestVllmServe(EndToEnd):
    pass
