"""A process's memory and threads, as Linux counts them."""

import os
from pathlib import Path


def usage_of(pid="self"):
    """Resident MiB, and threads."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20, len(os.listdir(f"/proc/{pid}/task"))
