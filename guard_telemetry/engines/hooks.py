"""Wraps an engine's methods in memory, so that no failure of ours reaches the engine."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from guard_telemetry.log import log

Function = Callable[..., Any]
OnFailure = Callable[[str, Exception], None]

_ABSENT = object()
_CLASS_HOOKS = "_guard_telemetry_hooks"


def around_class(owner: Any, name: str, hook: Function) -> None:
    """Call `hook(original, self_or_cls, ...)` in place of a class's method, such as `__init__`.

    This is for what runs before there is an instance to hook. A second call changes nothing.
    """
    found = inspect.getattr_static(owner, name)
    original = found.__func__ if isinstance(found, classmethod) else found
    if hook in (known := getattr(original, _CLASS_HOOKS, ())):
        return

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    setattr(call, _CLASS_HOOKS, (*known, hook))
    setattr(owner, name, classmethod(call) if isinstance(found, classmethod) else call)


class Hooks:
    """Wrappers on instances. They hold for any subclass, and run outside any patch to its class.

    A `before` or `after` hook that raises is logged, passed to `on_failure` and switched off.
    """

    def __init__(self, on_failure: OnFailure | None = None) -> None:
        self._on_failure = on_failure
        self._wrapped: list[tuple[object, str, object, object]] = []

    def around(self, target: object, name: str, hook: Function) -> None:
        """Call `hook(original, *args, **kwargs)` instead. Its errors are its own to handle."""
        self._wrap(target, name, lambda original: functools.partial(hook, original))

    def before(self, target: object, name: str, hook: Function) -> None:
        """Call `hook(*args, **kwargs)` first."""

        def wrap(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                nonlocal hook
                try:
                    hook(*args, **kwargs)
                except Exception as error:
                    hook = self._failed(name, error)
                return original(*args, **kwargs)

            return call

        self._wrap(target, name, wrap)

    def after(self, target: object, name: str, hook: Function) -> None:
        """Call `hook(result, *args, **kwargs)` on return."""

        def wrap(original: Function) -> Function:
            def call(*args: Any, **kwargs: Any) -> Any:
                nonlocal hook
                result = original(*args, **kwargs)
                try:
                    hook(result, *args, **kwargs)
                except Exception as error:
                    hook = self._failed(name, error)
                return result

            return call

        self._wrap(target, name, wrap)

    def contained(self, name: str, hook: Function) -> Function:
        """`hook`, giving None from its first failure on."""

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal hook
            try:
                return hook(*args, **kwargs)
            except Exception as error:
                hook = self._failed(name, error)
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

    def _wrap(self, target: object, name: str, wrap: Callable[[Function], Function]) -> None:
        previous = vars(target).get(name, _ABSENT)

        def from_class(*args: Any, **kwargs: Any) -> Any:
            return getattr(type(target), name)(target, *args, **kwargs)

        wrapper = wrap(from_class if previous is _ABSENT else getattr(target, name))
        setattr(target, name, functools.update_wrapper(wrapper, getattr(target, name)))
        self._wrapped.append((target, name, previous, wrapper))

    def _failed(self, name: str, error: Exception) -> Function:
        log.exception(f"bounds-guard hook on {name} failed, and is off until a restart")
        if self._on_failure:
            self._on_failure(name, error)
        return do_nothing


def do_nothing(*_: Any, **__: Any) -> None:
    pass
