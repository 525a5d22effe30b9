"""Why GPUs stay hot, and what to do about it. The keys are part of `diagnose --json`."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from guard_telemetry.power.diagnose.processes import Process


@dataclass
class Finding:
    signature: str
    evidence: str
    cause: str
    remedy: str
    processes: list[Process]
    period_s: float | None = None  # of a cause that comes like clockwork

    @classmethod
    def of(
        cls,
        signature: str,
        evidence: str,
        processes: Iterable[Process] = (),
        period_s: float | None = None,
    ) -> Finding:
        return cls(signature, evidence, *CAUSES[signature], list(processes), period_s)


CAUSES = {
    "periodic_device_work": (
        "small periodic device work, such as a polling reader, keeps the card awake",
        "unset VLLM_E2_GUARD_IDLE_TAIL and set VLLM_E2_GUARD_SAVE=on, or upgrade a fork whose "
        "reader has no idle tail",
    ),
    "health_probe": (
        "a health probe that generates a token wakes the card each time",
        "probe a route that runs no model: /v1/models, vLLM's /health, or SGLang's /health with "
        "VLLM_E2_GUARD_SAVE=on",
    ),
    "requests": (
        "requests ran the model, which is no fault",
        "to see what else wakes the card, diagnose it while none come",
    ),
    "reader_tail": (
        "the guard's own reader goes on copying after the last step",
        "set VLLM_E2_GUARD_SAVE=on, and unset VLLM_E2_GUARD_IDLE_TAIL and VLLM_E2_GUARD_IDLE",
    ),
    "waking_thread": (
        "a thread works while the engine is idle; it is a suspect, since this is no proof that "
        "it calls the GPU",
        "read the code in its stack, and turn it off to see whether the card idles; if it is "
        "SGLang's own loop, set VLLM_E2_GUARD_SAVE=on",
    ),
    "high_idle_power": (
        "the card or its driver draws this much in its idle state; the engine does not hold it",
        "compare with the server stopped, and try another driver version",
    ),
    "spinning_kernel": (
        "a collective or kernel spins on the GPU while there is no work",
        "if no request is running, look for a rank that waits in a collective; upgrade the engine",
    ),
    "stuck_utilization": (
        "the driver shows the card as busy, though no process is on it",
        "reset the card with nvidia-smi --gpu-reset, or reboot; there is no rank to look for",
    ),
    "gpu_lost": (
        "the card is lost: it has fallen off the bus, or needs a reset",
        "look for an Xid in the kernel log, then reset the card or reboot",
    ),
    "context_boost": (
        "the driver raises the clocks for as long as a CUDA context exists",
        "start the program with CUDA_DISABLE_PERF_BOOST=1, or a guarded server with "
        "VLLM_E2_GUARD_SAVE=max; it needs driver 580.105.08 or newer, and slows a first request",
    ),
    "held_by_memory": (
        "the driver holds this kind of card in a high P-state while memory is allocated",
        "unload the model when idle, or manage the P-state yourself",
    ),
    "cpu_spin": (
        "the engine's loop spins on a CPU core while the GPU has no work",
        "start SGLang with VLLM_E2_GUARD_SAVE=on or --sleep-on-idle, or an older vLLM with "
        "VLLM_SLEEP_WHEN_IDLE=1",
    ),
    "monitor_wakeups": (
        "with persistence mode off, each query by a monitor starts the card up",
        "turn persistence mode on: run nvidia-persistenced, or nvidia-smi -pm 1",
    ),
    "held_open": (
        "a process holds the device open, so this laptop GPU cannot suspend",
        "stop that process, or have it release the GPU when idle",
    ),
    "fixed_clocks": (
        "locked or application clocks keep the card from stepping down",
        "reset them with nvidia-smi --reset-gpu-clocks and --reset-applications-clocks",
    ),
    "display": (
        "an attached display keeps the clocks up",
        "move the display to another GPU, or lower its refresh rate",
    ),
}
