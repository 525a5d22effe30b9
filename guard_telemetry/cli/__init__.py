"""The commands, one to a module, each with its arguments and its output."""
