"""Admin routes for reinforcement learning, with SGLang's bodies."""

from collections.abc import Mapping
from types import MappingProxyType

from starlette.requests import Request
from starlette.responses import Response

from moesaic.frontend.errors import RequestError
from moesaic.protocol import weights as calls
from moesaic.protocol.weights import RolloutCall
from moesaic.server import bodies
from moesaic.server.engine import Engine
from moesaic.server.replies import json_response

PAUSE_ROUTES: Mapping[str, type[RolloutCall]] = MappingProxyType(
    {
        "/pause_generation": calls.Pause,
        "/continue_generation": calls.Continue,
        "/release_memory_occupation": calls.ReleaseMemory,
        "/resume_memory_occupation": calls.ResumeMemory,
    }
)
UPDATE_ROUTES: Mapping[str, type[RolloutCall]] = MappingProxyType(
    {
        "/update_weights_from_disk": calls.UpdateFromDisk,
        "/init_weights_update_group": calls.JoinTrainer,
        "/update_weights_from_distributed": calls.UpdateFromTrainer,
        "/destroy_weights_update_group": calls.LeaveTrainer,
    }
)


async def answer_rollout_call(engine: Engine, kind: type[RolloutCall], request: Request) -> Response:
    """During a recovery it waits. The scheduler's watchdog bounds how long."""
    raw = request.scope["body"].raw
    call = bodies.read_fields(bodies.read_json(raw) if raw.strip() else {}, kind)
    engine.need_capacity()
    reply = await engine.call(call, timeout=None)
    version = {"weight_version": reply.status.weight_version}
    if reply.error is None:
        return json_response({"success": True, "status": "ok", "message": "Done."} | reply.result | version)
    request.scope["rejection"] = RequestError(reply.error)
    error = {"message": reply.error, "type": "invalid_request_error", "param": None, "code": None}
    return json_response({"success": False, "message": reply.error, "error": error} | version, 400)


async def refuse_update(request: Request) -> Response:
    raise RequestError(calls.UPDATES_ARE_OFF, status=403)


async def weight_version(engine: Engine, request: Request) -> Response:
    return json_response({"weight_version": (await engine.fresh_status()).weight_version})
