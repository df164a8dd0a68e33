"""What every request passes before its route: an id, the keys, the cap on its size, and a watch on its connection."""

import asyncio
import hashlib
import hmac
import re
import uuid
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moesaic.config.settings import Settings
from moesaic.frontend import limits
from moesaic.frontend.errors import EngineError, RequestError
from moesaic.server.rejections import Rejections
from moesaic.server.replies import error_response

_REQUEST_ID = re.compile(r"[ -~]{1,256}")  # it goes into a header and the log
_SMALL_BODY_BYTES = 2**16  # these get in however much memory other bodies hold


def _is_key(given: bytes, key: str | None) -> bool:
    # Digests have one length, so not even the key's length shows in the time taken.
    expected = hashlib.sha256((key or "").encode()).digest()
    return hmac.compare_digest(hashlib.sha256(given).digest(), expected) and key is not None


def authorise(headers: Headers, settings: Settings, loopback: bool, admin: bool) -> None:
    api_key, admin_key = settings.api_key, settings.admin_api_key
    if admin and admin_key is None and not loopback:
        raise RequestError("Off loopback, admin routes need the server to have an --admin-api-key.", status=403)
    needs_admin = admin and admin_key is not None
    if api_key is None and not needs_admin:
        return
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    is_admin, is_user = (
        any(_is_key(one.strip().encode("latin-1"), key) for one in given) for key in (admin_key, api_key)
    )
    if not (is_admin or is_user):
        message = "The key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
        raise RequestError(message, status=401, code="invalid_api_key")
    if needs_admin and not is_admin:
        raise RequestError("This route needs the admin key.", status=403)


class Body:
    """A request's bytes. They count towards a total for the whole server until they are released."""

    def __init__(self, guard: "Guard") -> None:
        self.raw = b""
        self._guard, self._size = guard, 0

    async def read(self, headers: Headers, receive: Receive) -> bool:
        """False if the client has left."""
        declared = headers.get("content-length", "")
        gathered = bytearray()
        while max(self._size, int(declared) if declared.isdigit() else 0) <= limits.BODY_BYTES:
            if (message := await receive())["type"] == "http.disconnect":
                return False
            gathered += message.get("body", b"")
            self._guard.held_bytes += len(gathered) - self._size
            self._size = len(gathered)
            if self._size > _SMALL_BODY_BYTES and self._guard.held_bytes > limits.HELD_BODY_BYTES:
                raise EngineError("The server is reading too many large requests. Try again soon.", 503, "overloaded")
            if not message.get("more_body") and self._size <= limits.BODY_BYTES:
                self.raw = bytes(gathered)
                return True
        raise RequestError(f"The request body is larger than {limits.BODY_BYTES // 2**20} MiB.", status=413)

    def release(self) -> None:
        self._guard.held_bytes -= self._size
        self.raw, self._size = b"", 0


class Guard:
    """Routes find `request_id` and a `Body` in the scope, and leave any error there as `rejection`.

    They are cancelled when their client leaves.
    """

    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        loopback: bool,
        rejections: Rejections,
        *,
        public: Collection[str],
        admin: Collection[str],
        paths: Collection[str],
    ) -> None:
        self._app, self._settings, self._loopback, self._rejections = app, settings, loopback, rejections
        self._public, self._admin, self._paths = public, admin, paths
        self.held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, path = Headers(scope=scope), scope["path"]
        given = headers.get("x-request-id", "")
        request_id = scope["request_id"] = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex
        if path in self._paths:
            scope["known_path"] = path
        body = scope["body"] = Body(self)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                # Anthropic's clients read the second name.
                names = (b"x-request-id", b"request-id") if path.startswith("/v1/messages") else (b"x-request-id",)
                message["headers"] = [*message["headers"], *((name, request_id.encode()) for name in names)]
            await send(message)

        try:
            try:
                if not path.isprintable():  # the router would match an admin path with a newline after it
                    raise RequestError("The path holds a control character.", status=404)
                if path not in self._public:
                    authorise(headers, self._settings, self._loopback, path in self._admin)
                if not await body.read(headers, receive):
                    return
            except (RequestError, EngineError) as error:
                self._rejections.record(error, scope)
                return await error_response(error, path)(scope, receive, send_with_id)
            await self._run_route(scope, receive, send_with_id)
        finally:
            body.release()
            rejection = scope.pop("rejection", None)  # its traceback holds all that the route had in hand
            if rejection is not None and path not in self._public:  # a probe's 503 is an answer
                self._rejections.record(rejection, scope)

    async def _run_route(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = asyncio.ensure_future(self._app(scope, receive, send))
        departure = asyncio.ensure_future(receive())  # after the body, only the end of the exchange can arrive
        try:
            await asyncio.wait((route, departure), return_when=asyncio.FIRST_COMPLETED)
        finally:
            departure.cancel()
            route.cancel()
        await asyncio.wait((route,))
        if not route.cancelled():
            route.result()
