"""Records the calls that an engine makes through hooks, and plays them again without the engine.

It knows nothing of who hooks what: a method counts once something else stands in front of it.
"""

import contextlib
import functools
import inspect
from dataclasses import dataclass, field


@dataclass
class Call:
    owner: object
    hooked: object  # what the engine calls
    bare: object  # the same without the hooks
    args: tuple
    kwargs: dict
    result: object = None
    inner: list = field(default_factory=list)  # the hooked calls that it made

    def walk(self):
        yield self
        for call in self.inner:
            yield from call.walk()


class Tape:
    def __init__(self, classes):
        """Make it before anything is hooked."""
        self._recording = self._playing = None  # the call in progress
        self._with_hooks = True
        for owner in classes:
            for name, method in list(vars(owner).items()):
                if inspect.isfunction(method) and not name.startswith("__"):
                    setattr(owner, name, self._tap(name, method))

    @contextlib.contextmanager
    def recording(self):
        """Gives a list that fills with the outermost hooked calls."""
        self._recording = Call(None, None, None, (), {})
        try:
            yield self._recording.inner
        finally:
            self._recording = None

    def play(self, calls, with_hooks):
        """Each of the engine's methods only makes its inner calls, and returns its old result."""
        self._with_hooks, outer = with_hooks, self._playing
        for call in calls:
            self._playing = call
            (call.hooked if with_hooks else call.bare)(*call.args, **call.kwargs)
        self._playing = outer

    def _tap(self, name, method):
        @functools.wraps(method)
        def tap(owner, /, *args, **kwargs):
            call, outer = self._playing, self._recording
            if call and call.bare.__func__ is tap:
                self.play(call.inner, self._with_hooks)
                return call.result
            if not outer or not _is_in_front(getattr(owner, name), tap):
                return method(owner, *args, **kwargs)
            call = self._recording = Call(
                owner, getattr(owner, name), tap.__get__(owner), args, kwargs
            )
            outer.inner.append(call)
            try:
                call.result = method(owner, *args, **kwargs)
            finally:
                self._recording = outer
            return call.result

        tap.is_tap = tap
        return tap


def _is_in_front(found, tap):
    """`functools.wraps` copies the mark to a wrapper. An override in a subclass has its own."""
    function = getattr(found, "__func__", found)
    return function is not tap and getattr(function, "is_tap", None) is tap
