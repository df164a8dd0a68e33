"""Follows the reasoning at the start of an answer token by token, for stop strings and for `usage`."""

from collections.abc import Sequence

from moesaic.frontend.formats import THINK_CLOSE, THINK_OPEN, unfinished_marker


class ReasoningSpan:
    """`thinking` says that the prompt has left a <think> open. Otherwise the output may begin with one."""

    def __init__(self, thinking: bool, call_openers: Sequence[str] = ()) -> None:
        self.over = False  # all further text is the answer's
        self._thinking = thinking
        self._started = self._closed = False
        self._openers = call_openers
        self._markers = (THINK_CLOSE, *call_openers)
        self._held = ""
        self._held_tokens = self._tokens = 0
        self._tokens_before_call: int | None = None

    @property
    def tokens(self) -> int:
        """Those between the tags. Reasoning that is never closed ends at a tool call."""
        if self._closed or not self._thinking:
            return self._tokens
        return self._tokens + self._held_tokens if self._tokens_before_call is None else self._tokens_before_call

    def push(self, text: str) -> tuple[str, str]:
        """Take one token's text. Returns the text now known to precede the answer, and that known to be in it."""
        text, self._held = self._held + text, ""
        self._held_tokens += 1
        if self._closed:
            return self._after_close("", text)
        if not self._started:
            head = text.lstrip()
            if head.startswith(THINK_OPEN):
                self._started = self._thinking = True
                self._held_tokens = 0
            elif len(text) < 64 and (THINK_OPEN.startswith(head) or THINK_CLOSE.startswith(head)):
                self._held = text
                self._count(self._thinking and not head)
                return "", ""
            elif not (self._thinking or head.startswith(THINK_CLOSE)):
                self.over = True
                return "", text
            self._started = True
        if "<" not in text:  # every marker begins so
            self._count(True)
            return text, ""
        before, tag, after = text.partition(THINK_CLOSE)
        if tag:
            self._closed = True
            return self._after_close(before + tag, after)
        if self._tokens_before_call is None and any(opener in text for opener in self._openers):
            self._tokens_before_call = self._tokens
        certain = unfinished_marker(text, self._markers)
        self._held = text[certain:]
        self._count(not self._held)
        return text[:certain], ""

    def finish(self) -> str:
        """What was held back."""
        rest, self._held = self._held, ""
        return rest

    def _count(self, certain: bool) -> None:
        if certain:
            self._tokens += self._held_tokens
            self._held_tokens = 0

    def _after_close(self, reasoning: str, text: str) -> tuple[str, str]:
        """The blank line after the tag is no part of the answer."""
        answer = text.lstrip()
        self.over = bool(answer)
        return reasoning + text[: len(text) - len(answer)], answer
