"""Where the API does work that would keep the event loop from its streams."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_LARGE_BODY_BYTES = 2**20
_FEW_LOGPROBS, _MANY_LOGPROBS = 2**11, 2**16  # a millisecond or two of writing, and a twentieth of a second


class Threads:
    """Large requests have a queue of their own, so that they delay only each other."""

    def __init__(self) -> None:
        self.ordinary = ThreadPoolExecutor(16, "prepare")  # some of these only wait for a grammar's check
        self._large = ThreadPoolExecutor(2, "large")  # tokenising can take gigabytes

    def to_read(self, body_bytes: int) -> Executor:
        return self._large if body_bytes > _LARGE_BODY_BYTES else self.ordinary

    def to_write(self, logprobs: int) -> Executor | None:
        if logprobs <= _FEW_LOGPROBS:
            return None
        return self._large if logprobs > _MANY_LOGPROBS else self.ordinary

    def close(self) -> None:
        for threads in (self.ordinary, self._large):
            threads.shutdown(wait=False, cancel_futures=True)


async def compute(work: Callable[[], Result], threads: Executor | None) -> Result:
    """Work that is cancelled before its turn never starts."""
    return work() if threads is None else await asyncio.get_running_loop().run_in_executor(threads, work)
