"""The public functions: methods of the process's one guard, bound once so a call is direct."""

from guard_telemetry.runtime import guard

check = guard.check
check_pending = guard.activity.check_pending
drain = guard.drain
recent_violations = guard.recent_violations
start_reader = guard.start_reader
stats = guard.stats
step = guard.activity.step
stop_reader = guard.stop_reader
suspended = guard.suspended
