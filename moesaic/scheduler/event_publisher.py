"""Publishes one DP group's cache events over ZeroMQ as vLLM does, and replays those that a subscriber has missed."""

import itertools
import time
from collections import deque
from typing import Any

import msgspec
import zmq

from moesaic.config.errors import ConfigError
from moesaic.config.kv_events import KvEventsConfig
from moesaic.scheduler.cache_events import Event

_END_OF_REPLAY = (-1).to_bytes(8, signed=True)


class EventPublisher:
    def __init__(self, context: "zmq.Context[Any]", config: KvEventsConfig, dp_rank: int) -> None:
        self._context, self._dp_rank, self._topic = context, dp_rank, config.topic.encode()
        self._numbers = itertools.count()
        self._sent: deque[tuple[int, bytes]] = deque(maxlen=config.buffer_steps if config.replay_endpoint else 0)
        # A wildcard means that subscribers connect to us. Any other address is a subscriber's.
        binds = "*" in config.endpoint or "::" in config.endpoint
        self._live = self._open(zmq.PUB, config.endpoint, binds, config.hwm)
        self.replay = None
        if config.replay_endpoint:
            self.replay = self._open(zmq.ROUTER, config.replay_endpoint, True, 2 * config.buffer_steps + 2)

    def publish(self, events: list[Event]) -> None:
        number, payload = next(self._numbers), msgspec.msgpack.encode((time.time(), events, self._dp_rank))
        self._live.send_multipart((self._topic, number.to_bytes(8), payload))
        self._sent.append((number, payload))

    def answer_replay(self) -> None:
        assert self.replay is not None
        subscriber, *frames = self.replay.recv_multipart()
        if len(frames) != 2 or len(frames[1]) != 8:
            return
        first = int.from_bytes(frames[1])
        for number, payload in self._sent:
            if number >= first:
                self.replay.send_multipart((subscriber, b"", self._topic, number.to_bytes(8), payload), copy=False)
        self.replay.send_multipart((subscriber, b"", b"", _END_OF_REPLAY, b""))

    def _open(self, kind: int, endpoint: str, binds: bool, backlog: int) -> zmq.Socket[bytes]:
        """Group g uses the endpoint's port plus g. Past the backlog, a slow subscriber's messages are dropped."""
        host, _, port = endpoint.rpartition(":")
        address = f"{host}:{int(port) + self._dp_rank}"
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.sndhwm, socket.linger, socket.maxmsgsize, socket.ipv6 = min(backlog, 2**31 - 1), 0, 4096, "[" in host
        try:
            (socket.bind if binds else socket.connect)(address)
        except zmq.ZMQError as error:
            raise ConfigError(f"--kv-events-config cannot use {address}: {error.strerror}.") from None
        return socket
