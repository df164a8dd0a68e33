"""Finds a grammar's errors before its request is queued."""

import functools
import select
import time
from collections import deque

from moesaic.sandbox.channel import Channel
from moesaic.sandbox.messages import SILENCE_SECONDS, TOO_COSTLY, Check, Result

_REMEMBERED_GRAMMARS = 256


class Checker:
    """Threads may share it. Each check that is under way has a process to itself."""

    def __init__(self) -> None:
        self._idle: deque[Channel] = deque()
        self.find_error = functools.lru_cache(_REMEMBERED_GRAMMARS)(self._find_error)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _find_error(self, grammar: str) -> str | None:
        channel, result = self._take(), TOO_COSTLY
        try:
            channel.send(Check(grammar))
            result = _wait(channel)
        finally:
            if result is TOO_COSTLY:
                channel.close()
            else:
                self._idle.append(channel)
        return result.error

    def _take(self) -> Channel:
        try:
            while not (channel := self._idle.pop()).alive:
                channel.close()
        except IndexError:
            return Channel.spawn()
        return channel


def _wait(channel: Channel) -> Result:
    poller, deadline = select.poll(), time.monotonic() + SILENCE_SECONDS
    while (result := channel.receive()) is None:
        poller.register(channel, select.POLLIN if channel.flushed else select.POLLIN | select.POLLOUT)
        if not poller.poll(1000 * max(deadline - time.monotonic(), 0)):
            return TOO_COSTLY
        channel.flush()
    return result
