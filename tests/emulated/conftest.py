import inspect

import pytest

from tests.emulated.forked import Forked


def pytest_addoption(parser):
    parser.addoption("--vllm", default="0.36.0", help="a release in vllm/platform.py")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """A test whose first argument is a `Forked` runs in that child, and gets the child's object."""
    names = list(inspect.signature(pyfuncitem.obj).parameters)
    arguments = [pyfuncitem.funcargs[name] for name in names]
    if not arguments or not isinstance(child := arguments[0], Forked):
        return None
    earlier = len(child.log)
    try:
        child.call(pyfuncitem.obj, *arguments[1:])
    finally:
        print(child.log[earlier:])
    return True
