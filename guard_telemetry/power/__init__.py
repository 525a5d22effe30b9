"""GPU power: NVML, recordings, other tools' logs, and what they say about a card's idle state."""
