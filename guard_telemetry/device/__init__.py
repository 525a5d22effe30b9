"""Counters on the device, the kernels that fill them, and their copy to the host."""
