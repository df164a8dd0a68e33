"""A position in text that is still arriving."""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import regex

Result = TypeVar("Result")
Reading: TypeAlias = Generator[None, None, Result]
Write: TypeAlias = Callable[[str], None]

_NOT_SPACE = regex.compile(r"\S")
_REREAD_CHARACTERS = 2**16  # per output, so that no text can make parsing quadratic


class MalformedError(ValueError):
    """The text is not a call, or there is no telling what its arguments are."""


class Cursor:
    """A pattern must not match before it is certain to: no optional tail, and no branch that begins another.

    `concurrent=False` keeps the GIL, which a busy thread would not hand back for milliseconds.
    """

    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.text, self.ended = text, ended
        self.at = 0
        self.forgotten = 0
        self._rereads_left = _REREAD_CHARACTERS

    def forget(self) -> int:
        """Drop what has been read, but for one character to look behind at. Returns how far positions have moved."""
        count = max(self.at - 1, 0)
        self.text, self.at, self.forgotten = self.text[count:], self.at - count, self.forgotten + count
        return count

    def may_reread(self, characters: int) -> bool:
        allowed = self._rereads_left > 0
        self._rereads_left -= characters
        return allowed

    def peek(self, pattern: regex.Pattern, at: int | None = None, or_cut: bool = False) -> Reading[regex.Match | None]:
        """With `or_cut`, a match that the end of the output cuts short counts too."""
        at = self.at if at is None else at
        while True:
            match = pattern.match(self.text, at, partial=or_cut or not self.ended, concurrent=False)
            if match is None or not match.partial or self.ended:
                return match
            yield

    def take(self, pattern: regex.Pattern, or_cut: bool = False) -> Reading[regex.Match | None]:
        if match := (yield from self.peek(pattern, or_cut=or_cut)):
            self.at = match.end()
        return match

    def need(self, pattern: regex.Pattern) -> Reading[regex.Match]:
        if (match := (yield from self.take(pattern))) is None:
            raise MalformedError
        return match

    def search(self, pattern: regex.Pattern, start: int) -> regex.Match | None:
        """The next match, or a partial one where a match may yet begin. None only once the output has ended."""
        match = pattern.search(self.text, start, partial=not self.ended, concurrent=False)
        assert match is not None or self.ended
        return match

    def find(self, pattern: regex.Pattern, start: int) -> Reading[regex.Match | None]:
        while (match := self.search(pattern, start)) and match.partial:
            start = match.start()
            yield
        return match

    def copy_until(self, pattern: regex.Pattern, write: Write) -> Reading[regex.Match]:
        """Pass text on as it arrives, and stop in front of the match."""
        while True:
            match = self.search(pattern, self.at)
            start, self.at = self.at, match.start() if match else len(self.text)
            if self.at > start:
                write(self.text[start : self.at])
            if match is None:
                raise MalformedError
            if not match.partial:
                return match
            yield

    def after_space(self, start: int) -> Reading[int]:
        match = yield from self.find(_NOT_SPACE, start)
        return match.start() if match else len(self.text)

    def skip_space(self) -> Reading[str]:
        """Returns the next character without taking it, or "" at the end of the output."""
        self.at = yield from self.after_space(self.at)
        return self.text[self.at : self.at + 1]
