"""The API's connection to the scheduler, on the event loop."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import Collection, Iterator, Sequence

import zmq

from moesaic.frontend import limits
from moesaic.frontend.errors import EngineError, RequestError
from moesaic.frontend.generation import Generation
from moesaic.protocol.requests import (
    Abort,
    Action,
    Call,
    Fatal,
    FromScheduler,
    Output,
    Outputs,
    Reply,
    Status,
    Submit,
    ToScheduler,
)
from moesaic.protocol.steps import Capacity
from moesaic.protocol.transport import Link
from moesaic.server.metrics import RequestStats

_READ_SECONDS = 0.1  # the longest that reading a backlog keeps the streams from writing
_SILENCE_SECONDS = 30  # the scheduler is asked for its status every second


class Batch:
    """The generations of one HTTP request. News gathers here until it is taken, so a late writer sends one chunk."""

    def __init__(
        self, generations: Sequence[Generation], streamed: bool, arrival: float, names: Collection[str] = ()
    ) -> None:
        self.names = names  # by which it can be aborted
        self.generations = generations
        self.streamed = streamed
        self.arrival = arrival
        self.last_token_times = [0.0] * len(generations)
        self.unfinished = len(generations)
        self.error: RequestError | EngineError | None = None
        self.changed: set[int] = set()
        self.unsent_tokens = 0
        self.writing = False  # others see this only while the client is not reading
        self.held: list[Output] | None = None  # news that waits while another thread reads the generations
        self.logprobs = self.unsent_logprobs = 0
        self._waiter: asyncio.Future[None] | None = None
        self.count_logprobs(sum(map(_prompt_logprobs, generations)))

    def count_logprobs(self, more: int) -> None:
        self.logprobs += more
        if self.logprobs > limits.LOGPROBS:
            advice = "Ask for fewer at each position, or send fewer prompts at once."
            message = f"A reply may hold at most {limits.LOGPROBS} log-probabilities. {advice}"
            raise RequestError(message, "logprobs", cause="too_large")

    def wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    async def wait(self) -> None:
        """Return when there is news, and at least once a second. Raise if a generation has failed."""
        if self.error is None and self.unfinished and not self.changed:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self.error is not None and not self.changed:
            raise self.error

    async def finished(self) -> None:
        while self.unfinished or self.error is not None:
            await self.wait()

    def take_changed(self) -> set[int]:
        changed, self.changed, self.unsent_tokens, self.unsent_logprobs = self.changed, set(), 0, 0
        return changed


def _prompt_logprobs(generation: Generation) -> int:
    top = generation.request.sampling.prompt_logprobs
    return 0 if top is None else len(generation.prompt_token_ids) * (1 + top)


class Engine:
    def __init__(self, link: Link[ToScheduler, FromScheduler]) -> None:
        self.status = Status(ready=False)
        self.stats = RequestStats()
        self.closing: str | None = None  # why no more requests are taken
        self.failed = False
        self.last_token_time = 0.0
        self._capacity: Capacity | None = None  # outlasts a restart of the workers, so that requests can queue
        self._link = link
        self._open: dict[int, tuple[Batch, int]] = {}
        self._batches: set[Batch] = set()
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self._call_ids = itertools.count()
        self._heard: float | None = None
        self._loop = asyncio.get_running_loop()
        self._read_soon: asyncio.Handle | None = None
        self._descriptor = int(link.socket.getsockopt(zmq.FD))
        self._loop.add_reader(self._descriptor, self._read)

    @property
    def healthy(self) -> bool:
        return not self.failed and (self._heard is None or time.monotonic() - self._heard < _SILENCE_SECONDS)

    @property
    def ready(self) -> bool:
        return self.status.ready and self.closing is None and self.healthy

    @property
    def idle(self) -> bool:
        return not self._batches

    def need_capacity(self) -> Capacity:
        """Raise unless requests are being taken."""
        if self.closing is not None or self._capacity is None:
            raise EngineError(self.closing or "The model is still loading. /ready answers 200 once it has.", 503)
        return self._capacity

    @contextlib.contextmanager
    def running(self, batch: Batch) -> Iterator[None]:
        """Submit a batch, and abort what is left of it on the way out."""
        self.need_capacity()
        if len(self._open) + len(batch.generations) > limits.OPEN_SEQUENCES:
            message = f"The server already holds {limits.OPEN_SEQUENCES} requests. Try again soon."
            raise EngineError(message, 503, "overloaded")
        self._batches.add(batch)
        self._open.update({one.request.id: (batch, index) for index, one in enumerate(batch.generations)})
        try:
            self._send(Submit([generation.request for generation in batch.generations]))
            yield
        finally:
            self._batches.remove(batch)
            self._abort(batch, "abort")

    @contextlib.contextmanager
    def holding(self, batch: Batch) -> Iterator[None]:
        """Leave a running batch's generations unchanged meanwhile."""
        held = batch.held = []
        try:
            yield
        finally:
            batch.held = None
        for output in held:
            self._deliver(output)

    def abort_named(self, name: str | None) -> int:
        """End the requests of that name, or all. They reply with what they have. Returns how many sequences ended."""
        batches = [batch for batch in self._batches if name is None or name in batch.names]
        ids = [one.request.id for batch in batches for one in batch.generations if one.request.id in self._open]
        self._send(Abort(ids))
        for request_id in ids:
            self._deliver(Output(request_id, [], "abort"))
        return len(ids)

    async def call(self, action: Action, timeout: float | None) -> Reply:
        call = Call(next(self._call_ids), action)
        self._calls[call.id] = self._loop.create_future()
        try:
            self._send(call)
            return await asyncio.wait_for(self._calls[call.id], timeout)
        except TimeoutError:
            raise EngineError(f"The scheduler did not answer within {timeout:g} s.", 503) from None
        finally:
            del self._calls[call.id]

    async def fresh_status(self) -> Status:
        """The last known one, if the scheduler is slow to answer."""
        with contextlib.suppress(EngineError):
            await self.call("status", timeout=1)
        return self.status

    def tick(self) -> None:
        """Once a second: let quiet streams send a keep-alive, drop stalled ones, and ask for the status."""
        for batch in self._batches:
            if batch.writing and batch.unsent_tokens > limits.UNSENT_TOKENS:
                self._fail(
                    batch, RequestError(f"The client fell over {limits.UNSENT_TOKENS} tokens behind.", cause="timeout")
                )
            batch.wake()
        self._send(Call(next(self._call_ids), "status"))

    def fail_all(self, error: EngineError) -> None:
        for batch in self._batches:
            if batch.unfinished:
                self._fail(batch, error)

    def close(self) -> None:
        self._loop.remove_reader(self._descriptor)
        if self._read_soon is not None:
            self._read_soon.cancel()
        self._link.close()

    def _send(self, message: ToScheduler) -> None:
        self._link.send(message)
        self._schedule_read()  # ZeroMQ's descriptor signals an edge, which a send can swallow

    def _schedule_read(self) -> None:
        if self._read_soon is None:
            self._read_soon = self._loop.call_soon(self._scheduled_read)

    def _scheduled_read(self) -> None:
        self._read_soon = None
        self._read()

    def _read(self) -> None:
        """A write costs twenty times what a token does, so take the whole backlog, and let each stream write once."""
        news: dict[int, Output] = {}
        fatal, deadline = None, time.monotonic() + _READ_SECONDS
        while self._link.poll(0):
            now = self._heard = time.monotonic()
            if now > deadline:
                self._schedule_read()
                break
            match self._link.receive():
                case Outputs() as step:
                    if step.plain_tokens or any(output.token_ids for output in step.detailed):
                        self.last_token_time = now
                    self._merge(step, news)
                case Status() as status:
                    self._update(status)
                case Reply() as reply:
                    self._update(reply.status)
                    if (answer := self._calls.get(reply.id)) is not None and not answer.done():
                        answer.set_result(reply)
                case Fatal(message):
                    fatal = message
        for output in news.values():
            self._deliver(output)
        if fatal is not None:
            self.failed, self.closing = True, fatal
            self.fail_all(EngineError(fatal))
            for answer in self._calls.values():
                if not answer.done():
                    answer.set_exception(EngineError(fatal, 503))

    def _merge(self, step: Outputs, news: dict[int, Output]) -> None:
        for output in step.outputs:
            earlier = news.setdefault(output.id, output)
            if earlier is output:
                continue
            if not (output.finish_reason or output.logprobs or output.weight_version or output.routed_experts):
                earlier.token_ids += output.token_ids
            else:
                self._deliver(earlier)
                news[output.id] = output

    def _update(self, status: Status) -> None:
        self.status = status
        if status.ready:
            self._capacity = status.capacity

    def _deliver(self, output: Output) -> None:
        if (place := self._open.get(output.id)) is None:
            return  # it was aborted, and this was already on its way
        (batch, index), now = place, self._heard or 0.0
        if batch.held is not None:
            batch.held.append(output)
            return
        generation = batch.generations[index]
        generation.add(output)
        if generation.error is not None:
            self._fail(batch, generation.error)
            return
        if output.timing is not None:
            self.stats.queue.observe(output.timing[0])
            self.stats.prefill.observe(output.timing[1])
        if output.logprobs:
            added = len(output.logprobs) * (1 + len(output.logprobs[0].top_ids))
            batch.unsent_logprobs += added + (_prompt_logprobs(generation) if output.prompt_logprobs else 0)
            try:
                batch.count_logprobs(added)
            except RequestError as error:
                self._fail(batch, error)
                return
        if count := len(output.token_ids):
            if last := batch.last_token_times[index]:
                self.stats.inter_token.observe((now - last) / count, count)
            else:
                self.stats.first_token.observe(now - batch.arrival)
                self.stats.inter_token.observe(0, count - 1)  # these came along with the first
            batch.last_token_times[index] = now
        if generation.finish_reason is not None:
            del self._open[output.id]
            batch.unfinished -= 1
            self.stats.finished[generation.finish_reason] += 1
            if generation.finish_reason != "abort":
                self.stats.end_to_end.observe(now - batch.arrival)
                self.stats.prompt_tokens.observe(len(generation.prompt_token_ids))
                self.stats.output_tokens.observe(len(generation.token_ids))
            if output.finish_reason is None:
                self._send(Abort([output.id]))
        if batch.streamed:
            batch.changed.add(index)
            batch.unsent_tokens += count
        if batch.streamed or not batch.unfinished:
            batch.wake()

    def _fail(self, batch: Batch, error: RequestError | EngineError) -> None:
        batch.error = batch.error or error
        self._abort(batch, "error")
        batch.wake()

    def _abort(self, batch: Batch, reason: str) -> None:
        ids = [one.request.id for one in batch.generations if self._open.pop(one.request.id, None)]
        if ids:
            self.stats.finished[reason] += len(ids)
            self._send(Abort(ids))
