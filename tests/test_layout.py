"""Imports point one way, and only the parts that need torch or an engine import one."""

import ast
from pathlib import Path

import pytest

import guard_telemetry

PACKAGE = Path(guard_telemetry.__file__).parent
MODULES = sorted(path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py"))

# A part may import from its own layer and from those below it.
LAYERS = [
    "cli __main__",
    "doctor",
    "engines daemon replay demo",
    "__init__ api kernels runtime",
    "state power reader transfer reports",
    "device inputs",
    "activity config errors idle log sites version violations",
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer.split()}
MAY_IMPORT = {
    "torch": {"device", "engines", "demo", "kernels", "doctor"},
    "triton": {"device"},
    "vllm": {"engines"},
    "sglang": {"engines"},
}


def imports(node):
    """The names that a module imports when it runs: annotations do not count."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif isinstance(child, ast.ImportFrom):
            yield from (f"{child.module}.{alias.name}" for alias in child.names)
        elif not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from imports(child)


@pytest.mark.parametrize("module", MODULES, ids=str)
def test_a_module_imports_only_what_its_layer_may(module):
    part = module.parts[0].removesuffix(".py")
    for name in imports(ast.parse((PACKAGE / module).read_text())):
        top, *rest = name.split(".")
        if top == "guard_telemetry":
            other = rest[0] if rest and rest[0] in DEPTH else "__init__"
            assert DEPTH[other] >= DEPTH[part], f"{module} imports {name}, from a higher layer"
        else:
            assert part in MAY_IMPORT.get(top, {part}), f"{module} may not import {top}"
