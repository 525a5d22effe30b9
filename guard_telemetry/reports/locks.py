"""A file lock that is never waited for without end."""

from __future__ import annotations

import time

_RETRY_S = 0.005


def try_lock(descriptor: int, patience_s: float = 0.0, shared: bool = False) -> bool:
    """Lock an open file until it is closed, and say whether that worked in time."""
    import fcntl  # Windows lacks it, and reads incident logs all the same

    deadline_s = time.monotonic() + patience_s
    while True:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline_s:
                return False
            time.sleep(_RETRY_S)
