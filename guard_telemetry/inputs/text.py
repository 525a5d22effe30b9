"""Opens a user's text file however it was saved: gzipped, with a BOM, in UTF-16, or piped in."""

from __future__ import annotations

import gzip
import io
import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from guard_telemetry.errors import InputError

_GZIP_MAGIC = b"\x1f\x8b"


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Open `path`, or standard input for `-`. A failure to read it raises `InputError`."""
    try:
        with ExitStack() as stack:
            stream: Any = sys.stdin.buffer if path == "-" else stack.enter_context(open(path, "rb"))
            if stream.peek(2).startswith(_GZIP_MAGIC):
                stream = stack.enter_context(gzip.GzipFile(fileobj=stream))
            start = stream.peek(4).lstrip(b"\0")  # a log rotated in place begins with zeros
            yield io.TextIOWrapper(stream, json.detect_encoding(start), errors="replace")
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path}: {reason}; check the path and the file") from error
