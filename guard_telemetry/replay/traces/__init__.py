"""Reads request traces: what is particular to them, beside `inputs`."""
