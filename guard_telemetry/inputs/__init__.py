"""Users' files and servers: text, tables, times and HTTP."""
