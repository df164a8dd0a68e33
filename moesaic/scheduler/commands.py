"""Commands on their way to the workers. A step carries at most one, and with nothing to run it carries that alone."""

from collections import deque
from collections.abc import Callable
from typing import TypeAlias

from moesaic.protocol.commands import Answer, Command

Done: TypeAlias = Callable[[Answer], None]


class CommandQueue:
    def __init__(self) -> None:
        self._waiting: deque[tuple[Command, Done]] = deque()
        self._in_flight: deque[Done] = deque()

    def send(self, command: Command, done: Done) -> None:
        """`done` is called once every group has reported the command's step, or the workers are gone."""
        self._waiting.append((command, done))

    def take(self) -> Command | None:
        if not self._waiting:
            return None
        command, done = self._waiting.popleft()
        self._in_flight.append(done)
        return command

    def answered(self, answer: Answer) -> None:
        self._in_flight.popleft()(answer)

    def abandon(self) -> None:
        unanswered = [*self._in_flight, *(done for _, done in self._waiting)]
        self._in_flight.clear()
        self._waiting.clear()
        for done in unanswered:
            done(Answer(error="The workers restarted before they had answered. Try again."))
