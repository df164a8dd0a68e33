"""Deterministic inference with speculation: only the device knows a token's position, so it cuts the splits again."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels import operands
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.pieces import SPAN_BEGIN, SPAN_END, SPAN_ROW

UNIT, MOST = constexpr(operands.KV_SPLIT_UNIT), constexpr(operands.MAX_FIXED_KV_SPLITS)
POWERS, BLOCK = constexpr(operands.MAX_FIXED_KV_SPLITS.bit_length()), constexpr(512)


@triton.jit
def _sizes(
    rows: tensor, positions: tensor, tokens: tensor, end: tensor, padding_row: tensor, COARSENESS: constexpr
) -> tuple[tensor, tensor]:
    """Units and splits of these tokens: none for padding, or from `end` on."""
    real = tl.load(rows + tokens, tokens < end, padding_row) != padding_row
    units = tl.where(real, tl.load(positions + tokens, real, 0) // UNIT + 1, 0)
    counts = real.to(tl.int32)
    for power in tl.static_range(1, POWERS):
        counts = tl.where(units >= COARSENESS * 4**power, 2**power, counts)
    return units, counts


@triton.jit(do_not_specialize=["paged", "workers", "padding_row"])
def recut(
    rows: tensor, positions: tensor, spans: tensor, of_worker: tensor, of_token: tensor, paged: tensor, workers: tensor,
    padding_row: tensor, COARSENESS: constexpr, PDL: constexpr,
) -> None:
    """Program n writes token n's spans, and finds worker n's first. Bound by latency."""
    own, block = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(PDL)
    first, total = 0, 0
    for start in range(0, paged, BLOCK):
        units, counts = _sizes(rows, positions, start + block, paged, padding_row, COARSENESS)
        first, total = first + tl.sum(tl.where(start + block < own, counts, 0)), total + tl.sum(units + counts)
    tl.store(of_token + own, first, own <= paged)

    index = tl.arange(0, MOST)
    own_units, count = _sizes(rows, positions, own, paged, padding_row, COARSENESS)
    span, used, parts = spans + 4 * (first + index), index < count, tl.maximum(count, 1)
    end = tl.load(positions + own, count > 0, 0) + 1
    tl.store(span, own, used)
    tl.store(span + SPAN_ROW, tl.load(rows + own, count > 0, 0), used)
    tl.store(span + SPAN_BEGIN, index * own_units // parts * UNIT, used)
    tl.store(span + SPAN_END, tl.minimum((index + 1) * own_units // parts * UNIT, end), used)

    # Which worker takes a split changes no result, so a token's are taken to cost the same.
    left, passed = (tl.cast(total, tl.int64) * own // workers).to(tl.int32), 0
    for start in range(0, paged, BLOCK):
        units, counts = _sizes(rows, positions, start + block, paged, padding_row, COARSENESS)
        costs = units + counts
        reached = tl.minimum(tl.maximum(left - tl.cumsum(costs, 0) + costs, 0), costs)
        passed, left = passed + tl.sum((reached * counts + costs // 2) // tl.maximum(costs, 1)), left - tl.sum(costs)
    tl.store(of_worker + own, passed, own <= workers)
