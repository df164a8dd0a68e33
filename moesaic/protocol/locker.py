"""Where a rank's worker leaves its weights for the next one. The supervisor makes it, and never looks inside."""

import os
import socket

SIZE_BYTES = 8


class Locker:
    """The memory's descriptor waits unread in a socket.

    So the supervisor needs no CUDA, and none of its children inherits a copy that would keep released memory alive.
    """

    def __init__(self) -> None:
        self._slot, self._door = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._door.setblocking(False)
        self._note = open(os.memfd_create("moesaic-note"), "r+b", buffering=0)  # noqa: SIM115

    @property
    def nbytes(self) -> int:
        """Of the memory that it holds."""
        try:
            return int.from_bytes(self._door.recv(SIZE_BYTES, socket.MSG_PEEK), "little")
        except BlockingIOError:
            return 0

    def put(self, descriptor: int, nbytes: int) -> None:
        self.empty()
        socket.send_fds(self._slot, [nbytes.to_bytes(SIZE_BYTES, "little")], [descriptor])

    def descriptor(self) -> int | None:
        """A copy, which the caller closes."""
        if not self.nbytes:
            return None
        flags = socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
        _, [(_, _, number)], _, _ = self._door.recvmsg(SIZE_BYTES, socket.CMSG_LEN(4), flags)
        return memoryview(number).cast("i")[0]

    def empty(self) -> None:
        if self.nbytes:
            self._door.recv(SIZE_BYTES)  # which closes a descriptor that it has no room for

    @property
    def note(self) -> bytes:
        """It is cut short if a worker died while writing it."""
        self._note.seek(0)
        return self._note.readall()

    @note.setter
    def note(self, text: bytes) -> None:
        self._note.truncate(0)
        os.pwrite(self._note.fileno(), text, 0)
