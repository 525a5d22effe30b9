"""The lines that the patch adds to vLLM, and how they go into a file and out again. Pure."""

from __future__ import annotations

import difflib
import re
from dataclasses import dataclass
from textwrap import dedent, indent

from guard_telemetry.errors import InputError

BEGIN, END = "# guard-telemetry: begin", "# guard-telemetry: end"
_OUR_LINES = re.compile(rb"# guard-telemetry: (begin|end)|from guard_telemetry\.engines\.vllm ")


@dataclass(frozen=True)
class Hunk:
    """`code` goes between two adjacent lines that are the same in every supported release.

    Installed copies are recognized by this exact text, so a new text must still know the old one.
    """

    name: str
    path: str  # inside the package
    above: str
    code: str
    below: str

    def is_in(self, source: bytes) -> bool:
        """Whether `source` is patched. Any other trace of the patch raises `InputError`."""
        block = self._block(source)
        if _OUR_LINES.search(source.replace(block, b"", 1)):
            raise InputError(
                f"the patch in vllm/{self.path} was edited by hand: delete its lines, which "
                "stand between two '# guard-telemetry' comments, or reinstall vLLM"
            )
        return block in source

    def applied(self, source: bytes) -> bytes:
        if self.is_in(source):
            return source
        newline = _newline(source)
        above, below = newline + self.above.encode() + newline, self.below.encode() + newline
        if (count := source.count(above + below)) != 1:
            raise InputError(
                f"vllm/{self.path} has {'more than one' if count else 'no'} anchor for the patch "
                f"({self.above.strip()!r}, then {self.below.strip()!r}): "
                "use a release from docs/support.md"
            )
        return source.replace(above + below, above + self._block(source) + below)

    def reverted(self, source: bytes) -> bytes:
        return source.replace(self._block(source), b"") if self.is_in(source) else source

    def diff(self, source: bytes) -> str:
        """One line of context is the least that `git apply` takes."""
        clean = self.reverted(source)
        old, new = (
            [line.decode(errors="replace") for line in text.splitlines(keepends=True)]
            for text in (clean, self.applied(clean))
        )
        names = f"a/vllm/{self.path}", f"b/vllm/{self.path}"
        return "".join(difflib.unified_diff(old, new, *names, n=1))

    def _block(self, source: bytes) -> bytes:
        margin = " " * max(len(line) - len(line.lstrip()) for line in (self.above, self.below))
        block = indent(f"{BEGIN}{dedent(self.code)}{END}\n", margin)
        return block.encode().replace(b"\n", _newline(source))


def _newline(source: bytes) -> bytes:
    return b"\r\n" if source.partition(b"\n")[0].endswith(b"\r") else b"\n"


# The first hunk alone guards vLLM's own worker and scheduler. It goes in first and comes out last,
# so a vLLM is never half guarded, wherever a change stops.
HUNKS = (
    Hunk(
        "startup",
        "plugins/__init__.py",
        above="    plugins_loaded = True",
        code="""
        try:
            from guard_telemetry.engines.vllm import register
        except ImportError as error:
            from os import getenv

            logger.warning("bounds-guard is NOT guarding this engine: %s", error)
            required = getenv("VLLM_E2_GUARD_REQUIRE", "").strip().lower()
            if required in ("1", "true", "yes", "on"):
                raise RuntimeError("VLLM_E2_GUARD_REQUIRE is set") from error
        else:
            register()
        """,
        below="",
    ),
    Hunk(
        "worker",
        "v1/worker/worker_base.py",
        above="    def init_device(self):",
        code="""
        try:
            from guard_telemetry.engines.vllm import attach_worker
        except ImportError as error:
            logger.warning("This worker is unguarded: %s", error)
        else:
            attach_worker(self.worker)
        """,
        below="        assert self.vllm_config is not None",
    ),
    Hunk(
        "scheduler",
        "v1/engine/core.py",
        above="        self.use_spec_decode = vllm_config.speculative_config is not None",
        code="""
        try:
            from guard_telemetry.engines.vllm import attach_scheduler
        except ImportError as error:
            logger.warning("This scheduler is unguarded: %s", error)
        else:
            attach_scheduler(self.scheduler)
        """,
        below="        self.check_for_draft_tokens = (",
    ),
)
