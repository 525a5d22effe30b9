"""Says of each card what state it is in, what that costs, and what is likely to cause it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from guard_telemetry.power.diagnose.causes import Finding
from guard_telemetry.power.diagnose.ending import STEP_DOWN_S, Ending, State
from guard_telemetry.power.diagnose.observation import Observation
from guard_telemetry.power.diagnose.processes import Process
from guard_telemetry.power.diagnose.signatures import find_causes
from guard_telemetry.power.judge.card import mishaps
from guard_telemetry.power.judge.cost import IdleCost, idle_cost


@dataclass
class Diagnosis(IdleCost):
    gpu: int | None
    name: str | None
    state: State
    summary: str
    load_s: float
    context_cost_w: float | None
    findings: list[Finding]
    processes: list[Process]
    xids: list[int]
    notes: list[str]


def diagnose(
    observations: Sequence[Observation], price_per_kwh: float | None = None
) -> list[Diagnosis]:
    all_gpus = [seen.series for seen in observations]
    cards = [Ending(seen, all_gpus) for seen in observations]
    return [_diagnose(card, find_causes(card, cards), price_per_kwh) for card in cards]


def _diagnose(card: Ending, findings: list[Finding], price_per_kwh: float | None) -> Diagnosis:
    gpu, states, state = card.gpu, card.states, card.state
    # A card that is woken like clockwork is not idle, wherever in its period the watch ends.
    if (state == "busy" and findings) or any(finding.period_s for finding in findings):
        state = "awake"
    return Diagnosis(
        gpu=gpu.number,
        name=gpu.name,
        state=state,
        summary=card.summary,
        load_s=round(float(gpu.steps_s()[states.busy[1:]].sum()), 3),
        context_cost_w=states.context_cost_w and round(states.context_cost_w, 2),
        findings=findings,
        processes=card.seen.processes,
        xids=gpu.xids,
        notes=[*mishaps(gpu), *_notes(card, state, findings)],
        **vars(idle_cost(gpu, states, price_per_kwh)),
    )


def _notes(card: Ending, state: State, findings: list[Finding]) -> Iterator[str]:
    if any(finding.period_s or card.state == "busy" for finding in findings):
        return
    if state == "busy":
        yield "it is under load; diagnose it while no request is running"
    elif state == "unknown":
        yield "neither P-state nor clocks show whether it is idle"
    elif state == "awake" and (card.quiet_s < STEP_DOWN_S or card.is_stepping_down):
        yield f"a card may take {STEP_DOWN_S:g} s to step down; watch for longer to be sure"
    elif state == "awake" and not findings:
        yield "no known signature fits"
    has_stayed_up = state == "awake" and findings and card.bursts_s.size == 1
    if state in ("idle", "awake") and card.bursts_s.size and not (card.period or has_stayed_up):
        yield (
            f"{card.bursts_s.size} short burst(s) came at no fixed period, as people's requests "
            "do; a probe shows once the watch holds three of its periods"
        )
