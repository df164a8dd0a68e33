"""Why a request was not served."""

from moesaic.protocol.requests import Failure

# What the log and the metrics call a refusal whose error names no cause of its own.
_CAUSES = {401: "unauthorized", 403: "forbidden", 404: "not_found", 408: "timeout", 413: "too_large"}


class RequestError(ValueError):
    """The request cannot be served as it is. `param` names the field at fault.

    `cause` is one of a few fixed words, for the log and the metrics. The message may quote the request, so is for the
    client alone.
    """

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None, cause: str = ""
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.cause = cause or code or _CAUSES.get(status, "invalid_request")


class EngineError(RuntimeError):
    """The request was sound, but the engine is busy, not ready or broken."""

    def __init__(self, message: str, status: int = 500, cause: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.cause = cause or ("unavailable" if status == 503 else "internal_error")


def error_for(failure: Failure | None, message: str) -> RequestError | EngineError:
    match failure:
        case "invalid":
            return RequestError(message)
        case "grammar" | "too_large":
            return RequestError(message, cause=failure)
        case "overloaded":
            return EngineError(message, 503, failure)
    return EngineError(message)
