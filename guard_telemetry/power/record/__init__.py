"""Reads NVML and writes recordings."""
