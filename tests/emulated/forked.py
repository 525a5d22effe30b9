"""A forked process that holds one object, such as an engine, and calls functions with it.

Imports take longer than most scenarios, so the parent imports once, and never touches the device.
A fault on the device ends only the child, and so fails the test that caused it.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

_held = None  # in the child


class DiedError(Exception):
    """The child ended. The message has its last output."""


class Forked:
    def __init__(self, log_path, build=lambda: None):
        self.log_path = log_path
        self.is_usable = True  # until an error leaves it in an unknown state
        self._pool = ProcessPoolExecutor(
            1, multiprocessing.get_context("fork"), initializer=_begin, initargs=(log_path, build)
        )
        self._pid = self._result(os.getpid)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in multiprocessing.active_children():
            if child.pid == self._pid:
                child.kill()
        self._pool.shutdown()

    def call(self, function, *args, **kwargs):
        """`function(the object, ...)`, in the child. What it raises is raised here."""
        try:
            return self._result(_call, function, args, kwargs)
        except BaseException as error:
            self.is_usable = isinstance(error, AssertionError)
            raise

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def _result(self, *call):
        try:
            return self._pool.submit(*call).result()
        except BrokenProcessPool:
            raise DiedError(self.log[-12000:]) from None


def _begin(log_path, build):
    global _held
    log = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    for stream in (sys.stdout, sys.stderr):
        os.dup2(log, stream.fileno())
        stream.reconfigure(line_buffering=True)
    try:
        _held = build()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _call(function, args, kwargs):
    return function(_held, *args, **kwargs)
