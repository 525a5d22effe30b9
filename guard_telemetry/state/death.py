"""The rule that says an engine has died, and why.

An engine that stops cleanly takes its record away. One that is ended by an error, or that its
server outlives, leaves a last record with the reason. One that is killed with its server leaves
the record that it had, which falls silent.
"""

from __future__ import annotations

import signal
from collections.abc import Iterable, Mapping

from guard_telemetry.reports.redact import redacted
from guard_telemetry.state.record import Record, Status, as_text

LIVE_AGE_S = 2.0
KEEP_DEAD_S = 600.0
SILENT_S = 10.0
SILENT_WHILE_STARTING_S = 60.0  # loading a model can hold up the writer's thread for long
MAX_REASON_CHARS = 300  # a reason may quote an exception, and goes out with every scrape
BY_THE_GUARD = "the guard stopped it"
FELL_SILENT = "it stopped publishing with no clean exit: killed, frozen or cut off from the store"


def dead(record: Record, reason: str) -> Record:
    """`record` as an engine's last."""
    return record | {"status": Status.DEAD.value, "reason": reason[:MAX_REASON_CHARS]}


def is_dead(record: Mapping[str, object]) -> bool:
    return record.get("status") == Status.DEAD.value


def why_dead(record: Record, age_s: float, ranks: Iterable[Record] = ()) -> str | None:
    """The best reason that the records give, or None if the engine may well be alive."""
    is_starting = record.get("status") == Status.STARTING.value
    if not is_dead(record) and age_s <= (SILENT_WHILE_STARTING_S if is_starting else SILENT_S):
        return None
    for rank in ranks:
        if rank.get("launch_id") == record.get("launch_id") and (hit := rank.get("stop_message")):
            return f"{BY_THE_GUARD}: {hit}"[:MAX_REASON_CHARS]
    return (as_text(record.get("reason")) or FELL_SILENT)[:MAX_REASON_CHARS]


def reason_of_error(error: BaseException) -> str:
    """An exception may quote a prompt or a key, and a reason goes to metrics and to chats."""
    return f"{type(error).__name__}: {redacted(str(error))}"


def reason_of_exit(name: str, exit_code: int) -> str:
    if exit_code < 0:
        return f"{name} was ended by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    return f"{name} exited with code {exit_code}"
