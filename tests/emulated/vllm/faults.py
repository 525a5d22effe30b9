"""Puts a fault into one call of an engine."""

import contextlib
from unittest import mock


@contextlib.contextmanager
def once_around(owner, name, fault):
    """The next call of that method is `fault(the method, ...)`."""
    method, faults = getattr(owner, name), [fault]

    def call(*args, **kwargs):
        return faults.pop()(method, *args, **kwargs) if faults else method(*args, **kwargs)

    with mock.patch.object(owner, name, call):
        yield
    assert not faults, f"{name} was not called"
