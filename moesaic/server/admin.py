"""Admin routes that are a command to the workers. The body holds the command's fields, and the answer their result."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from moesaic.frontend.errors import EngineError, RequestError
from moesaic.protocol.commands import Command, StartProfile, StopProfile
from moesaic.protocol.requests import Action
from moesaic.server import bodies
from moesaic.server.engine import Engine
from moesaic.server.replies import json_response

COMMAND_ROUTES: Mapping[str, type[Command]] = MappingProxyType(
    {
        "/start_profile": StartProfile,
        "/stop_profile": StopProfile,
    }
)


async def send_command(engine: Engine, kind: type[Command], timeout: float, request: Request) -> Response:
    return json_response({"status": "ok", **await result_of(engine, kind, timeout, request)})


async def result_of(engine: Engine, kind: type, timeout: float, request: Request) -> dict[str, Any]:
    """Fields that are text may be in the query too."""
    raw = request.scope["body"].raw
    command: Action = bodies.read_fields(
        dict(request.query_params) | (bodies.read_json(raw) if raw.strip() else {}), kind
    )
    if not engine.ready:
        raise EngineError("The engine is loading, restarting or shutting down. Try again once /ready answers 200.", 503)
    reply = await engine.call(command, timeout)
    if reply.error is not None:
        raise RequestError(reply.error, status=409)
    return reply.result
