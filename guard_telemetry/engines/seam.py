"""A seam: the names in one of an engine's classes or modules that the guard hooks or reads."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Seam:
    owner: str  # module:Class, or a module
    methods: Mapping[str, Sequence[str]] = field(default_factory=dict)  # name: first parameters
    fields: Sequence[str] = ()  # "new|old" where releases differ, and either will do
    at: str | None = None  # the attributes that lead from a guard to an instance, if it has one

    def uses(self, fields: str = "", /, **methods: str) -> Seam:
        """These names of the same owner. Fields and first parameters are separated by spaces."""
        parameters = {name: words.split() for name, words in methods.items()}
        return dataclasses.replace(self, methods=parameters, fields=fields.split())

    @property
    def names(self) -> list[str]:
        return [*(name for f in self.fields for name in f.split("|")), *self.methods]

    def load(self) -> Any:
        module, _, name = self.owner.partition(":")
        loaded = importlib.import_module(module)
        return getattr(loaded, name) if name else loaded

    def instance(self, guard: object) -> Any:
        """None where there is none."""
        try:
            return operator.attrgetter(self.at)(guard) if self.at else None
        except AttributeError:
            return None

    def missing(self, guard: object) -> list[str]:
        """What the running engine lacks: in the instance if there is one, else in the class."""
        if (instance := self.instance(guard)) is not None:
            return self.missing_from(instance)
        try:
            known = _names_in(self.load())
        except (ImportError, AttributeError):
            return [self.owner.replace(":", ".")]
        methods = [f"{self._name}.{name}()" for name in self.methods if name not in known]
        return self.missing_fields(known.__contains__) + methods

    def missing_fields(self, has: Callable[[str], bool]) -> list[str]:
        lacking = (names for f in self.fields if not any(map(has, names := f.split("|"))))
        return [f"{self._name}.{names[0]}" for names in lacking]

    def missing_from(self, instance: object) -> list[str]:
        """The methods, parameters and fields that `instance` lacks."""
        missing = self.missing_fields(lambda name: hasattr(instance, name))
        for method, expected in self.methods.items():
            if not callable(found := getattr(instance, method, None)):
                missing.append(f"{self._name}.{method}()")
            elif not _begins_with(found, expected):
                missing.append(f"{self._name}.{method}({', '.join(expected)})")
        return missing

    @property
    def _name(self) -> str:
        return self.owner.rpartition(":")[2]


def _names_in(owner: Any) -> set[str]:
    """A plain class's fields show only as names in its code, or as text if they are buffers."""
    names = {*dir(owner), *vars(owner)}  # a module may have a __dir__ of its own
    for each in getattr(owner, "__mro__", ()):
        names.update(vars(each), getattr(each, "__annotations__", ()))  # dir() hides an enum's
        for function in filter(inspect.isfunction, vars(each).values()):
            if code := getattr(inspect.unwrap(function), "__code__", None):
                names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
    return names


def _begins_with(function: Callable[..., Any], expected: Sequence[str]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    # Behind someone else's *args wrapper there is nothing to compare.
    hidden = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    return hidden or [parameter.name for parameter in parameters][: len(expected)] == [*expected]
