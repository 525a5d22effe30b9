"""Replay beside NVIDIA Dynamo's mock engine: the same results, and the time that each takes.

    python benchmarks/replay.py [TRACE...]

With no TRACE it makes three of its own. Dynamo goes in an environment of its own, which
DYNAMO_PYTHON names; without it, only replay's own scaling is measured:

    python -m venv dynamo
    dynamo/bin/pip install ai-dynamo-runtime==1.6.1
    dynamo/bin/pip install --no-deps ai-dynamo==1.6.1
    DYNAMO_PYTHON=dynamo/bin/python python benchmarks/replay.py

Exits with 1 if counts differ, if another figure is off by over 5%, or if scaling is missed.
"""

import itertools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

from guard_telemetry.cli.display import console, table
from guard_telemetry.replay.energy import Deployment, compare_policies
from guard_telemetry.replay.fleet import Fleet, serve
from guard_telemetry.replay.records import EngineConfig, SchedulePolicy
from guard_telemetry.replay.trace import ReadOptions, read_trace, synthesize

ROUNDS = 5
HASH_TOKENS = EngineConfig.hash_tokens

DYNAMO = """
import json, sys, time
from dynamo.replay import run_trace_replay
path, engine = sys.argv[1], json.loads(sys.argv[2])
for _ in sys.stdin:
    began = time.perf_counter(), time.process_time()
    s = run_trace_replay(path, trace_block_size=512, extra_engine_args={"engine": engine}).summary
    print("result", json.dumps({
        "wall_s": time.perf_counter() - began[0],
        "cpu_s": time.process_time() - began[1],
        "counts": [s["completed_requests"], s["total_input_tokens"], s["total_output_tokens"]],
        "reuse": s["first_admission_prefix_cache_reused_ratio"],
        "duration_s": s["duration_ms"] / 1000,
        "ttft_s": s["mean_ttft_ms"] / 1000,
    }), flush=True)
"""


def write_mooncake(requests, path):
    """Dynamo needs hash ids on every row, so a request with none gets ids of its own."""
    fresh = itertools.count(1 << 30)
    with open(path, "w") as file:
        for request in requests:
            hashes = -(-request.input_tokens // HASH_TOKENS)
            row = {
                "timestamp": round(request.arrival_s * 1000, 6),
                "input_length": request.input_tokens,
                "output_length": request.output_tokens,
                "hash_ids": request.hash_ids or list(itertools.islice(fresh, hashes)),
            }
            print(json.dumps(row), file=file)


def conversations(seconds):
    """Steady traffic in which each prompt continues one of 200 documents."""
    rng = random.Random(0)
    requests = synthesize("steady", seconds, 1, ReadOptions(8000, 300)).requests
    for request in requests:
        hashes, document = -(-request.input_tokens // HASH_TOKENS), rng.randrange(200)
        shared = rng.randrange(hashes)
        ids = [(document if n < shared else 200 + request.id) * 256 + n for n in range(hashes)]
        yield request._replace(hash_ids=tuple(ids))


def replay(path, config):
    """All that the command does: read, schedule, and compare seven policies."""
    began = time.perf_counter(), time.process_time()
    service = serve(read_trace(str(path)).requests, Fleet(config))
    compare_policies(service, service.end_s, Deployment())
    return {
        "wall_s": time.perf_counter() - began[0],
        "cpu_s": time.process_time() - began[1],
        "counts": [service.completed, service.input_tokens, service.output_tokens],
        "reuse": service.reused_tokens / service.input_tokens,
        "duration_s": service.duration_s,
        "ttft_s": service.ttft.mean_s(),
    }


def side_by_side(python, path, config):
    """The two take turns, so that both meet the same noise. Each keeps its best times."""
    engine = {
        "backend": "sglang",
        "block_size": config.block_tokens,
        "num_gpu_blocks": config.kv_blocks,
        "max_num_seqs": config.max_running,
        "sglang": {
            "schedule_policy": "lpm" if config.order is SchedulePolicy.LONGEST_PREFIX else "fifo",
            "chunked_prefill_size": config.chunk_tokens,
        },
    }
    ours, theirs = [], []
    with subprocess.Popen(
        [python, "-c", DYNAMO, str(path), json.dumps(engine)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"DYN_LOG": "error"},
    ) as peer:
        results = (line.split(" ", 1)[1] for line in peer.stdout if line.startswith("result "))
        for _ in range(ROUNDS):
            print(file=peer.stdin, flush=True)
            theirs.append(json.loads(next(results, None) or sys.exit("Dynamo failed: see above")))
            ours.append(replay(path, config))
    return [
        runs[0] | {key: min(run[key] for run in runs) for key in ("wall_s", "cpu_s")}
        for runs in (ours, theirs)
    ]


def compare(python, traces, folder):
    rows, agrees = [], True
    for name, requests in traces.items():
        write_mooncake(requests, folder / "trace.jsonl")
        has_prefixes = any(request.hash_ids for request in requests)
        for order in SchedulePolicy if has_prefixes else [SchedulePolicy.FIRST_COME]:
            ours, theirs = side_by_side(python, folder / "trace.jsonl", EngineConfig(order=order))
            row = [name, order.value, "equal" if ours["counts"] == theirs["counts"] else "DIFFER"]
            agrees &= ours["counts"] == theirs["counts"]
            for key in ("reuse", "duration_s", "ttft_s"):
                error = (ours[key] - theirs[key]) / (theirs[key] or 1)
                agrees &= abs(error) <= 0.05
                row.append(f"{ours[key]:.4g} / {theirs[key]:.4g} ({error:+.1%})")
            for key in ("wall_s", "cpu_s"):
                row.append(f"{ours[key]:.2f} / {theirs[key]:.2f} ({ours[key] / theirs[key]:.2f}x)")
            rows.append(row)
    headers = ["trace", "order", "counts", "reuse", "duration s", "mean TTFT s", "wall s", "CPU s"]
    console().print("replay / Dynamo", table(headers, rows))
    return agrees


def scaling(folder):
    paths = [folder / "short.jsonl", folder / "long.jsonl"]
    requests = list(conversations(11_000))[:20_000]
    write_mooncake(requests[:2000], paths[0])
    write_mooncake(requests, paths[1])
    # Ten short runs around each long one, so that both meet the same stretch of noise.
    order = ([paths[0]] * 5 + [paths[1]] + [paths[0]] * 5) * 3
    runs = [(path, replay(path, EngineConfig())["cpu_s"]) for path in order]
    short_s, long_s = (statistics.mean(s for p, s in runs if p == path) for path in paths)
    print(f"2,000 requests: {short_s:.2f} s; 20,000: {long_s:.2f} s ({long_s / short_s:.1f}x)")

    peaks = []
    for output_tokens in (2000, 200_000):
        longer = [request._replace(output_tokens=output_tokens) for request in requests[:1000]]
        write_mooncake(longer, paths[0])
        tracemalloc.start()
        replay(paths[0], EngineConfig())
        peaks.append(tracemalloc.get_traced_memory()[1] / 2**20)
        tracemalloc.stop()
    print(f"peak memory for 2 million output tokens: {peaks[0]:.2f} MiB; 200: {peaks[1]:.2f} MiB")
    return long_s <= 12 * short_s and peaks[1] <= 1.2 * peaks[0]


def busy_day():
    requests = synthesize("steady", 86400, 0.5, ReadOptions()).requests
    began_s = time.process_time()
    service = serve(requests, Fleet())
    served_s = time.process_time()
    compare_policies(service, 86400, Deployment())
    print(
        f"a day of {len(requests):,} requests: {served_s - began_s:.1f} s to schedule, "
        f"{time.process_time() - served_s:.1f} s for seven policies"
    )


def main():
    traces = {Path(path).name: read_trace(path).requests for path in sys.argv[1:]} or {
        "steady": synthesize("steady", 500, 1, ReadOptions()).requests,
        "bursty": synthesize("bursty", 1800, 1, ReadOptions()).requests,
        "conversations": list(conversations(500)),
    }
    agrees = True
    with tempfile.TemporaryDirectory() as folder:
        if python := os.environ.get("DYNAMO_PYTHON"):
            agrees = compare(python, traces, Path(folder))
        else:
            print("Dynamo was not run: the top of this file says how to set DYNAMO_PYTHON.")
        scales = scaling(Path(folder))
    busy_day()
    return 0 if scales and agrees else 1


if __name__ == "__main__":
    sys.exit(main())
