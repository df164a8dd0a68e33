"""Admin routes for the experts' loads and placement."""

from collections.abc import Mapping
from types import MappingProxyType

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from moesaic.protocol import experts as calls
from moesaic.protocol.experts import ExpertCall
from moesaic.server import bodies
from moesaic.server.engine import Engine
from moesaic.server.errors import EngineError, RequestError
from moesaic.server.responses import json_response

EXPERT_ROUTES: Mapping[str, type[ExpertCall]] = MappingProxyType(
    {
        "/start_expert_distribution_record": calls.StartRecord,
        "/stop_expert_distribution_record": calls.StopRecord,
        "/dump_expert_distribution_record": calls.DumpRecord,
        "/expert_placement": calls.FetchPlacement,
        "/expert_report": calls.FetchReport,
    }
)


async def answer_expert_call(engine: Engine, kind: type[ExpertCall], timeout: float, request: Request) -> Response:
    """The call's fields may be in the query or the body."""
    raw = request.scope["body"]
    call = bodies.read_fields(dict(request.query_params) | (bodies.read_json(raw) if raw.strip() else {}), kind)
    if not engine.ready:
        raise EngineError("The engine is loading, restarting or shutting down. Try again once /ready answers 200.", 503)
    reply = await engine.call(call, timeout)
    if reply.error is not None:
        raise RequestError(reply.error, status=409)
    if kind is calls.FetchReport:
        return HTMLResponse(reply.result["html"])
    # A placement file may have no other key.
    return json_response(reply.result if kind is calls.FetchPlacement else {"status": "ok", **reply.result})
