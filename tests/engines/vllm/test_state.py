import sys
from types import SimpleNamespace

from guard_telemetry.engines.vllm import seams, state
from guard_telemetry.state import StateReader


def test_a_failing_core_leaves_its_last_record_before_it_tells_the_server(tmp_path, monkeypatch):
    reader = StateReader(tmp_path.as_uri(), 600, with_dead=True)

    class EngineCoreProc:
        def _send_engine_dead(self):
            return reader.read_all()

    module = SimpleNamespace(EngineCoreProc=EngineCoreProc)
    monkeypatch.setitem(sys.modules, seams.CORE_PROCESS.owner.partition(":")[0], module)
    monkeypatch.setattr(state, "_starting", {})
    monkeypatch.setattr("guard_telemetry.state.pump.CLOSE_TIMEOUT_S", 60)
    monkeypatch.setenv(state._ID_FOR_WORKERS, "")
    monkeypatch.setenv("AGENTIC_ENGINE_STATE_URI", tmp_path.as_uri())
    config = SimpleNamespace(
        model_config=SimpleNamespace(served_model_name="m"),
        parallel_config=SimpleNamespace(data_parallel_index=0, node_rank_within_dp=0, world_size=1),
        kv_transfer_config=None,
    )
    state._before_executor(object(), config)
    try:
        raise RuntimeError("CUDA error")
    except RuntimeError:
        (last,) = EngineCoreProc()._send_engine_dead().values()
    assert (last["status"], last["reason"]) == ("dead", "RuntimeError: CUDA error")
