"""Finds out whether the guard will load here, or is on in a running server."""
