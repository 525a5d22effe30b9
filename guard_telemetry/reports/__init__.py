"""Where reports go, and how stored ones are read."""
