"""Bounds guards that can stay on for good."""
