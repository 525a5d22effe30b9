"""Names what keeps a card out of its idle state."""
