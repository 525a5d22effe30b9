"""Applies the patch to the folder of a `vllm` package, reverts it, or says whether it is there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from guard_telemetry.engines.vllm.patching.hunks import HUNKS, Hunk
from guard_telemetry.engines.vllm.patching.replace import (
    Change,
    is_read_only,
    locked,
    remove_spares,
    replace_all,
)
from guard_telemetry.errors import InputError


def apply(package: Path) -> list[Path]:
    """Patch what is not patched yet, and give the files that changed."""
    return _change(package, HUNKS, Hunk.applied)


def revert(package: Path) -> list[Path]:
    return _change(package, HUNKS[::-1], Hunk.reverted)


def is_patched(package: Path) -> bool:
    """Raises `InputError` for a patch that is there in part, or was edited."""
    with locked(package):
        lacking = [
            hunk.path
            for hunk in HUNKS
            if not ((package / hunk.path).exists() and hunk.is_in(_read(package, hunk)))
        ]
    if 0 < len(lacking) < len(HUNKS):
        raise InputError(
            f"{package} is patched in part, but not in {' or '.join(lacking)}: "
            "run 'guard-telemetry patch' with --apply or --revert"
        )
    return not lacking


def diffs(package: Path) -> dict[str, str]:
    """{file name: unified diff}, whether or not the package is patched."""
    return {f"vllm-{hunk.name}.patch": hunk.diff(_read(package, hunk)) for hunk in HUNKS}


def _change(
    package: Path, hunks: Sequence[Hunk], edit: Callable[[Hunk, bytes], bytes]
) -> list[Path]:
    with locked(package):
        changes = []
        for hunk in hunks:
            path, old = package / hunk.path, _read(package, hunk)
            if (new := edit(hunk, old)) == old:
                continue
            if is_read_only(path):
                raise InputError(
                    f"{path} or its folder is read-only, so nothing was changed: run this as a "
                    "user who may write there, or when the image is built"
                )
            changes.append(Change(path, old, new))
        try:
            remove_spares(package / hunk.path for hunk in hunks)  # left by a power cut
            replace_all(changes)
        except OSError as error:
            raise InputError(
                f"cannot write to {package} ({error.strerror}), so nothing was changed: "
                "check its permissions and its free space"
            ) from error
    return [change.path for change in changes]


def _read(package: Path, hunk: Hunk) -> bytes:
    try:
        return (package / hunk.path).read_bytes()
    except OSError as error:
        raise InputError(
            f"cannot read {package / hunk.path} ({error.strerror}): "
            "check that this vLLM is whole, and a release from docs/support.md"
        ) from error
