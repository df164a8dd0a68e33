"""Typed msgpack messages over ZeroMQ. A decoder builds only the types that it was given."""

from typing import Any, Generic, TypeVar

import msgspec
import zmq

Sent = TypeVar("Sent")
Received = TypeVar("Received")


def _socket(kind: int) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context().socket(kind)
    # No high-water mark: at the mark ZeroMQ would drop messages or block a step.
    socket.set_hwm(0)
    socket.setsockopt(zmq.LINGER, 1000)
    return socket


class Link(Generic[Sent, Received]):
    """A connection to a `Hub`. Messages sent before the hub exists are queued."""

    def __init__(self, address: str, name: bytes, receives: Any) -> None:
        self.socket = _socket(zmq.DEALER)
        self.socket.setsockopt(zmq.IDENTITY, name)
        self.socket.connect(address)
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(receives)

    def send(self, message: Sent) -> None:
        self.socket.send(msgspec.msgpack.encode(message))

    def poll(self, seconds: float) -> bool:
        return bool(self.socket.poll(int(seconds * 1000)))

    def receive(self) -> Received:
        return self._decoder.decode(self.socket.recv())

    def close(self) -> None:
        self.socket.context.destroy()


class Hub(Generic[Sent, Received]):
    """The listening end, which tells its links apart by name."""

    def __init__(self, address: str, receives: Any) -> None:
        self.socket = _socket(zmq.ROUTER)
        self.socket.bind(address)
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(receives)

    def send(self, name: bytes, message: Sent) -> None:
        self.socket.send_multipart((name, msgspec.msgpack.encode(message)))

    def poll(self, seconds: float) -> bool:
        return bool(self.socket.poll(int(seconds * 1000)))

    def receive(self) -> tuple[bytes, Received]:
        name, payload = self.socket.recv_multipart()
        return name, self._decoder.decode(payload)

    def close(self) -> None:
        self.socket.context.destroy()
