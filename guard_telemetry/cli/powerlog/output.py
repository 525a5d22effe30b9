"""What several commands print alike."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from rich.text import Text

from guard_telemetry.cli.common import Exit
from guard_telemetry.cli.display import console, number, printable, table

if TYPE_CHECKING:
    from guard_telemetry.power.judge.comparison import Serving
    from guard_telemetry.power.judge.verdict import Judgement
    from guard_telemetry.power.series import Log

EXITS = {"recovered": Exit.OK, "stuck": Exit.FINDING, "inconclusive": Exit.INCONCLUSIVE}
SIMULATED = "simulated: these watts come from a model, not from a GPU"
_STYLES = {"recovered": "bold green", "stuck": "bold red", "inconclusive": "bold yellow"}


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style), soft_wrap=True)


def say_notes(notes: Iterable[str], prefix: str = "") -> None:
    for note in notes:
        say(f"note: {prefix}{note}")


def say_heading(log: Log, simulated: bool = False) -> None:
    say(log.source + (f" ({log.label})" if log.label else ""), "bold")
    if log.simulated or simulated:
        say(SIMULATED, "bold yellow")
    say()


def about(log: Log) -> dict[str, Any]:
    """What every JSON document says of its log."""
    return {
        "file": log.source,
        "label": log.label,
        "simulated": log.simulated,
        "skipped_rows": log.skipped_rows,
        "notes": log.notes,
    }


def coloured(verdict: str) -> Text:
    return Text(verdict, _STYLES[verdict])


def energy(energy_j: float | None) -> str:
    if energy_j is not None and energy_j >= 3.6e6:
        return f"{energy_j / 3.6e6:.2f} kWh"
    if energy_j is not None and energy_j >= 1e4:
        return f"{energy_j / 1e3:.1f} kJ"
    return number(energy_j, ".0f", " J")


def say_judgement(judgement: Judgement) -> None:
    rows = [
        (
            gpu.gpu,
            coloured(gpu.verdict),
            number(gpu.recovery_s, unit=" s"),
            number(gpu.idle_power_w, unit=" W"),
            gpu.reason,
        )
        for gpu in judgement.gpus
    ]
    console().print(table(("GPU", "Verdict", "Recovery", "No load", "Evidence"), rows))
    say()
    for gpu in judgement.gpus:
        say_notes(gpu.notes, f"GPU {gpu.gpu}: " if len(rows) > 1 else "")


def say_verdict(judgement: Judgement) -> None:
    marks = " (simulated)" if judgement.simulated else ""
    say(f"verdict: {judgement.verdict}{marks}", _STYLES[judgement.verdict])
    if judgement.verdict == "stuck" and not judgement.simulated:
        say("powerlog diagnose names the likely cause")


def serving_rows(serving: Serving | None) -> dict[str, str | None]:
    def figure(name: str, spec: str, unit: str = "", scale: float = 1) -> str | None:
        value = getattr(serving, name, None)
        return None if value is None else number(value * scale, spec, unit)

    return {
        "Requests": figure("requests", ".0f"),
        "Tokens per second": figure("tokens_per_s", ".1f"),
        "Joules per token": figure("joules_per_token", ".3f"),
        "First token, median": figure("first_token_s", ".0f", " ms", 1000),
        "First token, 95th percentile": figure("first_token_p95_s", ".0f", " ms", 1000),
        "First token after idle": figure("first_token_after_idle_s", ".0f", " ms", 1000),
    }
