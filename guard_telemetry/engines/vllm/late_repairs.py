"""Tells a scheduler of repairs on ranks whose output it never sees. Works within one host."""

from __future__ import annotations

import os
import socket
import struct
from collections.abc import Sequence

import msgspec

from guard_telemetry.engines.repairs import Repair
from guard_telemetry.log import log

MAX_MESSAGE_BYTES = 2**16
REQUESTS_PER_MESSAGE = 32
SEND_TIMEOUT_S = 0.01
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def _address(engine_key: str) -> str:
    return f"\0guard-telemetry/{engine_key}"  # abstract: nothing to clean up after a crash


class RepairSender:
    """Used on the reader's thread. What a busy scheduler has no room for goes with the next."""

    def __init__(self, engine_key: str) -> None:
        self._address = _address(engine_key)
        self._unsent: list[Repair] = []
        self._warned = False

    def send(self, repairs: Sequence[Repair]) -> None:
        self._unsent += repairs
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
            channel.settimeout(SEND_TIMEOUT_S)
            try:
                while part := self._unsent[:REQUESTS_PER_MESSAGE]:
                    channel.sendto(msgspec.json.encode(part), self._address)
                    del self._unsent[: len(part)]
            except OSError as error:
                if not isinstance(error, TimeoutError):
                    self._unsent = []
                if not self._warned:
                    self._warned = True
                    log.error(
                        "bounds-guard could not tell the scheduler of a repair on this rank: "
                        "unless the output rank saw it too, reset the prefix cache.",
                        error=repr(error),
                    )


class RepairReceiver:
    def __init__(self, engine_key: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, True)
        self._socket.setblocking(False)
        self._socket.bind(_address(engine_key))

    def take(self) -> list[Repair]:
        repairs: list[Repair] = []
        while True:
            try:
                message, extra, *_ = self._socket.recvmsg(
                    MAX_MESSAGE_BYTES, socket.CMSG_SPACE(_CREDENTIALS.size)
                )
            except BlockingIOError:
                return repairs
            # Anyone on the host can write to an abstract socket.
            if extra and _CREDENTIALS.unpack(extra[0][2])[1] == os.getuid():
                repairs += msgspec.json.decode(message, type=list[Repair])

    def close(self) -> None:
        self._socket.close()
