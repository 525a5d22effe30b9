"""Translates the PTX that Triton emits into C for the host. An unknown instruction is an error."""
