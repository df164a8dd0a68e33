"""Counts and logs the requests that end in an error. An error's message may quote the prompt, so it is never logged."""

import logging
import re
import time
from collections import Counter

from starlette.types import Scope

from moesaic.frontend.errors import EngineError, RequestError

log = logging.getLogger(__name__)

LOGGED_LINES, LOG_WINDOW_SECONDS = 200, 10  # so that a flood of bad requests cannot fill the disk
_FIELD = re.compile(r"[A-Za-z0-9_.\[\]]{1,64}")


class Rejections:
    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._window_end, self._in_window = 0.0, 0

    def record(self, error: RequestError | EngineError, scope: Scope) -> None:
        """`scope` may be that of a request whose headers never ended."""
        self._counts[error.cause] += 1
        if (now := time.monotonic()) > self._window_end:
            self._window_end, self._in_window = now + LOG_WINDOW_SECONDS, 0
        self._in_window += 1
        if self._in_window == LOGGED_LINES + 1:
            log.warning("For up to %d s, further rejections are counted but not logged.", LOG_WINDOW_SECONDS)
        if self._in_window > LOGGED_LINES:
            return
        param = error.param if isinstance(error, RequestError) else None
        log.info(
            "Rejected a request: cause=%s status=%d route=%s field=%s client=%s id=%s",
            error.cause,
            error.status,
            scope.get("known_path", "-"),
            param if param and _FIELD.fullmatch(param) else "-",
            (scope.get("client") or "-")[0],
            scope.get("request_id", "-"),
        )
