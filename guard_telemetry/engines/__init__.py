"""The seams of each engine. Policy lives elsewhere."""
