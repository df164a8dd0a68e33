"""Turns tokens into text as they arrive, without splitting a character or showing part of a stop string."""

import codecs
from collections.abc import Container, Sequence

from moesaic.frontend.formats import THINK_CLOSE, unfinished_marker
from moesaic.frontend.reasoning import ReasoningSpan
from moesaic.frontend.tokenizer import Tokenizer


class Detokenizer:
    """With `reasoning`, stop strings apply to the answer that follows it, unless they name its closing tag."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        skipped_ids: Container[int],
        stops: Sequence[str] = (),
        keep_stop: bool = False,
        reasoning: ReasoningSpan | None = None,
    ) -> None:
        self._piece = tokenizer.piece
        self._skipped_ids = skipped_ids
        self._stops = stops
        self._reasoning_stops = [stop for stop in stops if THINK_CLOSE in stop]
        self._keep_stop = keep_stop
        self.reasoning = reasoning
        self._bytes = b""  # the start of a character
        self._held = ""  # what may be the start of a stop string
        self.matched_stop: str | None = None

    def push(self, token_id: int, may_stop: bool = True) -> str:
        """The text that is now certain. Nothing may be pushed once `matched_stop` is set."""
        if token_id in self._skipped_ids:
            return ""
        pending = self._bytes + self._piece(token_id)
        text, used = codecs.utf_8_decode(pending, "replace", False)
        self._bytes = pending[used:]
        if self.reasoning is not None and not self.reasoning.over:
            thought, answer = self.reasoning.push(text)
            text = self._until_stop(thought, self._reasoning_stops, may_stop)
            return text + self._until_stop(answer, self._stops, may_stop) if answer and not self.matched_stop else text
        return self._until_stop(text, self._stops, may_stop) if self._stops else text

    def _until_stop(self, text: str, stops: Sequence[str], may_stop: bool) -> str:
        if not stops:
            return text
        known = len(self._held)
        text = self._held + text
        found = [
            (start + len(stop), start, stop)
            for stop in stops
            if may_stop and (start := text.find(stop, max(0, known - len(stop) + 1))) >= 0
        ]
        if found:
            # The stop that ends first wins, so the result does not depend on where tokens begin.
            end, start, self.matched_stop = min(found)
            self.finish()
            return text[: end if self._keep_stop else start]
        certain = unfinished_marker(text, stops)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back."""
        rest = self._held + (self.reasoning.finish() if self.reasoning else "") + self._bytes.decode(errors="replace")
        self._held, self._bytes = "", b""
        return rest
