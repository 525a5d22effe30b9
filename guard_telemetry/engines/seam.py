"""A seam: the names in one of an engine's classes or modules that the guard hooks or reads."""

from __future__ import annotations

import dataclasses
import importlib
import inspect
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

ARGS = "*args"  # a method with this hides its parameters, as another plugin's wrapper does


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
        return self.missing_among(known.__contains__, lambda n: [ARGS] if n in known else None)

    def missing_from(self, instance: object) -> list[str]:
        return self.missing_among(
            lambda name: hasattr(instance, name),
            lambda name: _parameters(getattr(instance, name, None)),
        )

    def missing_among(
        self, has: Callable[[str], bool], parameters: Callable[[str], list[str] | None]
    ) -> list[str]:
        """The rule for a running engine and for its source. `parameters` is None for no method."""
        owner = self.owner.rpartition(":")[2]
        spellings = (each.split("|") for each in self.fields)
        missing = [f"{owner}.{names[0]}" for names in spellings if not any(map(has, names))]
        for method, expected in self.methods.items():
            if (found := parameters(method)) is None:
                missing.append(f"{owner}.{method}()")
            elif ARGS not in found and found[: len(expected)] != [*expected]:
                missing.append(f"{owner}.{method}({', '.join(expected)})")
        return missing


def missing_of(seams: Iterable[Seam], guard: object = None) -> list[str]:
    """What the running engine lacks of them all, with each name once."""
    return list(dict.fromkeys(name for seam in seams for name in seam.missing(guard)))


def _names_in(owner: Any) -> set[str]:
    """A class does not list its instances' fields, so take the names and strings in its code."""
    names = {*dir(owner), *vars(owner)}  # a module may have a __dir__ of its own
    for each in getattr(owner, "__mro__", ()):
        names.update(vars(each), getattr(each, "__annotations__", ()))  # dir() hides an enum's
        for function in filter(inspect.isfunction, vars(each).values()):
            if code := getattr(inspect.unwrap(function), "__code__", None):
                names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
    return names


def _parameters(function: object) -> list[str] | None:
    if not callable(function):
        return None
    parameters = inspect.signature(function).parameters.values()
    return [ARGS if each.kind is each.VAR_POSITIONAL else each.name for each in parameters]
