"""Kernels for ranks that hold the same tokens, and a share of the experts or of the vocabulary. Bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.launcher import Launcher, await_inputs
from moesaic.kernels.gpu.sampling import _noisy
from moesaic.kernels.operands import Routing, SamplingMetadata
from moesaic.kernels.reference.tensor_parallel import TensorParallelOps

PAIRS = constexpr(256)  # for each program
LOGITS = constexpr(2048)


@triton.jit(do_not_specialize=["pairs", "first", "end"])
def _keep_slots(
    slots: tensor, weights: tensor, own_slots: tensor, own_weights: tensor, pairs: tensor, first: tensor, end: tensor,
    PDL: constexpr,
) -> None:
    ids = tl.program_id(0) * PAIRS + tl.arange(0, PAIRS)
    await_inputs(PDL)
    chosen, weight = tl.load(slots + ids, ids < pairs, -1), tl.load(weights + ids, ids < pairs, 0.0)
    here = (chosen >= first) & (chosen < end)
    tl.store(own_slots + ids, tl.where(here, chosen - first, -1), ids < pairs)
    tl.store(own_weights + ids, tl.where(here, weight, 0.0), ids < pairs)


@triton.jit(do_not_specialize=["first_id"])
def _shard_winners(
    logits: tensor, integers: tensor, floats: tensor, winners: tensor, first_id: tensor, held: tensor, PDL: constexpr
) -> None:
    draw, start = tl.program_id(0), tl.program_id(1) * LOGITS
    columns = start + tl.arange(0, LOGITS)
    await_inputs(PDL)
    values = tl.load(logits + draw.to(tl.int64) * held + columns, columns < held, -float("inf"))
    scores, temperature = values, tl.load(floats + 3 * draw)
    if temperature > 0:
        scores = _noisy(values, first_id + columns, integers + 5 * draw, temperature)
    best, index = tl.max(scores, 0, return_indices=True)
    winner = winners + 3 * (draw * tl.num_programs(1) + tl.program_id(1))
    tl.store(winner, tl.max(tl.where(values == values, values, float("inf"))))
    tl.store(winner + 1, best)
    tl.store(winner + 2, (first_id + start + index).to(tl.float32))


@triton.jit
def _choose_winner(
    winners: tensor, integers: tensor, token_table: tensor, table_stride: tensor, tokens: tensor, RANKS: constexpr,
    BLOCKS: constexpr, PDL: constexpr,
) -> None:
    index, entries = tl.program_id(0), tl.arange(0, triton.next_power_of_2(RANKS * BLOCKS))
    winner = winners + 3 * ((entries // BLOCKS * tl.num_programs(0) + index) * BLOCKS + entries % BLOCKS)
    inside, draw = entries < RANKS * BLOCKS, integers + 5 * index
    await_inputs(PDL)
    finite = tl.abs(tl.max(tl.load(winner, inside, -float("inf")))) < float("inf")
    scores = tl.load(winner + 1, inside, -float("inf"))
    token = tl.min(tl.where(scores == tl.max(scores), tl.load(winner + 2, inside, 0.0).to(tl.int32), 2**30))
    tl.store(token_table + tl.load(draw).to(tl.int64) * table_stride + tl.load(draw + 1), tl.where(finite, token, 0))
    tl.store(tokens + index, tl.where(finite, token, -1))


class GpuTensorParallelOps(TensorParallelOps):
    launch: Launcher

    def keep_slots(self, routing: Routing, held: range) -> Routing:
        slots, weights, _ = routing
        own, pairs = Routing(torch.empty_like(slots), torch.empty_like(weights)), slots.numel()
        grid = (ceil_div(pairs, PAIRS.value),)
        self.launch(_keep_slots, grid, slots, weights, *own[:2], pairs, held.start, held.stop)
        return own

    def shard_winners(self, logits: Tensor, sampling: SamplingMetadata, first_id: int, widest: int) -> Tensor:
        (draws, held), blocks = logits.shape, ceil_div(widest, LOGITS.value)
        winners = logits.new_empty(draws, blocks, 3)
        self.launch(_shard_winners, (draws, blocks), logits, *sampling, winners, first_id, held, num_warps=8)
        return winners

    def choose_winner(self, winners: Tensor, sampling: SamplingMetadata, token_table: Tensor) -> Tensor:
        ranks, draws, blocks, _ = winners.shape
        tokens = torch.empty(draws, dtype=torch.int32, device=winners.device)
        self.launch(
            _choose_winner, (draws,), winners, sampling.integers, token_table, token_table.stride(0), tokens,
            RANKS=ranks, BLOCKS=blocks, num_warps=1,
        )
        return tokens
