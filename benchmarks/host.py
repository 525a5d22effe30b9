"""Host time of the hooks in stock vLLM's V2 runner, in units of one of vLLM's own launches.

    tests/emulated/run benchmarks/host.py [CASE...] [--profile]

An engine decodes one request on the emulated device. Those steps are then played again with
vLLM's methods emptied and the driver returning at once, with and without the hooks that the
plugin installed. The unit is `BlockTables.compute_slot_mappings`, timed in turn with them.
Exits with 1 on a missed target.
"""

import argparse
import cProfile
import importlib
import inspect
import io
import pstats
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from support.tape import Tape
from support.targets import Figure, show
from support.timing import seconds_per_call

import guard_telemetry as gt
from guard_telemetry.sites import ENGINE_SITES
from tests.emulated import device
from tests.emulated.forked import Forked
from tests.emulated.vllm import platform
from tests.emulated.vllm.engine import Engine
from tests.emulated.vllm.scenarios import DENSE, SLIDING, Scenario

VLLM = "0.36.0"
STEPS = 8  # each with objects of its own, so that no cache is flattered
LAYERS = 20
STEP_TARGET, FIVE_SITES_TARGET = 2.5, 2
FIVE_SITES = {"VLLM_E2_GUARD_SKIP_SITES": ",".join(ENGINE_SITES[5:])}
AS_IN_PRODUCTION = {"VLLM_E2_GUARD_DRILL": "0", "VLLM_E2_GUARD_IDLE_TAIL": "2"}
TAPPED = ("vllm.v1.worker", "vllm.model_executor.models")


def with_groups(count):
    """vLLM makes one KV group for each layer of the repeating pattern."""
    pattern = ["sliding_attention"] * (count - 1) + ["full_attention"]
    return Scenario(
        SLIDING | {"num_hidden_layers": LAYERS, "layer_types": pattern * (LAYERS // count)}
    )


CASES = {
    "1": (with_groups(1), Figure("a step's hooks, 1 KV group", None, at_most=STEP_TARGET)),
    "4": (with_groups(4), Figure("4 groups", None, at_most=STEP_TARGET)),
    "10": (with_groups(10), Figure("10 groups", None, at_most=STEP_TARGET)),
    **{
        f"{count}-five": (
            replace(with_groups(count), env=FIVE_SITES),
            Figure(f"{count} with five sites", None, at_most=FIVE_SITES_TARGET),
        )
        for count in (1, 4, 10)
    },
    # In a graph, a draft's check costs the host nothing.
    "draft": (
        Scenario(DENSE | {"num_hidden_layers": LAYERS}, drafter="eagle", graphs="NONE"),
        Figure("a draft pass, eager", None, at_most=1),
    ),
}
GROWTH = Figure("10 groups / 1 group", None, at_most=1.2)


def start_engine(scenario, folder):
    importlib.import_module("vllm.model_executor.models.gemma2")
    importlib.import_module("vllm.v1.worker.gpu.spec_decode.eagle.speculator")
    tape = Tape(
        owner
        for name, module in list(sys.modules.items())
        if name.startswith(TAPPED)
        for owner in vars(module).values()
        if inspect.isclass(owner) and owner.__module__ == name
    )
    scenario = replace(scenario, mode=None, blocks=500, env=scenario.env | AS_IN_PRODUCTION)
    engine = Engine(scenario, folder)
    engine.tape = tape
    return engine


def record(engine):
    """The hooked calls of some decode steps, and how many steps or draft passes they are."""
    engine.submit(9, tokens=100)
    for _ in range(3):
        engine.front.step()
    device.take_calls()
    with engine.tape.recording() as calls:
        for _ in range(STEPS):
            engine.front.step()
    launches = our_launches()
    engine.tape.play(calls, with_hooks=True)
    if not launches or our_launches() != launches:
        raise RuntimeError(f"the tape lacks a hook: add its class's module to {TAPPED}")
    if not engine.scenario.drafter:
        return calls, STEPS
    passes = [c for call in calls for c in call.walk() if c.hooked.__name__ == "_run_model"]
    return passes, len(passes)


def our_launches():
    calls = device.take_calls()
    return sum(calls[name] for name in device.our_kernels())


@torch.inference_mode()
def measure(engine, profile):
    calls, count = record(engine)
    tables, buffers = engine.runner.block_tables, engine.runner.input_buffers
    rows = torch.zeros(1, dtype=torch.int64, device="cuda")
    names = {
        "play": engine.tape.play,
        "calls": calls,
        "launch": inspect.unwrap(type(tables).compute_slot_mappings),
        "arguments": (tables, rows, buffers.query_start_loc[:2], buffers.positions[:1], 1),
    }
    statements = {
        "hooked": "play(calls, True)",
        "bare": "play(calls, False)",
        "unit": "launch(*arguments)",
    }
    with device.launches_dropped():
        seconds = seconds_per_call(statements, names)
        listing = profile_of(lambda: engine.tape.play(calls * 200, True)) if profile else ""
    if not gt.drain() or any(gt.stats().violations.values()) or "is off until" in engine.log:
        raise RuntimeError(f"the guard did not run cleanly: {gt.stats()}\n{engine.log[-3000:]}")
    ours_us, unit_us = (seconds["hooked"] - seconds["bare"]) / count * 1e6, seconds["unit"] * 1e6
    detail = f"{ours_us:.1f} µs against {unit_us:.1f} µs; KV groups: {len(tables.block_sizes)}"
    return ours_us / unit_us, detail, listing


def profile_of(action):
    with cProfile.Profile() as profile:
        action()
    pstats.Stats(profile, stream=(text := io.StringIO())).sort_stats("tottime").print_stats(30)
    return text.getvalue()


def run_case(name, profile):
    scenario, figure = CASES[name]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        with Forked(folder / "log", lambda: start_engine(scenario, folder)) as child:
            ratio, detail, listing = child.call(measure, profile)
    print(listing, end="")
    return figure._replace(value=ratio, detail=detail)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)} (default: all)")
    parser.add_argument("--profile", action="store_true", help="also show where the time goes")
    args = parser.parse_args()
    if unknown := set(args.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(unknown)}")
    platform.load(VLLM)
    figures = {name: run_case(name, args.profile) for name in args.cases or CASES}
    if {"1", "10"} <= figures.keys():
        figures["growth"] = GROWTH._replace(value=figures["10"].value / figures["1"].value)
    return show(f"Host time on the emulated driver, vLLM {VLLM}", figures.values())


if __name__ == "__main__":
    sys.exit(main())
