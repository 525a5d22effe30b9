"""Wraps an engine's methods in memory, so that no failure of ours reaches the engine."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from guard_telemetry.log import log

_ABSENT = object()


@dataclass(frozen=True)
class Seam:
    """What we rely on in one class of an engine."""

    owner: str  # module:Class
    methods: Mapping[str, Sequence[str]] = field(default_factory=dict)  # name: first parameters
    fields: Sequence[str] = ()

    def load(self) -> Any:
        module, _, name = self.owner.partition(":")
        return getattr(importlib.import_module(module), name)

    def missing_from(self, instance: object) -> list[str]:
        """The methods, parameters and fields that `instance` lacks."""
        name = self.owner.partition(":")[2]
        missing = [f"{name}.{f}" for f in self.fields if not hasattr(instance, f)]
        for method, expected in self.methods.items():
            if not callable(found := getattr(instance, method, None)):
                missing.append(f"{name}.{method}()")
            elif not _begins_with(found, expected):
                missing.append(f"{name}.{method}({', '.join(expected)})")
        return missing


def _begins_with(function: Callable[..., Any], expected: Sequence[str]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    # Behind someone else's *args wrapper there is nothing to compare.
    hidden = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    return hidden or [parameter.name for parameter in parameters][: len(expected)] == [*expected]


class Hooks:
    """Wrappers on instances. They hold for any subclass, and run outside any patch to its class.

    A `before` or `after` hook that raises is logged, passed to `on_failure` and switched off.
    """

    def __init__(self, on_failure: Callable[[str, Exception], None] | None = None) -> None:
        self._on_failure = on_failure
        self._wrapped: list[tuple[object, str, object, object]] = []

    def around(self, target: object, name: str, hook: Callable[..., Any]) -> None:
        """Call `hook(original, *args, **kwargs)` instead. Its errors are its own to handle."""
        previous = vars(target).get(name, _ABSENT)

        def from_class(*args: Any, **kwargs: Any) -> Any:
            return getattr(type(target), name)(target, *args, **kwargs)

        original = from_class if previous is _ABSENT else getattr(target, name)
        wrapper = functools.partial(hook, original)
        setattr(target, name, functools.update_wrapper(wrapper, getattr(target, name)))
        self._wrapped.append((target, name, previous, wrapper))

    def before(self, target: object, name: str, hook: Callable[..., None]) -> None:
        """Call `hook(*args, **kwargs)` first."""
        safe_hook = self.contained(name, hook)

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            safe_hook(*args, **kwargs)
            return original(*args, **kwargs)

        self.around(target, name, call)

    def after(self, target: object, name: str, hook: Callable[..., None]) -> None:
        """Call `hook(result, *args, **kwargs)` on return."""
        safe_hook = self.contained(name, hook)

        def call(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            safe_hook(result, *args, **kwargs)
            return result

        self.around(target, name, call)

    def contained(self, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        """`hook`, giving None from its first failure on."""
        failed = False

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal failed
            if failed:
                return None
            try:
                return hook(*args, **kwargs)
            except Exception as error:
                failed = True
                log.exception(f"bounds-guard hook on {name} failed, and is off until a restart")
                if self._on_failure:
                    self._on_failure(name, error)
                return None

        return call

    def remove(self) -> None:
        """Unwrap all that nobody else has wrapped since, so that the engine can be freed."""
        while self._wrapped:
            target, name, previous, wrapper = self._wrapped.pop()
            if vars(target).get(name) is not wrapper:
                continue
            if previous is _ABSENT:
                delattr(target, name)
            else:
                setattr(target, name, previous)
