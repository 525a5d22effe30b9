import os
import socket
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from guard_telemetry.daemon.collector import Collector
from guard_telemetry.daemon.energy import EnergyLedger
from guard_telemetry.daemon.engines import EngineTracker
from guard_telemetry.daemon.monitor import Monitor
from guard_telemetry.power.record.nvml import Nvml
from guard_telemetry.state import GuardState, StateWriter, Status
from guard_telemetry.state.record import new_record
from tests.power.scripted_nvml import BUSY, IDLE, STUCK, driver, state  # noqa: F401


class Host:
    """The daemon's monitor over a file store, on a clock that the test moves."""

    def __init__(self, folder, sample_gpus=list, all_hosts=False):
        self.folder, self.uri, self.now_s = folder, folder.as_uri(), 0.0
        tracker = EngineTracker(self.uri, None if all_hosts else socket.gethostname(), 600)
        self.monitor = Monitor(tracker, EnergyLedger(30), sample_gpus, lambda: self.now_s)

    def engine(self, engine_id="a", status=Status.READY, **fields):
        StateWriter(self.uri, engine_id).publish(new_record(engine_id, status, fields))

    def rank(self, engine_id="a", rank=0, **fields):
        record = GuardState(engine_id, rank, True, sites=["token_ids"]).to_record()
        StateWriter(self.uri, engine_id, rank=rank).publish(record | fields)

    def scrape(self, after_s=1):
        """{(name, *label values in the order of their names): value}"""
        self.now_s += after_s
        text = generate_latest(Collector(self.monitor)).decode()
        return {
            (s.name.removeprefix("guard_telemetry_"), *s.labels.values()): s.value
            for family in text_string_to_metric_families(text)
            for s in family.samples
        }


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path / "store")


@pytest.fixture
def gpu(driver):  # noqa: F811
    return driver.add(uuid="GPU-a", pids=[1])


@pytest.fixture
def gpu_host(tmp_path, gpu):
    with Nvml() as nvml:
        yield Host(tmp_path, nvml.sample)


def engines_in(series):
    return {key[1] for key in series if key[0] == "engine_up"}


def idle_for(host, idle_s, scrapes=4):
    for _ in range(scrapes):
        host.engine(idle_s=idle_s)
        host.rank(gpu_uuid="GPU-a")
        series = host.scrape()
    return series.get(("gpu_hot_idle", "0", "GPU-a"))


def test_what_is_unknown_is_left_out_and_any_id_is_a_label(host):
    engine_id = 'a"} 1\\'
    host.engine(engine_id, num_running=2, kv_pool_used_frac={"swa": 0.5, "mamba": None})
    series = host.scrape()
    assert series["engine_running_requests", engine_id] == 2
    assert series["engine_kv_pool_used_ratio", engine_id, "swa"] == 0.5
    assert not {"engine_kv_blocks", "engine_lora_slots"} & {key[0] for key in series}


def test_only_this_hosts_engines_are_exported_containers_included(gpu_host):
    gpu_host.engine("here")
    gpu_host.engine("there", host="other")
    gpu_host.rank("there", host="other", gpu_uuid="GPU-z")
    gpu_host.engine("boxed", host="3f2a9c")
    assert engines_in(gpu_host.scrape()) == {"here"}
    gpu_host.rank("boxed", host="3f2a9c", gpu_uuid="GPU-a")
    gpu_host.scrape()
    assert engines_in(gpu_host.scrape()) == {"here", "boxed"}
    assert engines_in(Host(gpu_host.folder, all_hosts=True).scrape()) == {"here", "there", "boxed"}


def test_an_engine_is_guarded_only_if_every_rank_is_on_whatever_host(host):
    host.engine(status=Status.STARTING, num_ranks=2)
    assert ("engine_guarded", "a") not in host.scrape()
    host.engine(num_ranks=2)
    host.rank()
    assert host.scrape()["engine_guarded", "a"] == 0
    host.rank(rank=1, host="other")
    series = host.scrape()
    assert series["engine_guarded", "a"] == 1
    assert ("guard_active", "a", "1") not in series
    host.rank(failing=True)
    assert host.scrape()["engine_guarded", "a"] == 0


def test_a_dead_engine_keeps_its_counts_but_not_its_load_and_then_goes(host):
    host.engine(num_running=2, generated_tokens_total=9)
    host.rank(violations={"token_ids": 1})
    host.scrape()
    for name in os.listdir(host.folder):
        (host.folder / name).unlink()
    series = host.scrape(after_s=500)
    assert series["engine_up", "a"] == 0
    assert series["violations_total", "a", "0", "token_ids"] == 1
    assert series["engine_generated_tokens_total", "a"] == 9
    assert not {"engine_running_requests", "guard_active"} & {key[0] for key in series}
    assert not any("a" in key for key in host.scrape(after_s=101))


def test_a_hit_and_a_death_between_two_scrapes_are_not_missed(host):
    host.engine()
    for count in (0, 0, 1):
        host.rank(violations={"token_ids": count})
        host.monitor.poll()
    for name in os.listdir(host.folder):
        (host.folder / name).unlink()
    series = host.scrape()
    assert (series["engine_up", "a"], series["violations_total", "a", "0", "token_ids"]) == (0, 1)


def test_a_hit_from_before_the_first_reading_is_found_and_survives_a_restart(host):
    host.rank(ts=time.time() - 30, violations={"token_ids": 1}, pid=1)
    assert host.scrape()["violations_total", "a", "0", "token_ids"] == 1
    for count in (0, 2):
        host.rank(violations={"token_ids": count}, pid=2)
        assert host.scrape()["violations_total", "a", "0", "token_ids"] == 1 + count


def test_an_outage_is_not_an_engines_death(host):
    host.engine()
    host.scrape()
    host.folder.rename(host.folder.with_name("moved"))
    host.folder.touch()
    series = host.scrape()
    assert (series["store_up",], engines_in(series)) == (0, set())


def test_energy_is_split_into_tokens_and_idle_time(gpu_host, gpu):
    for energy_j, tokens, idle_s in [(0, 0, 0), (600, 200, 0), (800, 200, 1), (850, 200, 3)]:
        gpu.set(energy_mj=(5000 + energy_j) * 1000)
        gpu_host.engine(generated_tokens_total=tokens, idle_s=idle_s)
        gpu_host.rank(gpu_uuid="GPU-a")
        series = gpu_host.scrape(after_s=2)
    assert series["engine_energy_joules_total", "a"] == 850
    assert series["engine_joules_per_token", "a"] == 850 / 200
    assert series["gpu_idle_energy_joules_total", "0", "GPU-a"] == 100 + 50


def test_a_card_without_a_counter_is_integrated_and_shared_by_its_engines(gpu_host, gpu):
    gpu.set(**BUSY, energy_mj=-3)
    for _ in range(3):
        for engine_id in "ab":
            gpu_host.engine(engine_id)
            gpu_host.rank(engine_id, gpu_uuid="GPU-a")
        series = gpu_host.scrape()
    assert series["gpu_energy_joules_total", "0", "GPU-a"] == 2 * 340
    assert series["engine_energy_joules_total", "b"] == 340


def test_a_stuck_card_is_hot_once_its_engine_has_idled_long_enough(gpu_host, gpu):
    gpu.set(**STUCK)
    assert ("gpu_hot_idle", "0", "GPU-a") not in gpu_host.scrape()
    assert [idle_for(gpu_host, idle_s) for idle_s in (0, 29, 31)] == [0, 0, 1]
    gpu.set(**IDLE)
    assert idle_for(gpu_host, 40) == 0
    gpu.set(**STUCK)
    assert idle_for(gpu_host, 50, scrapes=2) == 0  # a blip


def test_a_card_that_idles_in_p0_is_hot_only_against_its_own_level(driver, tmp_path):  # noqa: F811
    card = driver.add(**state(122, 0, 1980, 2619, 0, 5), uuid="GPU-a", name="NVIDIA H100", pids=[1])
    with Nvml() as nvml:
        host = Host(tmp_path, nvml.sample)
        assert idle_for(host, 60) is None
        card.set(**state(72, 0, 345, 2619, 0, 5))
        assert idle_for(host, 60) == 0
        card.set(**state(140, 0, 1980, 2619, 0, 5))
        assert idle_for(host, 60) == 1
        card.set(utilization_pct=100, pids=[1, 2])  # another program's work
        assert idle_for(host, 60) is None


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)
ENGINE_FIELDS = ["status", "host", "model", "num_ranks", "idle_s", "generated_tokens_total"]
RANK_FIELDS = ["gpu_uuid", "host", "sites", "violations", "polls", "active", "mode", "pid"]


def test_no_record_breaks_a_scrape(gpu_host):
    @given(
        st.dictionaries(st.sampled_from([*ENGINE_FIELDS, "forward_s_total"]), VALUES),
        st.dictionaries(st.sampled_from(RANK_FIELDS), VALUES),
    )
    def check(engine_fields, rank_fields):
        gpu_host.engine("good")
        StateWriter(gpu_host.uri, "a").publish(engine_fields)
        gpu_host.rank(**{"gpu_uuid": "GPU-a"} | rank_fields)
        assert "good" in engines_in(gpu_host.scrape())
        assert "good" in gpu_host.monitor.document()["engines"]

    check()
