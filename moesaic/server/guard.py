"""What every request passes before its route: the keys, the cap on its size, and a watch on its connection."""

import asyncio
import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moesaic.config.settings import Settings
from moesaic.frontend import limits
from moesaic.frontend.errors import RequestError
from moesaic.server.replies import error_response


def _is_key(given: bytes, key: str | None) -> bool:
    # Digests have one length, so not even the key's length shows in the time taken.
    expected = hashlib.sha256((key or "").encode()).digest()
    return hmac.compare_digest(hashlib.sha256(given).digest(), expected) and key is not None


class Guard:
    """Routes find the body in `scope["body"]`, and are cancelled when their client leaves."""

    def __init__(
        self, app: ASGIApp, settings: Settings, loopback: bool, public: Collection[str], admin: Collection[str]
    ) -> None:
        self._app, self._settings, self._loopback, self._public, self._admin = app, settings, loopback, public, admin

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._authorise(scope)
            scope["body"] = await _read_body(scope, receive)
        except RequestError as error:
            return await error_response(error, scope["path"])(scope, receive, send)
        if scope["body"] is None:
            return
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

    def _authorise(self, scope: Scope) -> None:
        api_key, admin_key = self._settings.api_key, self._settings.admin_api_key
        path = scope["path"]
        if not path.isprintable():  # the router would match an admin path with a newline after it
            raise RequestError("The path holds a control character.", status=404)
        if path in self._public:
            return
        if path in self._admin and admin_key is None and not self._loopback:
            raise RequestError("Off loopback, admin routes need the server to have an --admin-api-key.", status=403)
        needs_admin = path in self._admin and admin_key is not None
        if api_key is None and not needs_admin:
            return
        headers = Headers(scope=scope)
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


async def _read_body(scope: Scope, receive: Receive) -> bytes | None:
    """None if the client has left."""
    declared = Headers(scope=scope).get("content-length", "")
    parts: list[Message] = []
    size = 0
    while max(size, int(declared) if declared.isdigit() else 0) <= limits.BODY_BYTES:
        if parts and not parts[-1].get("more_body"):
            return b"".join(part.get("body", b"") for part in parts)
        parts.append(await receive())
        if parts[-1]["type"] == "http.disconnect":
            return None
        size += len(parts[-1].get("body", b""))
    raise RequestError(f"The request body is larger than {limits.BODY_BYTES // 2**20} MiB.", status=413)
