"""The down projection of narrow experts, as tensor parallelism leaves them. Bound by streaming the weights.

K is so short that one output tile is only a few loads, too few to pay for a program's start. So programs are
persistent: each takes an equal stretch of all experts' tiles, and keeps an expert's rows while it walks along N.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.launcher import await_inputs, prefetch
from moesaic.kernels.gpu.pieces import dot, fp8_scale, load_parts, swiglu

PREFETCHED_LINES = constexpr(512)  # of 128 bytes, while the input is awaited


@triton.jit
def _find_tile(sizes: tensor, ends: tensor, tile: tensor, BLOCK_M: constexpr) -> tuple[tensor, tensor, tensor]:
    """The tile's slot, its first pair there, and the slot's count. `ends` are the slots' running totals of tiles."""
    passed = ends <= tile
    slot = tl.sum(passed.to(tl.int32))
    count = tl.sum(tl.where(tl.arange(0, sizes.shape[0]) == slot, sizes, 0))
    return slot, (tile - tl.max(tl.where(passed, ends, 0))) * BLOCK_M, count


@triton.jit(do_not_specialize=["capacity"])
def narrow_down(
    x: tensor, x_scales: tensor, w: tensor, w_scales: tensor, out: tensor, counts: tensor, pairs: tensor,
    capacity: tensor, SLOTS: constexpr, N: constexpr, K: constexpr, SCALE_N: constexpr, POWER_OF_TWO: constexpr,
    SPLITS: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr, BLOCK_K: constexpr, STAGES: constexpr,
    LIMIT: constexpr, PDL: constexpr,
) -> None:
    """Plain rows for an FP8 weight are quantised here. With several SPLITS, `x` is `stream_gemm`'s split gate."""
    SWAP: constexpr = BLOCK_M < 64  # so that the weights fill the tensor core's long side
    COLUMN_TILES: constexpr = N // BLOCK_N
    GROUPS: constexpr = K // BLOCK_K
    all_slots = tl.arange(0, triton.next_power_of_2(SLOTS))
    sizes = tl.load(counts + all_slots, all_slots < SLOTS, 0, cache_modifier=".cg")
    ends = tl.cumsum(tl.cdiv(sizes, BLOCK_M), 0)
    units = tl.max(ends).to(tl.int64) * COLUMN_TILES
    first = (units * tl.program_id(0) // tl.num_programs(0)).to(tl.int32)
    last = (units * (tl.program_id(0) + 1) // tl.num_programs(0)).to(tl.int32)
    if first < last:
        own = tl.sum((ends <= first // COLUMN_TILES).to(tl.int64)) * COLUMN_TILES + first % COLUMN_TILES
        length = tl.minimum(last - first, COLUMN_TILES - first % COLUMN_TILES) * (BLOCK_N * K)
        lines = tl.arange(0, PREFETCHED_LINES) * (1024 // w.dtype.element_ty.primitive_bitwidth)
        prefetch(w + own * (BLOCK_N * K) + tl.minimum(lines, length - 1), PDL)
    else:
        await_inputs(PDL)
        return

    k, n = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_N)
    for tile in range(first // COLUMN_TILES, tl.cdiv(last, COLUMN_TILES)):
        slot, first_place, count = _find_tile(sizes, ends, tile, BLOCK_M)
        places = first_place + tl.arange(0, BLOCK_M)
        present = places < count
        rows = tl.load(pairs + slot * capacity + places, present, 0, cache_modifier=".cg").to(tl.int64)
        await_inputs(PDL)  # only the first time waits, and the routing above is older than the kernel before
        loaded, blocks, row_scales = (), (), ()  # type: tuple[tensor, ...], tuple[tensor, ...], tuple[tensor, ...]
        for group in tl.static_range(GROUPS):  # all loads come first, so that they are in flight together
            if SPLITS == 1:
                loaded += (tl.load(x + rows[:, None] * K + group * BLOCK_K + k, present[:, None], 0.0),)
            else:
                gates = x + rows[:, None] * (SPLITS * 2 * K) + group * BLOCK_K + k
                gate = load_parts(gates, present[:, None], 2 * K, SPLITS)
                loaded += (swiglu(gate, load_parts(gates + K, present[:, None], 2 * K, SPLITS), LIMIT),)
            if x_scales is not None:
                row_scales += (tl.load(x_scales + rows * GROUPS + group, present, 0.0),)
        for group in tl.static_range(GROUPS):
            block = loaded[group]
            if x_scales is None and w_scales is not None:
                scale = fp8_scale(tl.max(tl.abs(block.to(tl.float32)), 1), POWER_OF_TWO)
                row_scales += (scale,)
                block = block.to(tl.float32) * (1.0 / scale)[:, None]
            blocks += (block.to(w.dtype.element_ty),)
        begin, end = tl.maximum(first - tile * COLUMN_TILES, 0), tl.minimum(last - tile * COLUMN_TILES, COLUMN_TILES)
        matrix = w + slot.to(tl.int64) * (N * K)
        for column in tl.range(begin * BLOCK_N, end * BLOCK_N, BLOCK_N, num_stages=STAGES):
            total = tl.zeros((BLOCK_N, BLOCK_M) if SWAP else (BLOCK_M, BLOCK_N), tl.float32)
            for group in tl.static_range(GROUPS):
                weights = tl.load(matrix + ((column + n) * K)[:, None] + group * BLOCK_K + k)
                a, b = (weights, tl.trans(blocks[group])) if SWAP else (blocks[group], tl.trans(weights))
                if w_scales is None:
                    total = dot(a, b, total)
                else:
                    weight_scale = tl.load(w_scales + (slot * tl.cdiv(N, SCALE_N) + column // SCALE_N) * GROUPS + group)
                    total += tl.dot(a, b) * tl.expand_dims(row_scales[group] * weight_scale, 0 if SWAP else 1)
            targets = out + rows[:, None] * N + tl.multiple_of(column, BLOCK_N) + n[None, :]
            tl.store(targets, tl.trans(total) if SWAP else total, present[:, None])
