import os
import sys

import pytest

# Triton chooses between its compiler and its interpreter when it is imported.
assert "triton" not in sys.modules or os.environ.get("TRITON_INTERPRET") == "1", (
    "triton was imported before the device tests could ask for its interpreter"
)
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def quick_interpreter(monkeypatch):
    """It prepares Triton's modules again for every call of a helper. Once per launch will do."""
    from triton.runtime.interpreter import InterpretedFunction

    launch, call, prepared = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch_afresh(function, *args, **kwargs):
        prepared.clear()
        return launch(function, *args, **kwargs)

    def call_prepared(function, *args, **kwargs):
        if function.fn.__module__ in prepared:
            return function.rewrite()(*args, **kwargs)
        prepared.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", launch_afresh)
    monkeypatch.setattr(InterpretedFunction, "__call__", call_prepared)
