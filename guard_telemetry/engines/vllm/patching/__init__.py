"""The source patch, for a vLLM that loads no plugins."""
