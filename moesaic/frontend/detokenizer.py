"""Turns tokens into text as they arrive, without splitting a character or showing part of a stop string."""

import codecs
from collections.abc import Container, Sequence

from moesaic.frontend.tokenizer import Tokenizer


def unfinished_marker(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail of `text` that could grow into one of `markers` starts; `len(text)` without one."""
    earliest = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, earliest)
        if start >= 0:
            earliest = start
    return earliest


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, skipped_ids: Container[int], stops: Sequence[str] = (), keep_stop: bool = False
    ) -> None:
        self._piece = tokenizer.piece
        self._skipped_ids = skipped_ids
        self._stops = stops
        self._keep_stop = keep_stop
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
        if not self._stops:
            return text
        known = len(self._held)
        text = self._held + text
        found = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, known - len(stop) + 1))) >= 0
        ]
        if found:
            # The stop that ends first wins, so the result does not depend on where tokens begin.
            end, start, self.matched_stop = min(found)
            self._held, self._bytes = "", b""
            return text[: end if self._keep_stop else start]
        certain = unfinished_marker(text, self._stops)
        self._held = text[certain:]
        return text[:certain]

    def finish(self) -> str:
        """What was held back."""
        rest = self._held + self._bytes.decode(errors="replace")
        self._held, self._bytes = "", b""
        return rest
