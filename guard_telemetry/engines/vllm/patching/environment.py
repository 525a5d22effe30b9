"""Finds a package in one Python environment, and in no other, without importing it."""

from __future__ import annotations

import os
import site
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from guard_telemetry.errors import InputError

_SITE_PATTERNS = ("lib*/python*/*-packages", "local/lib*/python*/*-packages")
_LOOKUP_TIMEOUT_S = 60
# An editable install is a .pth file, which may name a folder or install an import hook.
_FOLLOW_PTH_FILES = """
import importlib.util, os, site, sys
for folder in sys.argv[2:]:
    site.addsitedir(folder)
spec = importlib.util.find_spec(sys.argv[1])
sys.stdout.flush()
os.write(1, b"\\0" + os.fsencode(spec and spec.origin or ""))
os._exit(0)
"""


@dataclass(frozen=True)
class Environment:
    name: str
    folders: Sequence[Path]  # where its packages are, in the order of import

    @classmethod
    def current(cls) -> Environment:
        """Without the base environment that --system-site-packages lets a venv see."""
        folders = [*filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
        if sys.prefix == sys.base_prefix and site.ENABLE_USER_SITE:
            folders.append(site.getusersitepackages())
        folders += site.getsitepackages([sys.prefix])
        return cls(sys.prefix, [Path(folder).absolute() for folder in folders])

    @classmethod
    def at(cls, path: str) -> Environment:
        """A venv or another prefix, for any Python; or a site-packages folder or a checkout."""
        root = Path(os.path.expanduser(path)).absolute()
        if not path or not root.is_dir():
            raise InputError(f"--venv {path!r} is not a folder: give the one that holds bin/python")
        found = {folder.resolve() for pattern in _SITE_PATTERNS for folder in root.glob(pattern)}
        with_vllm = sorted(str(each) for each in found if (each / "vllm/__init__.py").is_file())
        if len(with_vllm) > 1:
            raise InputError(
                f"{root} has more than one vLLM: give --venv one of {', '.join(with_vllm)}"
            )
        return cls(str(root), sorted(found) or [root])

    def find(self, package: str) -> Path | None:
        for folder in self.folders:
            if (folder / package / "__init__.py").is_file():
                return folder / package
        # -I and -S keep this interpreter's own packages out of the search.
        lookup = [sys.executable, "-I", "-S", "-B", "-c", _FOLLOW_PTH_FILES, package]
        try:
            output = subprocess.run(
                [*lookup, *map(str, self.folders)], capture_output=True, timeout=_LOOKUP_TIMEOUT_S
            ).stdout
        except subprocess.TimeoutExpired:
            raise InputError(
                f"a .pth file in {self.name} hangs: give --venv the checkout of vLLM itself"
            ) from None
        origin = Path(os.fsdecode(output.rpartition(b"\0")[2]))
        return origin.parent if origin.name == "__init__.py" else None
