"""What the benchmarks share. Nothing here is a benchmark."""

import sys
from pathlib import Path

# The benchmarks start engines with the integration tests' harness.
sys.path.append(str(Path(__file__).resolve().parents[2]))
