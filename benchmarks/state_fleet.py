"""A fleet of 1,000 engines in a real Redis: reading it, scraping it, and the daemon at rest."""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import redis

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from guard_telemetry.sites import ENGINE_SITES
from guard_telemetry.state import StateReader, StateWriter
from guard_telemetry.state.guard import GuardState
from guard_telemetry.state.record import Status, encode, new_record
from tests.daemon.serving import Daemon
from tests.integration.services import Redis
from tests.power.scripted_nvml import ScriptedDriver

ENGINES, GPUS, REST_S = 1000, 8, 12
OTHER_KEYS = 1_000_000
EXAMPLE = Path(__file__).resolve().parents[1] / "tests" / "data" / "state-v1" / "example.json"


def fill(client, engines, with_ranks, hosts=1):
    """Records like a real vLLM's, spread over hosts of which this is the first."""
    fields, batch = json.loads(EXAMPLE.read_text()), client.pipeline(transaction=False)
    del fields["ts"], fields["engine_id"], fields["host"]
    for number in range(engines):
        id_, host = f"e{number}", {"host": f"h{number % hosts}"} if number % hosts else {}
        batch.set(
            f"engine_state:{id_}", encode(new_record(id_, Status.READY, fields | host)), px=5000
        )
        if with_ranks:
            rank = GuardState(id_, 0, True, "warn", None, ENGINE_SITES, {}, 1, 1, 1, True, False)
            record = {"ts": time.time(), **rank.to_record(), **host}
            batch.set(f"engine_guard:{id_}.0", encode(record), px=5000)
    batch.execute()


def elapsed_s(function):
    start_s = time.perf_counter()
    function()
    return time.perf_counter() - start_s


def reading(server, client, with_ranks):
    reader = StateReader(server.uri, 5)

    def one_get_per_key():
        return {key: json.loads(client.get(key)) for key in client.scan_iter("engine_*", 5000)}

    ours_s, theirs_s = [], []
    for _ in range(11):
        fill(client, ENGINES, with_ranks)
        assert len(reader.read_all()) == ENGINES
        ours_s.append(elapsed_s(reader.read_all))
        theirs_s.append(elapsed_s(one_get_per_key))
    ours, theirs = statistics.median(ours_s), statistics.median(theirs_s)
    print(
        f"read_all, {'with' if with_ranks else 'without'} ranks: {ours * 1e3:.0f} ms, "
        f"{theirs / ours:.1f} times as fast as one GET per key ({theirs * 1e3:.0f} ms)"
    )


def crowded(server, client):
    """A router's reading, before and after Redis gains a million keys that are not ours."""
    writers = [StateWriter(server.uri, f"e{number}") for number in range(100)]
    record = json.loads(EXAMPLE.read_text())

    def median_s(read):
        times_s = []
        for _ in range(5):
            for writer in writers:
                writer.publish(record)
            times_s.append(elapsed_s(read))
        return statistics.median(times_s)

    client.flushall()
    with contextlib.closing(StateReader(server.uri, 60)) as reader:
        alone_s = median_s(reader.read_all)
        for start in range(0, OTHER_KEYS, 100_000):
            script = "for n = ARGV[1], ARGV[1] + 99999 do redis.call('set', 'k' .. n, '') end"
            client.eval(script, 0, start)
        first_s = elapsed_s(reader.read_all)
        crowded_s = median_s(reader.read_all)
        assert len(reader.read_all()) == len(writers)
    print(
        f"read_all of {len(writers)} engines: {alone_s * 1e3:.1f} ms; beside {OTHER_KEYS:,} keys, "
        f"{crowded_s / alone_s:.2f} times that, after a first reading of {first_s:.2f} s"
    )


def scraping(server, client):
    with Daemon(server.uri) as daemon:
        times_s = []
        for _ in range(5):
            time.sleep(1)  # so that each scrape reads the store again
            fill(client, ENGINES, with_ranks=True)
            times_s.append(elapsed_s(lambda: daemon.get("/metrics")))
        text = daemon.get("/metrics")[1]
        assert text.count("\nguard_telemetry_engine_up") == ENGINES
        series = text.count("\nguard_")
        print(f"scrape: {series:,} series in {statistics.median(times_s):.2f} s")


def resting(server, client, engines, hosts):
    client.flushall()
    fill(client, engines, True, hosts)
    with Daemon(server.uri) as daemon:
        daemon.get("/state")

        def cpu_s():
            threads = Path(f"/proc/{daemon.process.pid}/task").glob("*/schedstat")
            return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9

        time.sleep(0.5)
        before_s, start_s = cpu_s(), time.monotonic()
        while time.monotonic() < start_s + REST_S:
            fill(client, engines, True, hosts)
            time.sleep(1)
        share = (cpu_s() - before_s) / (time.monotonic() - start_s)
    print(f"at rest, {engines // hosts} of {engines} engines on this host: {share:.2%} of a core")


def main():
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(Redis(folder))
        client = redis.Redis.from_url(server.uri)
        driver = ScriptedDriver.create(folder)
        for _ in range(GPUS):
            driver.add()
        os.environ.update(driver.env)
        for with_ranks in (False, True):
            reading(server, client, with_ranks)
        scraping(server, client)
        for engines, hosts in [(GPUS, 1), (ENGINES, ENGINES // GPUS), (ENGINES, 1)]:
            resting(server, client, engines, hosts)
        crowded(server, client)


if __name__ == "__main__":
    main()
