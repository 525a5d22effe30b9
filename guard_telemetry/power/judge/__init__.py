"""Says whether a card was idle, how it recovered, and what that cost."""
