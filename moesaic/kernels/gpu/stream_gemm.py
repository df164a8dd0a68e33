"""The general GEMM: dense or grouped, plain or gated, in FP8 or not.

It is made for few rows, where the time goes to streaming the weights. Below 64 rows the operands are swapped, so that
the weights fill the tensor core's long side. The grouped form gathers its rows, and needs no permuted copy.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.launcher import await_inputs, prefetch
from moesaic.kernels.gpu.pieces import dot, store_rows, swiglu

PREFETCHED_LINES = constexpr(8)  # of each weight row, while the input is awaited
LATE_LINES = constexpr(4)  # while a tile's pairs are looked up


@triton.jit
def find_tile(counts: tensor, tile: tensor, SLOTS: constexpr, BLOCK_M: constexpr) -> tuple[tensor, tensor, tensor]:
    """With each slot's pairs cut into tiles: this tile's slot, its first pair there, and the slot's count."""
    slots = tl.arange(0, triton.next_power_of_2(SLOTS))
    sizes = tl.load(counts + slots, slots < SLOTS, 0, cache_modifier=".cg")
    tiles = tl.cdiv(sizes, BLOCK_M)
    passed = tl.cumsum(tiles, 0) <= tile
    slot = tl.sum(passed.to(tl.int32))
    return slot, (tile - tl.sum(tl.where(passed, tiles, 0))) * BLOCK_M, tl.sum(tl.where(slots == slot, sizes, 0))


@triton.jit
def _accumulate(
    total: tensor, x: tensor, x_scale: tensor, weights: tensor, scales: tensor, inside: tensor, live: tensor,
    EVEN: constexpr, SWAP: constexpr,
) -> tensor:
    if EVEN:
        w = tl.load(weights)
    else:
        w = tl.load(weights, inside, 0.0)
    a, b = (w, tl.trans(x)) if SWAP else (x, tl.trans(w))
    if scales is None:
        return dot(a, b, total)
    else:
        return total + tl.dot(a, b) * (x_scale * tl.load(scales, live, 0.0))


@triton.jit(do_not_specialize=["rows"])
def stream_gemm(
    x: tensor, x_scales: tensor, w: tensor, w_scales: tensor, out: tensor, out_scales: tensor, counts: tensor,
    pairs: tensor, rows: tensor, outputs: tensor, depth: tensor, SLOTS: constexpr, PAIRS_PER_ROW: constexpr,
    GATED: constexpr, SPLIT_GATE: constexpr, SCALE_N: constexpr, SCALE_K: constexpr, ONE_SCALE: constexpr,
    EVEN: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, STEPS: constexpr, STAGES: constexpr,
    GROUP: constexpr, POWER_OF_TWO: constexpr, LIMIT: constexpr, PDL: constexpr,
) -> None:
    """With SPLIT_GATE, `out` is [rows, splits, gate and up, outputs], and its reader applies the activation."""
    SWAP: constexpr = BLOCK_M < 64
    height = 2 * outputs if GATED else outputs
    # A gated grouped GEMM follows the routing that it reads. Any other knows its weights before its input is there.
    LATE: constexpr = counts is not None and GATED
    if LATE:
        await_inputs(PDL)
    if pairs is None:
        if counts is not None:  # of the leading rows that are wanted
            if tl.program_id(0) * BLOCK_M >= tl.load(counts):
                await_inputs(PDL)
                return
        slot, first_output = 0, tl.program_id(1) * BLOCK_N
        targets = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        present = targets < rows
    else:
        first_output = tl.program_id(0) * BLOCK_N
        slot, first_pair, count = find_tile(counts, tl.program_id(1), SLOTS, BLOCK_M)
        if count == 0:
            await_inputs(PDL)
            return
        places = first_pair + tl.arange(0, BLOCK_M)
        present = places < count
        targets = tl.load(pairs + slot * rows + places, present, 0, cache_modifier=".cg")

    rounds = tl.cdiv(depth, BLOCK_K * STEPS)
    share = tl.cdiv(rounds, tl.num_programs(2))
    first_round = tl.program_id(2) * share
    columns = tl.minimum(first_output + tl.arange(0, BLOCK_N), outputs - 1)
    w_rows = w + (slot * height + columns).to(tl.int64)[:, None] * depth
    up_offset = outputs.to(tl.int64) * depth
    LINE: constexpr = 1024 // w.dtype.element_ty.primitive_bitwidth
    lines = first_round * BLOCK_K * STEPS + tl.arange(0, LATE_LINES if LATE else PREFETCHED_LINES) * LINE
    first_lines = w_rows + tl.minimum(lines, depth - 1)[None, :]
    prefetch(first_lines, PDL)
    if LATE:
        prefetch(first_lines + up_offset, PDL)
    else:
        await_inputs(PDL)

    sources = targets if pairs is None else targets // PAIRS_PER_ROW
    x_rows = x + sources.to(tl.int64)[:, None] * depth
    if w_scales is not None:
        groups = tl.cdiv(depth, SCALE_K)
        x_scale_rows = x_scales + tl.expand_dims(sources * groups, 0 if SWAP else 1)
        scaled = first_output if ONE_SCALE else tl.expand_dims(columns, 1 if SWAP else 0)
        gate_scale_rows = w_scales + (slot * tl.cdiv(height, SCALE_N) + scaled // SCALE_N) * groups
        up_scale_rows = w_scales + (slot * tl.cdiv(height, SCALE_N) + (scaled + outputs) // SCALE_N) * groups
    gate = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
    up = tl.zeros_like(gate)
    for turn in tl.range(first_round, tl.minimum(first_round + share, rounds), num_stages=STAGES):
        for step in tl.static_range(STEPS):
            start = (turn * STEPS + step) * BLOCK_K
            k = (start + tl.arange(0, BLOCK_K))[None, :]
            inside, live = (k < depth) | EVEN, (start < depth) | EVEN
            block = tl.load(x_rows + k, present[:, None] & inside, 0.0)
            if w_scales is None:
                gate = _accumulate(gate, block, None, w_rows + k, None, inside, live, EVEN, SWAP)
                if GATED:
                    up = _accumulate(up, block, None, w_rows + up_offset + k, None, inside, live, EVEN, SWAP)
            else:
                group = start // SCALE_K
                x_scale = tl.load(x_scale_rows + group, tl.expand_dims(present, 0 if SWAP else 1) & live, 0.0)
                gate = _accumulate(gate, block, x_scale, w_rows + k, gate_scale_rows + group, inside, live, EVEN, SWAP)
                if GATED:
                    up_rows = w_rows + up_offset + k
                    up = _accumulate(up, block, x_scale, up_rows, up_scale_rows + group, inside, live, EVEN, SWAP)

    left = outputs - first_output
    if SPLIT_GATE:
        targets = 2 * (targets * tl.num_programs(2) + tl.program_id(2))
        store_rows(tl.trans(up) if SWAP else up, out, None, targets + 1, present, first_output, left, outputs, 0, False)
    else:
        targets += tl.program_id(2) * rows
    result = swiglu(gate, up, LIMIT) if GATED and not SPLIT_GATE else gate
    if SWAP:
        result = tl.trans(result)
    store_rows(result, out, out_scales, targets, present, first_output, left, outputs, GROUP, POWER_OF_TWO)
