"""What is particular to each tool's power log."""
