"""A record and its key. An engine's is JSON with its identity, its status and its `metrics`."""

from __future__ import annotations

import enum
import os
import socket
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from guard_telemetry.state.metrics import LOAD, SCHEDULER

Record = dict[str, Any]

SCHEMA_VERSION = 1  # fields may be added within a version, and never change their meaning
MAX_RECORD_BYTES = 1 << 20
IDENTITY = (
    *("engine_type", "engine_version", "model", "url", "role"),
    *("dp_rank", "num_ranks", "launch_id"),
)
# The rank in the key of a dead engine's last record, which routers do not read.
LAST = -1

_NO_LOAD = {m.field: -1 if m.field.startswith("gpu_") else 0 for m in LOAD}
_UNKNOWN = dict.fromkeys((*IDENTITY, *(metric.field for metric in SCHEDULER)))
# What a router relies on, whoever wrote the record.
_RouterFields = msgspec.defstruct(
    "RouterFields", [("ts", float), *((name, float | None, None) for name in _NO_LOAD)]
)
_decode_object = msgspec.json.Decoder(dict).decode


class Status(str, enum.Enum):
    STARTING = "starting"
    READY = "ready"
    SLEEPING = "sleeping"
    HUNG = "hung"
    DEAD = "dead"  # only in an engine's last record, which routers do not read


class Key(NamedTuple):
    engine_id: str
    rank: int | None = None  # None for the engine's own record, else one rank's guard record


class Entry(NamedTuple):
    key: Key
    payload: bytes
    age_s: float | None  # by the store's clock; None where it cannot tell


def rank_key(name: str) -> Key | None:
    """The key spelled `<engine_id>.<rank>`, if `name` is one."""
    engine_id, _, rank = name.rpartition(".")
    is_rank = rank.isascii() and rank.isdigit() and len(rank) < 9
    return Key(engine_id, int(rank)) if engine_id and is_rank else None


def new_record(engine_id: str, status: Status, fields: Mapping[str, Any]) -> Record:
    """A record with every field of the schema, null where `fields` does not give it."""
    return {
        "ts": time.time(),
        "engine_id": engine_id,
        "schema_version": SCHEMA_VERSION,
        "status": status.value,
        "host": socket.gethostname(),
        "pid": os.getpid(),
        **_NO_LOAD,
        **_UNKNOWN,
        **fields,
    }


def encode(record: Mapping[str, Any]) -> bytes:
    """Strict JSON: a number that is not finite becomes null."""
    payload = msgspec.json.encode(record, enc_hook=_plain_value)
    if len(payload) > MAX_RECORD_BYTES:
        raise ValueError(f"a record of {len(payload)} bytes is over the limit of 1 MiB")
    return payload


def decode(payload: bytes) -> Record:
    """Raises `ValueError` for anything but a record."""
    if len(payload) > MAX_RECORD_BYTES:
        raise ValueError("it is over the limit of 1 MiB")
    try:
        record: Record = _decode_object(payload)
        msgspec.convert(record, _RouterFields)
    except msgspec.ValidationError as error:
        raise ValueError(f"it is not a record ({error})") from None
    except (msgspec.DecodeError, RecursionError, ValueError):
        raise ValueError("it is not a JSON object") from None
    return record


def as_number(value: object) -> float | None:
    """A field that should hold a number, or None: anyone may have written the record."""
    if type(value) is float or (type(value) is int and abs(value) < 1 << 64):
        return value
    return None


def as_text(value: object) -> str | None:
    return value if isinstance(value, str) else None


def as_counts(value: object) -> dict[str, float]:
    """The numbers in a field that should hold an object of them."""
    items = value.items() if isinstance(value, dict) else ()
    return {key: number for key, item in items if (number := as_number(item)) is not None}


def _plain_value(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy's scalars and arrays
        return value.tolist()
    raise TypeError(f"a record cannot hold a {type(value).__name__}")
