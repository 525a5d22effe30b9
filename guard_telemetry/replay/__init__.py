"""Replays a request trace through a modelled engine, the real idle policy and a modelled GPU."""
