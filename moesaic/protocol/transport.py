"""Typed msgpack messages over ZeroMQ. A decoder builds only the types that it was given."""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import msgspec
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

logger = logging.getLogger(__name__)

Sent = TypeVar("Sent")
Received = TypeVar("Received")

# Plain integers, because combining the enums costs as much as a send.
_NO_WAIT = int(zmq.DONTWAIT)
_MORE = int(zmq.SNDMORE)


def _socket(kind: int, address: str, context: "zmq.Context[Any] | None" = None) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = (context or zmq.Context()).socket(kind)
    socket.setsockopt(zmq.IPV6, address.startswith("tcp://["))
    # No high-water mark: at the mark ZeroMQ would drop messages or block a step.
    socket.set_hwm(0)
    socket.setsockopt(zmq.LINGER, 1000)
    return socket


def _hub_key(address: str, secret: str) -> bytes | None:
    """The hub's private CURVE key. A link needs its public half to connect, and only the secret yields that."""
    if not secret or not address.startswith("tcp://"):
        return None
    return z85.encode(hashlib.sha256(secret.encode()).digest())


class Watch:
    """What befalls a socket's connections. Call `look` often: ZeroMQ stalls once a thousand events lie unread."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self.refused = False  # a handshake has failed, as it does between two secrets
        self.hung_up = False  # a connection has ended, and no new one has been made
        self._socket = socket
        failures = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
        self._events = socket.get_monitor_socket(failures | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED)

    def look(self) -> bool:
        """True when it sees the first refusal."""
        before = self.refused
        while self._events.poll(0):
            event = recv_monitor_message(self._events)["event"]
            if event in (zmq.EVENT_DISCONNECTED, zmq.EVENT_HANDSHAKE_SUCCEEDED):
                self.hung_up = event == zmq.EVENT_DISCONNECTED
            else:
                self.refused = True
        return self.refused and not before

    def close(self) -> None:
        self._socket.disable_monitor()
        self._events.close()


class Link(Generic[Sent, Received]):
    """A connection to a `Hub`. Messages sent before the hub exists are queued."""

    def __init__(
        self, address: str, name: bytes, receives: Any, secret: str = "", context: "zmq.Context[Any] | None" = None
    ) -> None:
        """A link that shares a `context` is closed by closing its socket."""
        self.socket = _socket(zmq.DEALER, address, context)
        self.socket.setsockopt(zmq.IDENTITY, name)
        if key := _hub_key(address, secret):
            self.socket.curve_serverkey = zmq.curve_public(key)
            self.socket.curve_publickey, self.socket.curve_secretkey = zmq.curve_keypair()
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
    """The listening end, which tells its links apart by name. Over TCP, a `secret` admits and encrypts."""

    def __init__(self, address: str, receives: Any, secret: str = "") -> None:
        self.socket = _socket(zmq.ROUTER, address)
        self.socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
        self._secret = secret
        self.bind(address)
        self._decoder: msgspec.msgpack.Decoder[Received] = msgspec.msgpack.Decoder(receives)

    def bind(self, address: str) -> None:
        if key := _hub_key(address, self._secret):
            self.socket.curve_secretkey, self.socket.curve_server = key, True
        self.socket.bind(address)
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def send(self, name: bytes, message: Sent) -> bool:
        """False if no link of that name is connected."""
        return self.send_to_all((name,), message)

    def send_to_all(self, names: Iterable[bytes], message: Sent) -> bool:
        payload, reached = msgspec.msgpack.encode(message), True
        for name in names:
            try:
                self.socket.send(name, _MORE)
                self.socket.send(payload)
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                reached = False
        return reached

    def poll(self, seconds: float) -> bool:
        return bool(self.socket.poll(int(seconds * 1000)))

    def receive(self) -> tuple[bytes, Received]:
        name, payload = self.socket.recv_multipart()
        return name, self._decoder.decode(payload)

    def pending(self) -> Iterator[tuple[bytes, Received]]:
        """The messages that have already arrived. One that does not decode is logged and dropped."""
        while True:
            try:
                name = self.socket.recv(_NO_WAIT)
            except zmq.Again:
                return
            try:
                message = self._decoder.decode(self.socket.recv())
            except msgspec.DecodeError as error:
                logger.error("Dropped a malformed message from %r: %s", name, error)
            else:
                yield name, message

    def close(self) -> None:
        self.socket.context.destroy()
