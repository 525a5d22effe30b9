"""The record of a repair, and what each mode does about its request. Pure."""

from __future__ import annotations

import enum
from typing import NamedTuple

from guard_telemetry.config import Mode
from guard_telemetry.engines.checks import END_REQUESTS, HEAL_REQUESTS, ISOLATE_KV, SCRUB_KV
from guard_telemetry.log import log

CLIENT_MESSAGE = "bounds-guard repaired an out-of-range index in this request; send it again"
# A hit at these is computed into the request's KV.
KV_SITES = frozenset({"token_ids", "positions", "slot_mapping", "block_table", "seq_lens"})
# A hit at these may come from NaN in any block that the request has read.
NAN_SITES = frozenset({"logits", "sampled_ids"})


class Repair(NamedTuple):
    """What one step's checks repaired for one request."""

    request_id: str
    first_bad_token: int  # no KV of the request from this token on can be trusted
    sites: tuple[str, ...]  # where it was hit, by a fault or by a drill
    drill: bool = False  # nothing but a drill hit it
    step: int = 0  # as its scheduler counts them

    @property
    def may_hold_nan(self) -> bool:
        return not self.drill and not NAN_SITES.isdisjoint(self.sites)

    @property
    def spoils_kv(self) -> bool:
        return self.may_hold_nan or not KV_SITES.isdisjoint(self.sites)


class Action(enum.Enum):
    HEAL = "heal"  # drop the step's token, and compute the request again
    END = "end"  # with an error
    NONE = "none"  # it goes on with the repaired value


class Outcome(NamedTuple):
    """A request that its scheduler has healed or ended."""

    request_id: str
    action: Action
    drill: bool


def duties_of(mode: Mode) -> tuple[str, ...]:
    heals = (HEAL_REQUESTS,) if mode in (Mode.WARN, Mode.RETRY) else ()
    return (*heals, END_REQUESTS, ISOLATE_KV, SCRUB_KV)


def action_for(mode: Mode, live: frozenset[str], was_healed: bool, can_heal: bool = True) -> Action:
    """A request is healed once at most, so that a fault which follows its prompt cannot loop."""
    if was_healed and mode is Mode.WARN:
        return Action.NONE
    if can_heal and not was_healed and HEAL_REQUESTS in live:
        return Action.HEAL
    return Action.END if END_REQUESTS in live else Action.NONE


def log_outcome(outcome: Outcome, client_id: str) -> None:
    verb = "healed" if outcome.action is Action.HEAL else "ended"
    drill = "true" if outcome.drill else None
    log.warning(f"bounds-guard {verb} a request", request=client_id, drill=drill)
