"""Sampling without a sort.

The Gumbel-max winner over all tokens is also the winner over any subset that holds it. So draw first, check whether
truncation keeps that token, and only if not, draw again above it with the same noise.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.launcher import Launcher, await_inputs
from moesaic.kernels.gpu.pieces import LOWEST_KEY, ordered
from moesaic.kernels.operands import SamplingMetadata
from moesaic.kernels.reference import sampling

BLOCK = constexpr(4096)
MIX_FIRST, MIX_SECOND = constexpr(sampling.MIX_FIRST), constexpr(sampling.MIX_SECOND)


@triton.jit
def _mixed(words: tensor) -> tensor:
    words = (words ^ (words >> 16)) * MIX_FIRST
    words = (words ^ (words >> 15)) * MIX_SECOND
    return words ^ (words >> 15)


@triton.jit
def _noisy(logits: tensor, ids: tensor, draw: tensor, temperature: tensor) -> tensor:
    low, high = tl.load(draw + 3).to(tl.uint32, bitcast=True), tl.load(draw + 4).to(tl.uint32, bitcast=True)
    first = _mixed(_mixed(low) + tl.load(draw + 1).to(tl.uint32))
    second = _mixed(_mixed(high + first) ^ low)
    words = _mixed(_mixed(ids.to(tl.uint32) + first) ^ second)
    uniform = tl.minimum((words.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The winners come from the smallest uniforms, where 1 - u would lose their digits.
    wait = tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
    return logits / temperature - tl.log(wait)


@triton.jit
def _load_logits(row: tensor, start: tensor, VOCABULARY: constexpr) -> tuple[tensor, tensor]:
    ids = start + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < VOCABULARY, -float("inf")), ids


@triton.jit
def _scan(
    logits: tensor, integers: tensor, floats: tensor, summaries: tensor, VOCABULARY: constexpr, PDL: constexpr
) -> None:
    """For each block of a row: the largest logit (infinity for a NaN), the best score, and whose that is."""
    draw, start = tl.program_id(0), tl.program_id(1) * BLOCK
    await_inputs(PDL)
    values, ids = _load_logits(logits + draw.to(tl.int64) * VOCABULARY, start, VOCABULARY)
    scores, temperature = values, tl.load(floats + 3 * draw)
    if temperature > 0:
        scores = _noisy(values, ids, integers + 5 * draw, temperature)
    best = tl.max(scores)
    index = tl.min(tl.where(scores == best, tl.arange(0, BLOCK), BLOCK - 1))
    summary = summaries + 3 * (draw * tl.num_programs(1) + tl.program_id(1))
    tl.store(summary, tl.max(tl.where(values == values, values, float("inf"))))
    tl.store(summary + 1, best)
    tl.store(summary + 2, (start + index).to(tl.float32))


@triton.jit
def _count_from(row: tensor, floor: tensor, VOCABULARY: constexpr) -> tensor:
    counts = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        values, ids = _load_logits(row, start, VOCABULARY)
        counts += ((ordered(values) >= floor) & (ids < VOCABULARY)).to(tl.int32)
    return tl.sum(counts)


@triton.jit
def _top_k_floor(row: tensor, peak: tensor, top_k: tensor, VOCABULARY: constexpr) -> tensor:
    """A key that the k largest logits reach, and their ties, and no others."""
    lanes = tl.full((BLOCK,), LOWEST_KEY, tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        lanes = tl.maximum(lanes, ordered(_load_logits(row, start, VOCABULARY)[0]))
    # The k-th largest of the lanes' maxima is a lower bound, and for a small k nearly always the answer.
    low, high = tl.full((), LOWEST_KEY, tl.int64), ordered(peak).to(tl.int64)
    while low < high:
        middle = (low + high + 1) >> 1
        enough = tl.sum((lanes >= middle.to(tl.int32)).to(tl.int32)) >= top_k
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
    high, reached = ordered(peak).to(tl.int64), _count_from(row, low.to(tl.int32), VOCABULARY)
    while (reached != top_k) & (low < high):
        middle = (low + high + 1) >> 1
        count = _count_from(row, middle.to(tl.int32), VOCABULARY)
        enough = count >= top_k
        low, high, reached = (
            tl.where(enough, middle, low), tl.where(enough, high, middle - 1), tl.where(enough, count, reached),
        )
    return low.to(tl.int32)


@triton.jit
def _share_above(
    row: tensor, key: tensor, floor: tensor, peak: tensor, temperature: tensor, VOCABULARY: constexpr
) -> tensor:
    """Of the probability from `floor` up, the share of tokens likelier than `key`."""
    above, total = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        values, _ = _load_logits(row, start, VOCABULARY)
        mass, keys = tl.exp((values - peak) / temperature), ordered(values)
        above, total = above + tl.where(keys > key, mass, 0.0), total + tl.where(keys >= floor, mass, 0.0)
    return tl.sum(above) / tl.sum(total)


@triton.jit
def _draw_from(row: tensor, floor: tensor, draw: tensor, temperature: tensor, VOCABULARY: constexpr) -> tensor:
    best, winners = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for start in range(0, VOCABULARY, BLOCK):
        values, ids = _load_logits(row, start, VOCABULARY)
        scores = tl.where(ordered(values) >= floor, _noisy(values, ids, draw, temperature), -float("inf"))
        best, winners = tl.maximum(best, scores), tl.where(scores > best, ids, winners)
    return tl.min(tl.where(best == tl.max(best), winners, VOCABULARY))


@triton.jit
def _choose(
    logits: tensor, integers: tensor, floats: tensor, summaries: tensor, token_table: tensor, table_stride: tensor,
    tokens: tensor, VOCABULARY: constexpr, BLOCKS: constexpr, PDL: constexpr,
) -> None:
    index, blocks = tl.program_id(0), tl.arange(0, triton.next_power_of_2(BLOCKS))
    await_inputs(PDL)
    row, draw = logits + index.to(tl.int64) * VOCABULARY, integers + 5 * index
    summary = summaries + 3 * (index * BLOCKS + blocks)
    peak = tl.max(tl.load(summary, blocks < BLOCKS, -float("inf")))
    scores = tl.load(summary + 1, blocks < BLOCKS, -float("inf"))
    token = tl.min(
        tl.where(scores == tl.max(scores), tl.load(summary + 2, blocks < BLOCKS, 0.0).to(tl.int32), VOCABULARY - 1)
    )
    temperature, top_p = tl.load(floats + 3 * index), tl.load(floats + 3 * index + 1)
    min_p = tl.load(floats + 3 * index + 2)
    top_k, finite = tl.load(draw + 2), tl.abs(peak) < float("inf")
    if finite & (temperature > 0):
        top_k_floor = tl.full((), LOWEST_KEY, tl.int32)
        if top_k > 0:
            top_k_floor = _top_k_floor(row, peak, top_k, VOCABULARY)
        floor = top_k_floor
        if min_p > 0:
            floor = tl.maximum(floor, ordered(tl.minimum(peak + temperature * tl.log(min_p), peak)))
        rejected = finite
        while rejected:
            key = ordered(tl.load(row + token))
            if (key >= floor) & (top_p < 1) & (key < ordered(peak)):
                if _share_above(row, key, top_k_floor, peak, temperature, VOCABULARY) >= top_p:
                    floor = key + 1
            rejected = key < floor
            if rejected:
                drawn = _draw_from(row, floor, draw, temperature, VOCABULARY)
                # Scores that overflowed would draw the same token for ever.
                rejected, token = drawn != token, drawn
    tl.store(token_table + tl.load(draw).to(tl.int64) * table_stride + tl.load(draw + 1), tl.where(finite, token, 0))
    tl.store(tokens + index, tl.where(finite, token, -1))


class GpuSamplingOps(sampling.SamplingOps):
    launch: Launcher

    def sample(self, logits: Tensor, sampling: SamplingMetadata, token_table: Tensor) -> Tensor:
        count, vocabulary = logits.shape
        blocks = ceil_div(vocabulary, BLOCK.value)
        summaries = logits.new_empty(count, blocks, 3)
        tokens = torch.empty(count, dtype=torch.int32, device=logits.device)
        self.launch(_scan, (count, blocks), logits, *sampling, summaries, VOCABULARY=vocabulary, num_warps=8)
        self.launch(
            _choose, (count,), logits, *sampling, summaries, token_table, token_table.stride(0), tokens,
            VOCABULARY=vocabulary, BLOCKS=blocks, num_warps=16,
        )
        return tokens
