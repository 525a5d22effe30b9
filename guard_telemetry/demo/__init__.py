"""The built-in model, and the three runs that `guard-telemetry demo` compares."""
