"""What Responses and Messages have in common: one choice, streamed as events that are named by their type."""

import abc
import secrets
from collections.abc import Iterator
from typing import Any

import msgspec

from moesaic.frontend.errors import RequestError
from moesaic.frontend.info import served_name
from moesaic.server.answers import Answer, Context
from moesaic.server.chat.turn import Turn, start


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class NamedEventAnswer(Answer):
    end_of_stream = b""

    def __init__(self, context: Context, turn: Turn, streamed: bool, id_prefix: str) -> None:
        if turn.sampling.n != 1 or turn.sampling.regex is not None:
            param = "n" if turn.sampling.n != 1 else "regex"
            raise RequestError(f"{param} is not supported on this route. Use /v1/chat/completions.", param)
        [self.reply] = start(context, turn)
        self.generation = self.reply.generation
        self.model = served_name(context.input_processor.job)
        super().__init__([self.generation], streamed)
        self.ids = [new_id(id_prefix)]

    @abc.abstractmethod
    def new_events(self) -> Iterator[dict[str, Any]]: ...

    def event(self, index: int) -> list[dict[str, Any]] | None:
        return list(self.new_events()) or None

    def frame(self, event: list[dict[str, Any]]) -> bytes:
        """Here an event of the stream's is a list of the protocol's."""
        return b"".join(b"event: %b\ndata: %b\n\n" % (one["type"].encode(), msgspec.json.encode(one)) for one in event)
