"""Why a request was not served."""

from moesaic.protocol.requests import Failure


class RequestError(ValueError):
    """The request cannot be served as it is. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code


class EngineError(RuntimeError):
    """The request was sound, but the engine is busy, not ready or broken."""

    def __init__(self, message: str, status: int = 500) -> None:
        super().__init__(message)
        self.status = status


def error_for(failure: Failure | None, message: str) -> RequestError | EngineError:
    if failure == "invalid":
        return RequestError(message)
    return EngineError(message, 503 if failure == "overloaded" else 500)
