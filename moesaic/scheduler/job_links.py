"""The sockets between jobs. CURVE admits and encrypts, so a job talks only with those that have its secret."""

import http.client
import secrets
import socket
import time
import urllib.request
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

import msgspec
import zmq

from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.protocol.handover import ToDecode, ToPrefill, join_address
from moesaic.protocol.transport import Hub, Link
from moesaic.scheduler.kv_imports import Imports, Peer

LOOK_UP_SECONDS = 1.0


class _Health(msgspec.Struct):
    bootstrap_port: int


def listen_for_decode_jobs(settings: Settings, secret: str) -> Hub[ToDecode, ToPrefill]:
    host, port = settings.host, settings.disaggregation_bootstrap_port
    try:
        address = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
        return Hub(f"tcp://{join_address(address, port)}", ToPrefill, secret)
    except (OSError, zmq.ZMQError) as error:
        raise ConfigError(
            f"Cannot listen for decode jobs on {host}, port {port}: {error.strerror}. "
            "Choose another --disaggregation-bootstrap-port."
        ) from None


def _look_up(url: str) -> str:
    """The HOST:PORT at which the prefill job with this API takes prompts."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url.rstrip("/") + "/health", timeout=LOOK_UP_SECONDS * 2) as reply:
        health = msgspec.json.decode(reply.read(4096), type=_Health)
    return join_address(urlsplit(url).hostname or "", health.bootstrap_port)


class PrefillLinks:
    """A decode job's. A link that has fallen silent is made anew, which drops what is queued on it."""

    def __init__(self, imports: Imports, secret: str, poller: zmq.Poller) -> None:
        self._imports, self._secret, self._poller = imports, secret, poller
        self._context: zmq.Context[Any] = zmq.Context()
        self._links: dict[str, Link[ToPrefill, ToDecode]] = {}
        self._threads = ThreadPoolExecutor(8, "look-up")
        self._look_ups: dict[str, tuple[Future[str], float]] = {}

    def receive(self, readable: dict[Any, int]) -> None:
        for name, link in self._links.items():
            while link.socket in readable and link.poll(0):
                try:
                    self._imports.hear(name, link.receive())
                except msgspec.DecodeError:
                    self._imports.lose(self._imports.peers[name], "It runs another version of Moesaic.")

    def send(self) -> None:
        for peer in self._imports.peers.values():
            if peer.outbox and (link := self._links.get(peer.name) or self._connect(peer)):
                for message in peer.outbox:
                    link.send(message)
                peer.outbox.clear()

    def tick(self) -> None:
        for name in self._imports.tick():
            if (link := self._links.pop(name, None)) is not None:
                self._poller.unregister(link.socket)
                link.socket.close(linger=0)

    def _connect(self, peer: Peer) -> Link[ToPrefill, ToDecode] | None:
        try:
            if (address := self._address(peer) if peer.listed else peer.name) is None:
                return None
            name = secrets.token_hex(8).encode()
            self._links[peer.name] = Link(f"tcp://{address}", name, ToDecode, self._secret, self._context)
        except msgspec.DecodeError:
            self._imports.lose(peer, "It is still starting, or was not given --disaggregation-mode prefill.")
        except (OSError, ValueError, http.client.HTTPException, zmq.ZMQError) as error:
            self._imports.lose(peer, f"It cannot be reached: {error}.")
        else:
            self._poller.register(self._links[peer.name].socket, zmq.POLLIN)
        return self._links.get(peer.name)

    def _address(self, peer: Peer) -> str | None:
        """None until a look-up has ended. That takes a thread, since the scheduler must not wait."""
        if peer.name not in self._look_ups:
            self._look_ups[peer.name] = self._threads.submit(_look_up, peer.name), time.monotonic()
        future, since = self._look_ups[peer.name]
        if not future.done():
            return None
        if future.exception() is None or time.monotonic() > since + LOOK_UP_SECONDS:
            del self._look_ups[peer.name]
            return future.result()
        return None
