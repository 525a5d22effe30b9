#!/usr/bin/env python3
"""Runs `powerlog` from a checkout, whether or not the package is installed."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    try:
        from guard_telemetry.cli.powerlog import main

        sys.exit(main())
    except ModuleNotFoundError as error:
        print(f"powerlog: {error.name} is missing; run pip install {sys.path[0]}", file=sys.stderr)
        sys.exit(2)
