"""What each rank does for `moesaic bench comm`. The results that are checked are those of the timed runs."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import msgspec
import torch
from torch import Tensor
from torch.distributed import Store

from moesaic.arithmetic import ceil_div
from moesaic.config.errors import ConfigError
from moesaic.config.job import Job, RankPlacement
from moesaic.moe.dispatch import Dispatcher, Overflow
from moesaic.parallel.groups import Group, Groups
from moesaic.parallel.overlap import Pausing
from moesaic.worker.limits import choose_limits
from moesaic.worker.startup.collectives import Collectives, choose_collectives
from moesaic.worker.startup.device import choose_kernels, claim_device
from moesaic.worker.startup.dispatch_suite import Sample, Suite
from moesaic.worker.startup.dispatchers import connect_dispatchers

# Runs its exchanges once, each within a context that it gets from its argument, and returns the result.
Trial: TypeAlias = Callable[[Callable[[], AbstractContextManager[None]]], Tensor]

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter")
PERIOD = 65521  # of a collective's terms; a prime, so that no misplaced block of them looks right
HEADING = f"{'':16}{'by':21}{'tokens':>7}{'bytes':>12}{'us':>11}{'GB/s':>10}"


class Measurement(msgspec.Struct):
    operation: str
    by: str  # the group, or the dispatcher
    tokens: int
    in_graph: bool
    bytes: int  # that the mean rank sends to others
    microseconds: float  # the median on the slowest rank
    bandwidth_gb_s: float
    fault: str | None

    def __str__(self) -> str:
        figures = f"{self.tokens:7}{self.bytes:12}{self.microseconds:11.1f}{self.bandwidth_gb_s:10.3g}"
        verdict = f"  WRONG: {self.fault}" if self.fault else ""
        return f"{self.operation:16}{self.by:21}{figures}{'  graph' * self.in_graph}{verdict}"


class Results(msgspec.Struct):
    device: str
    cases: int  # of the dispatcher suite
    faults: list[str]
    measurements: list[Measurement]
    trials: list[dict[str, Any]] = []  # of the symmetric-memory kernels against NCCL
    fastest: str = ""


def _trial_table(collectives: Collectives) -> str:
    ways = list(dict.fromkeys(each.by for each in collectives.timings))
    lines = [f"\n{collectives.timings[0].operation}, in us\n{'tokens':>7}" + "".join(f"{by:>11}" for by in ways)]
    for tokens, alike in itertools.groupby(collectives.timings, key=lambda each: each.tokens):
        times = {each.by: f"{each.microseconds:.1f}" for each in alike}
        lines.append(f"{tokens:7}" + "".join(f"{times.get(by, ''):>11}" for by in ways))
    return "\n".join([*lines, f"Fastest: {collectives.description}.\n"])


def bench_rank(sizes: Sequence[int], repeats: int, job: Job, this_rank: RankPlacement, store: Store) -> Results:
    """`sizes` are in tokens; by default they go up to the most that a rank has in a step."""
    device, ranks = claim_device(job, this_rank), job.token_shards
    on_gpu, limits = device.type == "cuda", choose_limits(job, device.type == "cuda")
    most, most_in_graph = ceil_div(limits.step_tokens, ranks), max(limits.graph_buckets, default=0) // ranks
    if max(sizes, default=0) > most:
        raise ConfigError(
            f"--tokens {max(sizes)} exceeds a step's {most} tokens per rank. Raise --chunked-prefill-size."
        )
    sizes = sizes or sorted({min(4**power, most) for power in range(most.bit_length())})
    groups = Groups.connect(job.layout, this_rank.rank, store, device)
    results = Results(torch.cuda.get_device_name() if on_gpu else "CPU", 0, [], [])

    def say(line: object) -> None:
        if this_rank.rank == 0:
            print(line, flush=True)

    with torch.inference_mode():
        dispatchers = connect_dispatchers(job, this_rank, groups, choose_kernels(job, device), limits)
        collectives = choose_collectives(job, this_rank, dispatchers, limits, always_tries=on_gpu)
        suite = Suite(job, collectives.dispatchers if job.settings.collective_backend == "symmetric" else dispatchers)
        bench = _Bench(suite, groups, repeats, dispatches=not job.plain_tp)
        ranks, hidden = job.layout.world_size, job.model.hidden_size
        say(f"{ranks} ranks on {results.device}, with tokens of {hidden} values.\n{HEADING}")
        for measurement in bench.run([(tokens, tokens <= most_in_graph) for tokens in sizes]):
            say(measurement)
            results.measurements.append(measurement)
            if measurement.fault:
                results.faults.append(f"{measurement.operation} of {measurement.tokens} tokens: {measurement.fault}")
        results.trials, results.fastest = [each._asdict() for each in collectives.timings], collectives.description
        results.faults += [f"symmetric memory: {collectives.fault}"] * bool(collectives.fault)
        if collectives.timings:
            say(_trial_table(collectives))
        for outcome in () if job.plain_tp else suite.run(limits):
            results.cases += 1
            if outcome.fault:
                results.faults.append(f"{outcome.dispatcher}, {outcome.case}: {outcome.fault}")
    suite.dispatchers.close()
    return results


class _Bench:
    def __init__(self, suite: Suite, groups: Groups, repeats: int, dispatches: bool) -> None:
        self._suite, self._groups, self._repeats, self._dispatches = suite, groups, repeats, dispatches
        self._world, self._device = groups.world, suite.kernels.device

    def run(self, sizes: list[tuple[int, bool]]) -> Iterator[Measurement]:
        """A size comes with whether a server would run it in a graph."""
        attention = self._groups.attention
        for group in [self._world] + [attention] * (1 < attention.size < self._world.size):
            for operation in COLLECTIVES:
                for tokens, in_graph in sizes:
                    trial, judge = self._collective(group, operation, tokens)
                    yield from self._measure(trial, judge, [operation], group.name, tokens, in_graph)
        combines = []
        for tokens, in_graph in sizes if self._dispatches else ():
            dispatcher = self._suite.dispatchers.choose(tokens, fixed_shapes=in_graph)
            trial, judge = self._round_trip(dispatcher, self._suite.sample(tokens))
            dispatch, combine = self._measure(trial, judge, ["dispatch", "combine"], dispatcher.name, tokens, in_graph)
            yield dispatch
            combines.append(combine)
        yield from combines

    def _collective(self, group: Group, operation: str, tokens: int) -> tuple[Trial, Callable[[Tensor], str | None]]:
        """The whole tensor holds `tokens` tokens. Its terms are -1, 0 and 1, whose sums bfloat16 holds exactly."""
        tables = torch.randint(-1, 2, (group.size, PERIOD), generator=torch.Generator().manual_seed(group.first_rank))
        part = ceil_div(tokens * self._suite.hidden, group.size)

        def tiled(table: Tensor, count: int) -> Tensor:
            return table.to(self._device, self._suite.kernels.dtype).repeat(ceil_div(count, PERIOD))[:count]

        if operation == "all-gather":
            terms, expected = tiled(tables[group.rank], part), torch.cat([tiled(table, part) for table in tables])
        else:
            terms, expected = (tiled(table, part * group.size) for table in (tables[group.rank], tables.sum(0)))
            expected = expected if operation == "all-reduce" else expected[part * group.rank :][:part]
        start = getattr(group, operation.replace("-", "_"))

        def trial(timed: Callable[[], AbstractContextManager[None]]) -> Tensor:
            own = terms.clone()
            with timed():
                return start(own).wait()

        def judge(result: Tensor) -> str | None:
            wrong, rank = self._share([int((result != expected).sum())])[:, 0].max(0)
            return f"rank {int(rank)} got {int(wrong)} wrong value(s)" if wrong else None

        return trial, judge

    def _round_trip(self, dispatcher: Dispatcher, sample: Sample) -> tuple[Trial, Callable[[Tensor], str | None]]:
        def forward(timed: Callable[[], AbstractContextManager[None]]) -> Pausing[Tensor]:
            yield from ()
            with timed():
                dispatched = dispatcher.dispatch(*sample)()
            assert not isinstance(dispatched, Overflow), "even routing needs no slabs"
            outputs: Any = self._suite.experts(dispatched)
            with timed():
                returned = dispatched.combine(outputs)()
            return self._suite.kernels.reduce(returned)

        return lambda timed: dispatcher.drive([forward(timed)])[0], lambda result: self._suite.judge([sample], [result])

    def _measure(
        self,
        trial: Trial,
        judge: Callable[[Tensor], str | None],
        operations: list[str],
        by: str,
        tokens: int,
        in_graph: bool,
    ) -> Iterator[Measurement]:
        counts: list[int] = []
        trial(functools.partial(self._counting, counts))  # which is also the warm-up
        result, times = self._time(trial, in_graph)
        medians = torch.tensor(times).view(self._repeats, len(operations)).median(0).values
        slowest, sent = self._share(medians.tolist()).amax(0).tolist(), self._share(counts).mean(0).tolist()
        fault = judge(result)
        for operation, count, taken in zip(operations, sent, slowest, strict=True):
            yield Measurement(operation, by, tokens, in_graph, round(count), taken, count / taken / 1000, fault)

    @contextlib.contextmanager
    def _counting(self, counts: list[int]) -> Iterator[None]:
        """Bytes are counted as a profile counts them."""
        self._world.tracer.start()
        yield
        counts.append(sum(message.moved(self._world.rank) for message in self._world.tracer.stop().messages))

    def _time(self, trial: Trial, in_graph: bool) -> tuple[Tensor, list[float]]:
        """The last run's result, and the microseconds of every exchange."""
        marks: list[tuple[Any, Any]] = []
        on_gpu, token = self._device.type == "cuda", torch.zeros(1, device=self._device)

        def now() -> Any:
            if not on_gpu:
                return time.perf_counter()
            return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True, external=in_graph))

        @contextlib.contextmanager
        def timed() -> Iterator[None]:
            self._world.all_gather(token).wait()  # so that all ranks start together
            start = now()
            yield
            marks.append((start, now()))

        graph = torch.cuda.CUDAGraph() if in_graph else None
        with torch.cuda.graph(graph, capture_error_mode="thread_local") if graph else contextlib.nullcontext():
            for _ in range(self._repeats):
                result = trial(timed)
        if not on_gpu:
            return result, [(end - start) * 1e6 for start, end in marks]
        if graph:
            graph.replay()  # the first one uploads it
            graph.replay()
        torch.cuda.synchronize()
        return result, [start.elapsed_time(end) * 1000 for start, end in marks]

    def _share(self, values: Sequence[float]) -> Tensor:
        """[ranks, values], on the host."""
        return self._world.all_gather(torch.tensor([values], dtype=torch.float64, device=self._device)).wait().cpu()
