"""The client's end of a sandbox process. Nothing here waits."""

import socket
import subprocess
import sys
from collections import deque
from typing import IO, Self

import msgspec

from moesaic.sandbox.messages import LENGTH, TOO_COSTLY, Fork, Order, Result

_READ_BYTES = 2**16
_RESULT = msgspec.msgpack.Decoder(Result)


class Channel:
    """The process ends when this closes, as it does when the client dies."""

    def __init__(self) -> None:
        self._socket, self._far_end = socket.socketpair()
        self._socket.setblocking(False)
        self._unsent: deque[tuple[bytes, socket.socket | IO[bytes] | None]] = deque()
        self._received = b""
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def spawn(cls) -> Self:
        """A new interpreter, because the client has threads and may hold a GPU."""
        channel = cls()
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__package__}.process import main; main()"
        )
        with channel._far_end:
            descriptor = channel._far_end.fileno()
            command = [sys.executable, "-c", program, str(descriptor)]
            channel._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, pass_fds=[descriptor]
            )
        return channel

    def fork(self) -> "Channel":
        """A copy of the process, as it will be once it has obeyed all that was sent. If it dies first, so does this."""
        channel = Channel()
        self.send(Fork(), channel._far_end)
        return channel

    def fileno(self) -> int:
        return self._socket.fileno()

    @property
    def flushed(self) -> bool:
        return not self._unsent

    @property
    def alive(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def send(self, order: Order, passed: socket.socket | IO[bytes] | None = None) -> None:
        """What the socket has no room for waits for `flush`."""
        payload = msgspec.msgpack.encode(order)
        self._unsent.append((LENGTH.pack(len(payload)) + payload, passed))
        self.flush()

    def flush(self) -> None:
        while self._unsent:
            data, passed = self._unsent[0]
            try:
                sent = socket.send_fds(self._socket, [data], [passed.fileno()]) if passed else self._socket.send(data)
            except BlockingIOError:
                return
            except OSError:  # the process is gone, which `receive` will say
                sent = len(data)
            self._unsent.popleft()
            if passed:
                passed.close()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], None))

    def receive(self) -> Result | None:
        """The answer to the one open order, or None while it is under way."""
        while len(self._received) < LENGTH.size or len(self._received) < LENGTH.size + self._length():
            try:
                part = self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                return None
            except ConnectionError:
                return TOO_COSTLY
            if not part:
                return TOO_COSTLY
            self._received += part
        payload, self._received = memoryview(self._received)[LENGTH.size :], b""
        return _RESULT.decode(payload)

    def close(self) -> None:
        self._socket.close()
        for _, passed in self._unsent:
            if passed:
                passed.close()
        self._unsent.clear()
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def _length(self) -> int:
        return int(LENGTH.unpack_from(self._received)[0])
