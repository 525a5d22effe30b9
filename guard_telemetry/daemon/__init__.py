"""`guard-telemetry serve`: engine state and GPU power, joined and served over HTTP."""
