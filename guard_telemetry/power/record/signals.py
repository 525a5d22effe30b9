"""Waits for signals in step with a recording, and runs a command that is handed them."""

from __future__ import annotations

import os
import signal
from collections.abc import Sequence

from guard_telemetry.errors import InputError

_ENDING = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT}
_SI_KERNEL = 0x80  # the sender was the terminal, which signals the command too


class Signals:
    """Inside its `with` block, signals arrive only through `wait`, never in the middle of a row.

    Enter it before any thread starts, NVML's own included, so that they all inherit the mask.
    """

    def __init__(self) -> None:
        self.ended_by: int | None = None
        self._child: int | None = None
        # Under nohup, a hang-up stays ignored.
        is_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        self._watched = {*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGCHLD}
        self._watched -= {signal.SIGHUP} if is_nohup else set()

    def __enter__(self) -> Signals:
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._watched)
        return self

    def __exit__(self, *_: object) -> None:
        while signal.sigtimedwait(self._watched, 0):
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def wait(self, timeout_s: float) -> bool:
        """Wait for this long or for one signal, and tell whether we have been asked to end."""
        if info := signal.sigtimedwait(self._watched, min(timeout_s, 86_400)):
            if info.si_signo in _ENDING:
                self.ended_by = info.si_signo
            if self._child and info.si_signo != signal.SIGCHLD and info.si_code != _SI_KERNEL:
                os.kill(self._child, info.si_signo)
        return self.ended_by is not None

    def start(self, command: Sequence[str]) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, its exit status would be lost
        try:
            self._child = os.posix_spawnp(
                command[0],
                list(command),
                os.environ,
                setsigmask=self._mask,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python itself ignores
            )
        except OSError as error:
            raise InputError(f"cannot run {command[0]}: {error.strerror}") from error

    def exit_status(self) -> int | None:
        """The command's status as a shell gives it, or `None` while it runs."""
        assert self._child is not None
        pid, status = os.waitpid(self._child, os.WNOHANG)
        if not pid:
            return None
        self._child, code = None, os.waitstatus_to_exitcode(status)
        return code if code >= 0 else 128 - code
