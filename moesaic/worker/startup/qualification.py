"""Checking the symmetric-memory kernels on a job's own GPUs, and timing them against NCCL, size by size."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.config.job import Job
from moesaic.kernels.gpu.int8_sums import GpuInt8SumOps
from moesaic.kernels.gpu.peer_all_reduce import PeerAllReduce
from moesaic.kernels.gpu.peer_dispatch import PeerDispatch
from moesaic.kernels.gpu.peers import MOST_PROGRAMS, MOST_RANKS, Peers, memory_bytes
from moesaic.kernels.operands import Activations, Norm, PartialSum
from moesaic.kernels.reference.rows import dequantized
from moesaic.models.residual import FusedAllReduces, SymmetricResidual
from moesaic.moe.dispatch import Dispatcher, Dispatchers, DispatchOutput
from moesaic.moe.symmetric import SymmetricDispatcher, SymmetricDispatchers
from moesaic.parallel.symmetric import symmetric_zeros
from moesaic.worker.limits import Limits
from moesaic.worker.startup.dispatch_suite import Suite
from moesaic.worker.startup.dispatchers import NCCL

ALL_REDUCE_TOKENS = 2048  # the most; beyond this NCCL is as fast
DISPATCH_TOKENS = 1024  # the most of one rank
CALLS = 12  # in a timed graph
TRIAL_SECONDS = 30  # that a kernel waits in the trial, for peers that may still be compiling it
GRACE_SECONDS = 100  # beyond --watchdog-timeout when serving, so that the supervisors name the rank at fault first


class TrialFailed(Exception):
    """All ranks raise it together."""


class Timing(NamedTuple):
    operation: str
    by: str
    tokens: int
    microseconds: float  # on the slowest rank


class Qualification:
    """All ranks make the same calls."""

    def __init__(self, job: Job, usual: Dispatchers, limits: Limits) -> None:
        self._job, self._usual, self._suite = job, usual, Suite(job, usual)
        self._world, self._kernels, self._device = usual.groups.world, usual.kernels, usual.kernels.device
        most = ceil_div(limits.step_tokens, job.token_shards)
        most = min(most, ALL_REDUCE_TOKENS if job.plain_tp else DISPATCH_TOKENS)
        self._sizes = [1 << power for power in range((most - 1).bit_length() + 1)]
        self._peers = self._connect()
        self._all_reduces = {each.name: each for each in (PeerAllReduce(self._peers, shots) for shots in (1, 2))}
        self._link = PeerDispatch(self._peers, usual.slots, job.layout.expert_tp_size)

    def _connect(self) -> Peers:
        world, kernels = self._world, self._kernels
        assert isinstance(kernels, GpuInt8SumOps)
        if world.size > MOST_RANKS:
            raise TrialFailed(f"they take at most {MOST_RANKS} ranks")
        programs = world.least(min(kernels.launch.gpu.sm_count, MOST_PROGRAMS), self._device)
        tokens = ceil_div(self._sizes[-1], programs)
        rows = max(tokens, world.size) if self._job.plain_tp else tokens * world.size
        nbytes, problem = memory_bytes(world.size, self._suite.hidden, kernels.dtype, rows, programs), ""
        try:
            memory, addresses = symmetric_zeros(world, nbytes, self._device)
        except RuntimeError as error:
            problem = str(error).partition("\n")[0]
        if not world.least(not problem, self._device):  # after which every rank's memory is zero
            raise TrialFailed(f"torch cannot share memory between the GPUs ({problem or 'on another rank'})")
        peers = Peers(kernels, memory, addresses, world.rank, rows, programs)
        peers.set_patience(TRIAL_SECONDS, fatal=False)
        return peers

    def run(self) -> list[Timing]:
        trial = self._try_all_reduce if self._job.plain_tp else self._try_dispatch
        return [timing for tokens in self._sizes for timing in trial(tokens)]

    def put_to_use(self, chosen: Mapping[int, str]) -> tuple[Dispatchers, FusedAllReduces]:
        self._peers.set_patience(self._job.settings.watchdog_timeout + GRACE_SECONDS, fatal=True)
        if self._job.plain_tp:
            return self._usual, {tokens: self._all_reduces[by] for tokens, by in chosen.items()}
        return SymmetricDispatchers(self._usual, self._link, self._suite.top_k, set(chosen)), {}

    def _try_all_reduce(self, tokens: int) -> Iterator[Timing]:
        """Small whole numbers have the same sum in any order. Three updates take turns, so that a stale one shows."""
        kernels, hidden, quant = self._kernels, self._suite.hidden, self._suite.quant
        random = torch.Generator(self._device).manual_seed(self._world.rank + tokens)
        updates = torch.randint(-2, 3, (3, 2 * tokens, hidden), generator=random, device=self._device).to(kernels.dtype)
        weights = torch.ones(tokens, 2, device=self._device)  # as the experts' results have
        norm = Norm(torch.linspace(0.5, 1.5, hidden, device=self._device).to(kernels.dtype), 1e-6)

        def measure(by: str) -> tuple[Timing, Tensor, Tensor, Activations]:
            fused = {tokens: self._all_reduces[by]} if by != NCCL else {}
            residual = SymmetricResidual(
                kernels, self._world, torch.zeros_like(updates[0, :tokens]), 1, all_reduces=fused
            )
            normed: list[tuple[Tensor, Activations]] = []

            def call(number: int) -> None:
                residual.add_attention(PartialSum(updates[number % len(updates)], weights))
                normed[:] = [residual.mlp_input(norm, quant)]

            return Timing("all-reduce and norm", by, tokens, self._time(call)), residual.stream, *normed[0]

        timing, stream, plain, x = measure(NCCL)
        yield timing
        for by in (name for name, each in self._all_reduces.items() if each.holds(tokens)):
            timing, own_stream, own_plain, own_x = measure(by)
            near = _near(own_plain, plain, 0.01) and _near(dequantized(own_x), dequantized(x), 0.05)
            if not self._world.least(near and torch.equal(own_stream, stream), self._device):
                raise TrialFailed(f"the {by} all-reduce of {tokens} tokens differs from NCCL's")
            yield timing

    def _try_dispatch(self, tokens: int) -> Iterator[Timing]:
        suite, own = self._suite, SymmetricDispatcher(self._link, self._world, tokens)
        sample = suite.sample(tokens)
        results = PartialSum(sample.plain.repeat(self._world.size, 1)[None])

        def measure(dispatcher: Dispatcher, by: str) -> Timing:
            def call(_: int) -> None:
                dispatched = dispatcher.dispatch(*sample)()
                assert isinstance(dispatched, DispatchOutput)
                dispatched.combine(results)()

            return Timing("dispatch and combine", by, tokens, self._time(call))

        yield measure(self._usual.choose(tokens, fixed_shapes=True), NCCL)
        timing = measure(own, own.name)
        if fault := suite.check(own, [suite.sample(tokens), suite.crowded(suite.sample(tokens))]):
            raise TrialFailed(f"in a dispatch of {tokens} tokens, {fault}")
        yield timing

    def _time(self, call: Callable[[int], None]) -> float:
        """In a CUDA graph, where there are those. Every way makes the same calls, so their results can be compared."""
        call(0)  # kernels load, which a capture forbids
        self._check_waits()

        def calls() -> None:
            for number in range(CALLS):
                call(number)

        seconds = _replay_seconds(calls) if self._device.type == "cuda" else _seconds(calls)
        self._check_waits()
        return -self._world.least(-int(seconds * 1e9), self._device) / 1000 / CALLS

    def _check_waits(self) -> None:
        if not self._world.least(not self._peers.gave_up, self._device):
            raise TrialFailed(f"a kernel waited {TRIAL_SECONDS} s for its peers")


def _near(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool(((actual.float() - expected.float()).norm(dim=1) <= tolerance * expected.float().norm(dim=1)).all())


def _seconds(calls: Callable[[], None]) -> float:
    start = time.perf_counter()
    calls()
    return time.perf_counter() - start


def _replay_seconds(calls: Callable[[], None]) -> float:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin(capture_error_mode="thread_local")
        calls()
        graph.capture_end()
        marks = []
        for _ in range(3):  # the first uploads the graph, and brings the ranks into step
            graph.replay()
            marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    return min(marks[0].elapsed_time(marks[1]), marks[1].elapsed_time(marks[2])) / 1000
