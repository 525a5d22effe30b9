"""The errors that this package raises on purpose."""

from __future__ import annotations

import importlib
from types import ModuleType


class GuardError(RuntimeError):
    """A guard asks the program to stop."""


class InputError(ValueError):
    """A setting, option or file cannot be used. One line that names the cause and the remedy."""


class StoreError(OSError):
    """The store is unreachable, or refused a command. The text never holds a password."""


class MissingExtraError(ImportError):
    """An optional feature's library is not installed."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional library, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{error.name} is not installed: it comes with the '{extra}' extra, "
            f"so run pip install '.[{extra}]' in the guard-telemetry checkout"
        ) from error
