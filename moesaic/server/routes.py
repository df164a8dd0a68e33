"""The HTTP routes."""

import dataclasses
import functools
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, Literal

import msgspec
import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from moesaic import __version__
from moesaic.config.errors import ConfigError
from moesaic.frontend.errors import EngineError, RequestError
from moesaic.frontend.info import describe_job, served_name
from moesaic.frontend.input_processor import InputProcessor
from moesaic.protocol.sampling import SamplingParams
from moesaic.server import bodies, native, rollouts
from moesaic.server.admin import COMMAND_ROUTES, send_command
from moesaic.server.answers import Answer, Context
from moesaic.server.chat.completions import ChatAnswer
from moesaic.server.chat.messages import MessagesAnswer, count_tokens
from moesaic.server.chat.messages_request import CountTokensBody, MessagesBody
from moesaic.server.chat.responses import ResponsesAnswer
from moesaic.server.chat.responses_request import ResponsesBody
from moesaic.server.completions import CompletionAnswer
from moesaic.server.engine import Batch, Engine
from moesaic.server.experts import EXPERT_ROUTES, answer_expert_call
from moesaic.server.guard import Guard, authorise
from moesaic.server.metrics import Snapshot, cache_usage
from moesaic.server.pairing import Pairing, prefill_reply
from moesaic.server.rejections import Rejections
from moesaic.server.replies import EventStream, error_response, json_response
from moesaic.server.threads import Threads, compute

# A request that is small and names no constraint is prepared in less time than a thread takes to wake.
_SMALL_BODY = 8192
_PROBE_SECONDS = 30
_TOKEN_ID_BODIES = (bodies.CompletionBody, bodies.GenerateBody, bodies.DetokenizeBody)


class AbortBody(msgspec.Struct, kw_only=True):
    """SGLang's."""

    rid: str = ""
    abort_all: bool = False


@dataclasses.dataclass(frozen=True)
class Endpoint:
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    methods: tuple[str, ...] = ("GET",)
    access: Literal["public", "key", "admin"] = "key"
    body: type[msgspec.Struct] | None = None


class Api:
    def __init__(self, input_processor: InputProcessor, engine: Engine, threads: Threads, loopback: bool) -> None:
        self._input_processor, self._engine, self._threads, self._loopback = input_processor, engine, threads, loopback
        self._job = input_processor.job
        self._started = int(time.time())
        self._endpoints = (
            self._post("/v1/completions", bodies.CompletionBody, CompletionAnswer),
            self._post("/v1/chat/completions", bodies.ChatBody, ChatAnswer),
            self._post("/v1/responses", ResponsesBody, ResponsesAnswer),
            self._post("/v1/messages", MessagesBody, MessagesAnswer),
            self._post("/v1/messages/count_tokens", CountTokensBody, count_tokens),
            self._post("/generate", bodies.GenerateBody, native.GenerateAnswer),
            self._post("/tokenize", bodies.TokenizeBody, native.tokenize),
            self._post("/detokenize", bodies.DetokenizeBody, native.detokenize),
            Endpoint("/abort_request", self.abort_request, ("POST",), body=AbortBody),
            Endpoint("/version", self.version),
            Endpoint("/v1/models", self.models),
            Endpoint("/v1/models/{model:path}", self.model),
            Endpoint("/v1/loads", self.loads),
            Endpoint("/get_load", self.get_load),
            Endpoint("/server_info", self.server_info),
            Endpoint("/get_server_info", self.server_info),
            Endpoint("/model_info", self.model_info),
            Endpoint("/get_model_info", self.model_info),
            Endpoint("/openapi.json", self.openapi),
            Endpoint("/health", self.health, access="public"),
            Endpoint("/health_generate", self.health_generate, access="public"),
            Endpoint("/ready", self.ready, access="public"),
            Endpoint("/metrics", self.metrics, access="public"),
            Endpoint("/flush_cache", self.flush_cache, ("GET", "POST"), "admin"),
            *(self._command(path, kind) for path, kind in COMMAND_ROUTES.items()),
            *(self._command(path, kind, answer_expert_call) for path, kind in EXPERT_ROUTES.items()),
            *(self._rollout(path, kind) for path, kind in {**rollouts.PAUSE_ROUTES, **rollouts.UPDATE_ROUTES}.items()),
            Endpoint("/get_weight_version", functools.partial(rollouts.weight_version, engine), access="admin"),
        )

    def app(self, rejections: Rejections) -> ASGIApp:
        routes = [Route(one.path, one.handler, methods=one.methods) for one in self._endpoints]
        handlers = dict.fromkeys((RequestError, EngineError, ConfigError, HTTPException, Exception), _refuse)
        public, admin = ({one.path for one in self._endpoints if one.access == kind} for kind in ("public", "admin"))
        settings, paths = self._job.settings, {one.path for one in self._endpoints}
        router = Starlette(routes=routes, exception_handlers=handlers)
        app = Guard(router, settings, self._loopback, rejections, public=public, admin=admin, paths=paths)
        if not settings.origins:
            return app
        # Outermost, since a browser's preflight request carries no key.
        return CORSMiddleware(app, settings.origins, ("GET", "POST"), ("*",), expose_headers=("X-Request-Id",))

    def _post(self, path: str, kind: type[msgspec.Struct], prepare: Callable[[Context, Any], Any]) -> Endpoint:
        return Endpoint(path, functools.partial(self._serve, kind, prepare), ("POST",), body=kind)

    def _command(self, path: str, kind: type, send: Callable[..., Any] = send_command) -> Endpoint:
        handler = functools.partial(send, self._engine, kind, self._job.settings.watchdog_timeout)
        return Endpoint(path, handler, ("GET", "POST"), "admin")

    def _rollout(self, path: str, kind: Any) -> Endpoint:
        if path in rollouts.UPDATE_ROUTES and self._job.update_dir is None:
            return Endpoint(path, rollouts.refuse_update, ("POST",), "admin")
        return Endpoint(path, functools.partial(rollouts.answer_rollout_call, self._engine, kind), ("POST",), "admin")

    async def _serve(
        self, kind: type[msgspec.Struct], prepare: Callable[[Context, Any], Any], request: Request
    ) -> Response:
        arrival = time.monotonic()
        answer, names = await self._prepare(kind, prepare, request)
        request.scope["body"].release()
        if isinstance(answer, Response):
            return answer
        batch = Batch(answer.generations, answer.streamed, arrival, {*names, *answer.ids})
        if answer.streamed:
            return EventStream(self._engine, batch, answer, self._threads)
        with self._engine.running(batch):
            await batch.finished()
        # Parsing a token of a tool call can cost as much as writing a log-probability.
        work = max(batch.logprobs, sum(len(one.token_ids) for one in answer.generations))
        return await compute(lambda: json_response(answer.whole()), self._threads.to_write(work))

    async def _prepare(
        self, kind: type[msgspec.Struct], prepare: Callable[[Context, Any], Any], request: Request
    ) -> tuple[Answer | Response, list[str]]:
        """Also returns the names that the client gave the request."""
        raw = request.scope["body"].raw
        context_length, pinned = self._engine.need_capacity().context_length, _pinned_rank(request)

        def read(fields: dict[str, Any]) -> tuple[Answer | Response, list[str]]:
            pairing = Pairing.take(fields, self._job.settings)
            if pairing is not None and pairing.is_for_prefill(self._job.settings):
                return json_response(prefill_reply(request.scope["server"][0], self._engine.status.bootstrap_port)), []
            body = bodies.read_fields(fields, kind)
            rank = getattr(body, "data_parallel_rank", None) if pinned is None else pinned
            prepared = prepare(Context(self._input_processor, context_length, rank), body)
            if pairing is not None and isinstance(prepared, Answer):
                pairing.assign(prepared.generations)
            given = (request.scope["request_id"], fields.get("rid"), fields.get("request_id"))
            names = [name for name in given if isinstance(name, str)]
            return prepared if isinstance(prepared, Answer) else json_response(prepared), names

        parse = functools.partial(bodies.read_json, raw, holds_token_ids=kind in _TOKEN_ID_BODIES)
        if len(raw) > _SMALL_BODY:
            return await compute(lambda: read(parse()), self._threads.to_read(len(raw)))
        fields = parse()
        return await compute(lambda: read(fields), self._threads.ordinary if _may_constrain(fields) else None)

    async def abort_request(self, request: Request) -> Response:
        body = bodies.read_fields(bodies.read_json(request.scope["body"].raw), AbortBody)
        if body.abort_all:
            authorise(request.headers, self._job.settings, self._loopback, admin=True)
        elif not body.rid:
            raise RequestError("Give rid, or set abort_all.", "rid")
        return json_response(
            {"status": "ok", "aborted": self._engine.abort_named(None if body.abort_all else body.rid)}
        )

    async def version(self, request: Request) -> Response:
        return json_response({"version": __version__})

    def _model_card(self, name: str) -> dict[str, Any]:
        capacity = self._engine.status.capacity
        # SGLang's gateway chooses by this field how to pair jobs. It would take us for vLLM, and not pair them at all.
        paired = self._job.settings.disaggregation_mode in ("prefill", "decode")
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "sglang" if paired else "moesaic",
            "max_model_len": capacity.context_length if capacity else self._job.context_length,
        }

    async def models(self, request: Request) -> Response:
        names = dict.fromkeys((served_name(self._job), *(self._job.settings.served_model_aliases or ())))
        return json_response({"object": "list", "data": list(map(self._model_card, names))})

    async def model(self, request: Request) -> Response:
        Context(self._input_processor, 0).check_model(request.path_params["model"])
        return json_response(self._model_card(request.path_params["model"] or served_name(self._job)))

    async def _loads(self) -> list[dict[str, Any]]:
        status = await self._engine.fresh_status()
        return [
            {
                "dp_rank": load.dp_rank,
                "num_running_reqs": load.running,
                "num_waiting_reqs": load.waiting,
                "num_tokens": load.used_pages * (status.capacity.page_size if status.capacity else 0),
                "token_usage": cache_usage(status, load),
            }
            for load in status.loads
        ]

    async def loads(self, request: Request) -> Response:
        return json_response({"loads": await self._loads()})

    async def get_load(self, request: Request) -> Response:
        return json_response(await self._loads())

    async def server_info(self, request: Request) -> Response:
        return json_response(describe_job(self._job, await self._engine.fresh_status()) | self._input_processor.parsers)

    async def model_info(self, request: Request) -> Response:
        path, kind = self._job.settings.model, self._job.model.model_type
        info = {"model_path": path, "tokenizer_path": path, "model_type": kind, "is_generation": True}
        return json_response(info | {"weight_version": self._engine.status.weight_version})

    async def health(self, request: Request) -> Response:
        if not self._engine.healthy:
            raise EngineError("The engine has failed or does not answer. The server's log has the cause.", 503)
        port = self._engine.status.bootstrap_port  # where a decode job with --prefill-url looks for it
        return json_response({"status": "ok"} | ({"bootstrap_port": port} if port else {}))

    async def ready(self, request: Request) -> Response:
        if not self._engine.ready:
            raise EngineError("The engine is loading, restarting or shutting down.", 503)
        return json_response({"status": "ready"})

    async def health_generate(self, request: Request) -> Response:
        await self.ready(request)
        # Tokens that others have just received prove as much, and a probe might wait behind them.
        start = time.monotonic()
        if start - self._engine.last_token_time > 1 and not self._engine.status.paused:
            params = SamplingParams(max_tokens=1, temperature=0, detokenize=False)
            probe = self._input_processor.admit([0], params, self._engine.need_capacity().context_length)
            batch = Batch([probe], False, start)
            with self._engine.running(batch):
                while self._engine.last_token_time < start or batch.error is not None:
                    if self._engine.status.paused:
                        break
                    if not batch.unfinished:
                        raise EngineError("The probe was aborted before it had a token.", 503)
                    await batch.wait()
                    if time.monotonic() - start > _PROBE_SECONDS:
                        raise EngineError(f"No token was produced in {_PROBE_SECONDS} s.", 503)
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        engine, names = self._engine, self._job.settings.metrics_names
        snapshot = Snapshot(await engine.fresh_status(), engine.ready, engine.stats, served_name(self._job), names)
        registry = prometheus_client.CollectorRegistry()
        registry.register(snapshot)
        prometheus_client.ProcessCollector(registry=registry)
        # Version 0.0.4 of the text format keeps the colons in peers' names.
        return Response(prometheus_client.generate_latest(registry), media_type="text/plain; version=0.0.4")

    async def flush_cache(self, request: Request) -> Response:
        self._engine.need_capacity()
        reply = await self._engine.call("flush_cache", timeout=30)
        if reply.error is not None:
            raise RequestError(reply.error, status=409)
        return json_response({"status": "ok"})

    async def openapi(self, request: Request) -> Response:
        kinds = [one.body for one in self._endpoints if one.body]
        references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
        paths = {}
        for one in self._endpoints:
            operation: dict[str, Any] = {"responses": {"default": {"description": "The result, or an error object."}}}
            if one.body is not None:
                content = {"application/json": {"schema": references[kinds.index(one.body)]}}
                operation["requestBody"] = {"required": True, "content": content}
            for name in re.findall(r"{(\w+):path}", one.path):
                operation["parameters"] = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}}]
            paths[one.path.replace(":path", "")] = {method.lower(): operation for method in one.methods}
        info = {"title": "Moesaic", "version": __version__}
        return json_response({"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": schemas}})


def _may_constrain(fields: dict[str, Any]) -> bool:
    """Checking a grammar can take seconds. Every API spells its constraints as one of these, or as an object."""
    return any(
        name in ("tools", "regex", "sampling_params") or (isinstance(value, dict) and name != "stream_options")
        for name, value in fields.items()
        if value
    )


def _pinned_rank(request: Request) -> int | None:
    given = request.headers.get("x-data-parallel-rank", "")
    try:
        return int(given) if given else None
    except ValueError:
        raise RequestError(f"X-Data-Parallel-Rank must be an integer, not {given[:32]!r}.") from None


async def _refuse(request: Request, error: Exception) -> Response:
    path, rejection = request.scope["path"], _as_rejection(request, error)
    request.scope["rejection"] = rejection
    response = error_response(rejection, path)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _as_rejection(request: Request, error: Exception) -> RequestError | EngineError:
    match error:
        case RequestError() | EngineError():
            return error
        case ConfigError():  # a sampling parameter, whose name comes first
            return RequestError(str(error), str(error).split()[0])
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.scope['path'][:200]}"
            return RequestError(message, status=error.status_code)
    return EngineError("The server failed on this request. Its log has the cause.")
