"""How kernels on the GPUs of one node hand each other data, through memory that all of them can address.

Program p of a kernel talks only to program p on the other ranks, in rounds. In round n it writes into its peers' area
n % 2, adds one to their counter n % 2, waits for its own counter to show every rank, and reads its own area. A peer
writes there again only in round n + 2, which it reaches once this rank has signalled round n + 1, and so has done
reading. Rounds are counted on the device, so a CUDA graph can hold the kernels. All ranks must launch the same grids.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div, round_up
from moesaic.kernels.gpu.int8_sums import GpuInt8SumOps
from moesaic.kernels.gpu.rows import CHUNK

MOST_PROGRAMS = 128
MOST_RANKS = 32
LINE = 128  # values; a rank's part of a row starts on a multiple of this
COUNTER_BYTES = constexpr(32)  # for each program
HEAD_BYTES = constexpr(MOST_PROGRAMS * COUNTER_BYTES.value)  # the areas come after the counters
GAVE_UP = constexpr(1 << 62)  # a counter from here up ends every wait
# The entries of `Peers.table`, which is private to its rank.
RANK, AREA_BYTES, PATIENCE, FATAL, ADDRESSES = map(constexpr, range(5))
ROUNDS = constexpr(2 * MOST_RANKS)  # from here on, each program's current round


@triton.jit
def current_round(table: tensor) -> tensor:
    """Only after `await_inputs`."""
    return tl.load(table + ROUNDS + tl.program_id(0), volatile=True)


@triton.jit
def end_round(table: tensor, round: tensor) -> None:
    """Only after `await_peers`, by when every thread has read the old number."""
    tl.store(table + ROUNDS + tl.program_id(0), round + 1)


@triton.jit
def area(table: tensor, rank: tensor, round: tensor, dtype: constexpr) -> tensor:
    """This program's on `rank`, which may be several."""
    offset = HEAD_BYTES + (2 * tl.program_id(0) + round % 2) * tl.load(table + AREA_BYTES)
    return tl.multiple_of((tl.load(table + ADDRESSES + rank) + offset).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _counter(table: tensor, rank: tensor, round: tensor) -> tensor:
    counters = (tl.load(table + ADDRESSES + rank) + tl.program_id(0) * COUNTER_BYTES).to(tl.pointer_type(tl.int64))
    return counters + round % 2


@triton.jit
def signal_peers(table: tensor, round: tensor, RANKS: constexpr) -> None:
    ranks = tl.arange(0, triton.next_power_of_2(RANKS))
    counters = _counter(table, tl.minimum(ranks, RANKS - 1), round)
    tl.debug_barrier()  # so that the release covers every thread's stores
    tl.atomic_add(counters, 1, ranks < RANKS, sem="release", scope="sys")


@triton.jit
def _nanoseconds(polls: tensor, ON_GPU: constexpr) -> tensor:
    if ON_GPU:
        return tl.inline_asm_elementwise("mov.u64 $0, %globaltimer;", "=l", [], tl.int64, is_pure=False, pack=1)
    else:
        return polls * 1_000_000


@triton.jit
def await_peers(table: tensor, round: tensor, RANKS: constexpr, ON_GPU: constexpr) -> None:
    counter, due = _counter(table, tl.load(table + RANK), round), (round // 2 + 1) * RANKS
    polls, fatal = tl.full((), 0, tl.int64), tl.load(table + FATAL)
    deadline = _nanoseconds(polls, ON_GPU) + tl.load(table + PATIENCE)
    # Threads read different times, so the counter alone decides when they leave the loop, which has a barrier.
    while tl.atomic_add(counter, 0, sem="acquire", scope="sys") < due:
        polls += 1
        late = _nanoseconds(polls, ON_GPU) >= deadline
        if ON_GPU:
            tl.inline_asm_elementwise(
                "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p trap; mov.b32 $0, 0; }", "=r,r",
                [(late & (fatal != 0)).to(tl.int32)], tl.int32, is_pure=False, pack=1,
            )
        tl.store(counter, GAVE_UP, late & (fatal == 0))
    tl.debug_barrier()


def memory_bytes(ranks: int, width: int, dtype: torch.dtype, rows: int, programs: int) -> int:
    """For areas of `rows` rows. A row also holds a packed token, a row in chunks, or all ranks' parts of one."""
    return HEAD_BYTES.value + 2 * programs * rows * (round_up(width, CHUNK) + LINE * ranks) * dtype.itemsize


class Peers:
    """One rank's view of the shared memory."""

    def __init__(
        self, ops: GpuInt8SumOps, memory: Tensor, addresses: Sequence[int], rank: int, rows: int, programs: int
    ) -> None:
        """`memory` is `memory_bytes` of zeros, and `addresses` has every rank's. No peer may write before then."""
        self.ops, self.ranks, self.rows, self.programs = ops, len(addresses), rows, programs
        self._memory = memory
        entries = [rank, (memory.nbytes - HEAD_BYTES.value) // (2 * programs), 0, 0, *addresses]
        self.table = torch.zeros(ROUNDS.value + programs, dtype=torch.int64, device=memory.device)
        self.table[: len(entries)] = torch.tensor(entries)

    def set_patience(self, seconds: float, *, fatal: bool) -> None:
        """A longer wait either stops the device, which ends the worker, or goes on with garbage: see `gave_up`."""
        self.table[PATIENCE.value].fill_(int(seconds * 1e9))
        self.table[FATAL.value].fill_(fatal)

    @property
    def gave_up(self) -> bool:
        return bool(self._memory[: HEAD_BYTES.value].view(torch.int64).max() >= GAVE_UP.value)

    def holds(self, tokens: int, rows_per_token: int) -> bool:
        return ceil_div(tokens, self.programs) * rows_per_token <= self.rows

    def grid(self, items: int) -> tuple[int]:
        return (min(items, self.programs),)
