"""JSON, errors in OpenAI's or Anthropic's form, and server-sent events."""

import functools
import time
from collections.abc import Iterable
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from moesaic.frontend.errors import EngineError, RequestError
from moesaic.server.answers import Answer
from moesaic.server.engine import Batch, Engine
from moesaic.server.threads import Threads, compute

KEEP_ALIVE_SECONDS = 2.0
_REFUSAL_SECONDS = 0.5  # how long a stream holds its status line back, in case the scheduler refuses the request


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(content), status, headers, "application/json")


def _anthropic_error_body(error: RequestError | EngineError, message: str) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 503: "overloaded_error"}
    kind = kinds.get(error.status, "api_error" if isinstance(error, EngineError) else "invalid_request_error")
    if isinstance(error, RequestError) and error.code == "context_length_exceeded":
        message = f"prompt is too long: {message}"  # the words on which clients compact their history
    return {"type": "error", "error": {"type": kind, "message": message}}


def _error_body(error: RequestError | EngineError, path: str) -> dict[str, Any]:
    # Messages quote the request, which may hold anything.
    message = str(error).encode(errors="backslashreplace").decode()
    if path.startswith("/v1/messages"):
        return _anthropic_error_body(error, message)
    if isinstance(error, EngineError):
        kind = "service_unavailable" if error.status == 503 else "server_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}
    return {"error": {"message": message, "type": "invalid_request_error", "param": error.param, "code": error.code}}


def error_response(error: RequestError | EngineError, path: str) -> Response:
    headers = {503: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    return json_response(_error_body(error, path), error.status, headers)


def _events(answer: Answer, events: Iterable[Any]) -> bytes:
    return b"".join([answer.frame(event) for event in events if event is not None])


class EventStream(Response):
    """Runs a batch for as long as the response lasts, with one write for all that has gathered since the last."""

    media_type = "text/event-stream"

    def __init__(self, engine: Engine, batch: Batch, answer: Answer, threads: Threads) -> None:
        self._engine, self._batch, self._answer, self._threads = engine, batch, answer, threads
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        batch, answer = self._batch, self._answer
        with self._engine.running(batch):
            deadline = time.monotonic() + _REFUSAL_SECONDS
            while not batch.changed and time.monotonic() < deadline:
                await batch.wait()
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            try:
                ending = await self._stream(send)
            except (RequestError, EngineError) as error:
                scope["rejection"] = error
                ending = answer.frame(answer.failure_event(_error_body(error, scope["path"])))
            await send({"type": "http.response.body", "body": ending + answer.end_of_stream})

    async def _stream(self, send: Send) -> bytes:
        """Send all but the last write, which is returned."""
        batch, answer = self._batch, self._answer
        body, last_write = _events(answer, answer.first_events()), 0.0
        while True:
            threads, finished = self._threads.to_write(batch.unsent_logprobs), not batch.unfinished
            events = map(answer.event, batch.take_changed())
            if threads is not None:
                with self._engine.holding(batch):
                    body += await compute(functools.partial(_events, answer, events), threads)
            else:
                body += _events(answer, events)
            if finished:
                return body + _events(answer, answer.last_events())
            now = time.monotonic()
            if body or now - last_write > KEEP_ALIVE_SECONDS:
                batch.writing = True
                await send({"type": "http.response.body", "body": body or b": keep-alive\n\n", "more_body": True})
                batch.writing, body, last_write = False, b"", now
            await batch.wait()
