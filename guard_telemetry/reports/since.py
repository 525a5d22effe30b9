"""The time that `incidents --since` is given."""

from __future__ import annotations

import re
from datetime import datetime, timedelta, timezone

from guard_telemetry.errors import InputError

_AGO = re.compile(r"(\d+(?:\.\d+)?) *(s|m|min|h|d|w)(?: ago)?")
_UNIT_S = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}


def parse_since(text: str) -> datetime:
    """A time ago, or an ISO date or time. With no zone it is UTC, as the command prints times."""
    try:
        if ago := _AGO.fullmatch(text.strip()):
            return datetime.now(timezone.utc) - timedelta(seconds=float(ago[1]) * _UNIT_S[ago[2]])
        moment = datetime.fromisoformat(re.sub(r" ?(Z|UTC)$", "+00:00", text.strip()))
    except (ValueError, OverflowError):
        raise InputError(
            f"--since {text!r} is no time: use 30m, 12h, 7d, 2026-03-01 or 2026-03-01T14:00+01:00"
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)
