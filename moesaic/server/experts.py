"""Admin routes for the experts' loads and placement."""

from collections.abc import Mapping
from types import MappingProxyType

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from moesaic.protocol import experts as calls
from moesaic.protocol.experts import ExpertCall
from moesaic.server.admin import result_of
from moesaic.server.engine import Engine
from moesaic.server.replies import json_response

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
    result = await result_of(engine, kind, timeout, request)
    if kind is calls.FetchReport:
        return HTMLResponse(result["html"])
    # A placement file may have no other key.
    return json_response(result if kind is calls.FetchPlacement else {"status": "ok", **result})
