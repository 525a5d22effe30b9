"""VLLM_E2_GUARD_SAVE on real engines. SGLang's further layouts are in savings_variants.py."""

from tests.integration.end_to_end import command
from tests.integration.savings_cases import SleepingSglang, savings_in, worker_variables
from tests.integration.servers import VLLM_V1
from tests.integration.sglang_cases import assert_overflowing_embeddings_are_a_400
from tests.integration.sglang_variants import TINY_QWEN, tiny_model  # noqa: F401


class TestDataParallelAttention(SleepingSglang):
    ARGS = ("--tp-size", "2", "--attn-dp-size", "2", "--disable-overlap-schedule")
    RANKS = 2
    INBOXES = 2

    def test_the_idle_all_gather_stops_and_a_health_probe_does_not_restart_it(self, server):
        self.wait_until_asleep(server)
        gathers = (server.folder / "gathers").stat().st_size
        assert [server.get("/health")[0] for _ in range(3)] == [200] * 3  # each waits out a nap
        assert (server.folder / "gathers").stat().st_size == gathers > 0

    def test_embeddings_that_overflow_are_their_clients_error(self, server):
        assert_overflowing_embeddings_are_a_400(server, TINY_QWEN["hidden_size"])

    def test_the_doctor_knows_that_health_runs_no_model(self, server):
        assert "/health runs no forward pass" in command("doctor", "--url", server.url).stdout


def test_vllm_lists_its_savings_and_its_workers_start_without_the_boost(launch):
    with launch(VLLM_V1, {"VLLM_E2_GUARD_SAVE": "max"}) as server:
        assert "idle tail=0s" in server.log
        listed = savings_in(server)
        assert {name for name, _ in listed} == {
            *("reader_tail", "driver_boost", "sleeping_loop", "health")
        }
        assert ("reader_tail", True) in listed
        assert [each["CUDA_DISABLE_PERF_BOOST"] for each in worker_variables(server)] == ["1"]

        server.process.terminate()  # a clean stop, though vLLM kills its engine at once
        server.wait_for_exit(60)
        assert "bounds-guard crash" not in server.log and not list(server.history.glob("*/*"))
