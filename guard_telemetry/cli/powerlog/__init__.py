"""Record GPU power, and tell whether the cards went back to idle, how fast, and why not.

examples:
  powerlog                                     a live table
  powerlog record -o run.csv -- python load.py
  powerlog verify run.csv
  powerlog cycle --url http://127.0.0.1:8000
  powerlog diagnose

exit status: 0 success, 1 a finding, 2 bad usage or input, 3 too little data for a verdict
"""

from __future__ import annotations

import atexit
import gc
from collections.abc import Sequence

from guard_telemetry.cli.common import dispatch

COMMANDS = {
    "live": "show a live table, and a summary on Ctrl-C (the default)",
    "record": "record the GPUs to a CSV file, or around a command",
    "report": "watts, energy, P-states and phases of a log",
    "verify": "say whether each GPU went back to idle after its load",
    "compare": "put runs side by side, with the idle power saved",
    "plot": "draw power, P-state and clocks over time",
    "cycle": "idle, load and idle a server, and give the verdict",
    "diagnose": "name what keeps a GPU from idling, and the remedy",
}


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # the process is ours, and collecting pandas at exit takes a tenth of a report
        atexit.register(gc.freeze)
        gc.set_threshold(200_000)  # as do the collections while it is imported
    return dispatch("powerlog", __doc__, __name__, COMMANDS, argv, default="live")
