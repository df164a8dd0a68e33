"""uvicorn's HTTP connection, with the limits that it lacks: on a request's headers, and on the time to send it."""

import asyncio
from http import HTTPStatus
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from moesaic.frontend import limits
from moesaic.frontend.errors import RequestError
from moesaic.server.rejections import Rejections
from moesaic.server.replies import error_response

_LINGER_SECONDS = 2  # closing on a client that is still sending would reset the connection, and lose the reply


class Connection(HttpToolsProtocol):
    def __init__(self, rejections: Rejections, **options: Any) -> None:
        super().__init__(**options)
        self._rejections = rejections
        self._timer: asyncio.TimerHandle | None = None
        self._due = 0.0
        self._receiving = False  # a request has begun, and is not whole yet
        self._framing_bytes = 0  # since the headers or the body last got anywhere
        self._body_bytes = 0
        self._refused = False
        self._exchanges: list[RequestResponseCycle] = []  # several, if they are pipelined

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_clock(limits.REQUEST_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_clock()
        self._cancel_routes()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._refused:
            return
        self._framing_bytes += len(data)
        super().data_received(data)
        if self._framing_bytes > limits.HEADER_BYTES:
            self._refuse(_large_headers())
        elif self._timer is None and not self._answering:  # any byte stops uvicorn's own clock for idle connections
            self._start_clock(limits.IDLE_SECONDS)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._receiving, self._body_bytes = True, 0
        self._start_clock(limits.REQUEST_SECONDS)

    def on_headers_complete(self) -> None:
        # One read can hold whole headers that are too large, or thousands of requests.
        if len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers) > limits.HEADER_BYTES:
            self._refuse(_large_headers())
        elif len(self.pipeline) >= limits.PIPELINED_REQUESTS:
            self._refuse(RequestError("Too many requests are pipelined.", cause="too_large"))
        if self._refused:
            raise ConnectionAbortedError  # stops the parser
        self._framing_bytes = 0
        super().on_headers_complete()
        self._exchanges = [one for one in (*self._exchanges, self.cycle) if not one.response_complete]

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes <= limits.BODY_BYTES:
            earned = len(body) / limits.BODY_BYTES_PER_SECOND
            self._due = min(self._due + earned, self.loop.time() + limits.REQUEST_SECONDS)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._receiving, self._framing_bytes = False, 0
        self._stop_clock()
        super().on_message_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse(RequestError("The request is not valid HTTP/1.1.", cause="malformed_http"))

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _start_clock(self, seconds: float) -> None:
        self._stop_clock()
        self._due = self.loop.time() + seconds
        self._timer = self.loop.call_later(seconds, self._check_clock)

    def _stop_clock(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _check_clock(self) -> None:
        if (left := self._due - self.loop.time()) > 0:
            self._start_clock(left)
        elif self._refused or not self._receiving:
            self.transport.close()
        elif self.pipeline or (self._answering and not self.cycle.more_body):
            self._start_clock(limits.REQUEST_SECONDS)  # it is pipelined, and may wait for the reply before it
        else:
            message = (
                f"The request came too slowly. Its headers have {limits.REQUEST_SECONDS} s, and its body must keep up "
                f"{limits.BODY_BYTES_PER_SECOND // 1024} KiB/s with no pause that long."
            )
            self._refuse(RequestError(message, status=408))

    def _refuse(self, error: RequestError) -> None:
        if self._refused:
            return
        self._refused = True
        self._unset_keepalive_if_required()
        self._start_clock(_LINGER_SECONDS)
        if (
            self._receiving
            and self.cycle is not None
            and self.cycle.scope is self.scope
            and self.cycle.response_started
        ):
            return  # it has been refused already, before its body was read
        scope = cast(Scope, self.scope or {"client": self.client})
        self._rejections.record(error, scope)
        self._cancel_routes()
        if self.pipeline or (self._answering and self.cycle.scope is not self.scope):
            self.transport.abort()  # an earlier request's reply is under way, so there is no place for this one
            return
        response = error_response(error, scope.get("path", ""))
        if "request_id" in scope:
            response.headers["X-Request-Id"] = scope["request_id"]
        head = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}".encode(), b"connection: close"]
        self.transport.write(b"\r\n".join([*head, *map(b": ".join, response.raw_headers), b"", response.body]))

    def _cancel_routes(self) -> None:
        """uvicorn tells only the last of pipelined requests that the client has gone."""
        for exchange in self._exchanges:
            exchange.disconnected = True
            exchange.message_event.set()


def _large_headers() -> RequestError:
    message = f"The request's URL and headers are larger than {limits.HEADER_BYTES // 1024} KiB."
    return RequestError(message, status=431, cause="too_large")
