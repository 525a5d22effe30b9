"""`python -m guard_telemetry` runs the `guard-telemetry` command."""

import sys

from guard_telemetry.cli.main import main

sys.exit(main())
