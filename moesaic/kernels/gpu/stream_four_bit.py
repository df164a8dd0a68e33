"""The general GEMM for 4-bit weights, for any card, shape and dtype: dense or grouped, plain or gated.

It is bound by unpacking, since Triton moves each tile of weights through shared memory once more on its way.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels import four_bit
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.pieces import dot, swiglu
from moesaic.kernels.gpu.stream_gemm import find_tile

TILE_ROWS, TILE_COLUMNS, CODE_BYTES, FACTOR_ROWS = map(
    constexpr, (four_bit.TILE_ROWS, four_bit.TILE_COLUMNS, four_bit.CODE_BYTES, four_bit.FACTOR_ROWS)
)
E2M1_MOVES, E2M1_STAYING = constexpr(four_bit.E2M1_MOVES), constexpr(four_bit.E2M1_STAYING)


@triton.jit
def _as(pointers: tensor, TYPE: constexpr) -> tensor:
    return pointers.to(tl.pointer_type(TYPE), bitcast=True)


@triton.jit
def _from_float16_bits(bits: tensor) -> tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _moved_back(words: tensor, UP: constexpr) -> tensor:
    return words >> UP if UP > 0 else words << -UP


@triton.jit
def _unpacked(
    tiles: tensor, rows: tensor, GROUP: constexpr, SCALE: constexpr, NVFP4: constexpr, ZERO_POINTS: constexpr,
    FOR_FP8: constexpr,
) -> tensor:
    """[rows, TILE_COLUMNS] fp32. Each row has a tile of its own, and a place in it."""
    COUNT: constexpr = rows.shape[0]
    GROUPS: constexpr = TILE_COLUMNS // GROUP
    four, two = tl.arange(0, 4), tl.arange(0, 2)
    words = _as(tiles, tl.int32) + rows * 16
    words = tl.load(words[:, None, None] + four[None, :, None] + 4 * four[None, None, :])
    if SCALE.primitive_bitwidth == 8 and not FOR_FP8:
        spread, words = words, words & E2M1_STAYING
        for move in tl.static_range(len(E2M1_MOVES.value)):
            words |= _moved_back(spread, E2M1_MOVES.value[move][1]) & E2M1_MOVES.value[move][0]
    words = words[:, :, None, :, None]
    if FOR_FP8:
        half, within = two[None, None, :, None, None], four[None, None, None, None, :]
        codes = words >> 16 * half + 4 * within & 7 | words >> 8 * within + 4 - 4 * half & 8
    else:
        codes = words >> 4 * four[None, None, :, None, None] + 16 * two[None, None, None, None, :] & 15
    codes = tl.reshape(codes, (COUNT, GROUPS, GROUP))
    groups = rows[:, None] * GROUPS + tl.arange(0, GROUPS)[None, :]
    extras = tiles + (CODE_BYTES + TILE_ROWS * GROUPS * SCALE.primitive_bitwidth // 8)
    scales = tl.load(_as(tiles + CODE_BYTES, SCALE)[:, None] + groups)
    if SCALE.primitive_bitwidth > 8:
        zero_points = tl.load(extras[:, None] + groups).to(tl.int32)[:, :, None] if ZERO_POINTS else 8
        values, scales = (codes - zero_points).to(tl.float32), scales.to(tl.float32)
    else:  # a small float's bits, put in their places in a float16, give its value times a power of two
        values = _from_float16_bits((codes & 8) << 12 | (codes & 7) << 9) * 2**14
        if NVFP4:
            scales = _from_float16_bits(scales.to(tl.int32) << 7)  # which has E5M3's exponent
            scales *= tl.load(_as(extras, tl.float32) + rows // FACTOR_ROWS)[:, None]
        else:
            scales = (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return tl.reshape(values * scales[:, :, None], (COUNT, TILE_COLUMNS))


@triton.jit(do_not_specialize=["rows"])
def stream_four_bit(
    x: tensor, x_scales: tensor, w: tensor, out: tensor, counts: tensor, pairs: tensor, rows: tensor, outputs: tensor,
    depth: tensor, SLOTS: constexpr, PAIRS_PER_ROW: constexpr, GATED: constexpr, GROUP: constexpr, SCALE: constexpr,
    NVFP4: constexpr, ZERO_POINTS: constexpr, TILE_BYTES: constexpr, BLOCK_M: constexpr, BLOCK_N: constexpr,
    LIMIT: constexpr, PDL: constexpr,
) -> None:
    FP8: constexpr = x_scales is not None
    await_inputs(PDL)
    if pairs is None:
        slot, targets = 0, tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        present, sources = targets < rows, targets
    else:
        slot, first_pair, count = find_tile(counts, tl.program_id(0), SLOTS, BLOCK_M)
        if count == 0:
            return
        places = first_pair + tl.arange(0, BLOCK_M)
        present = places < count
        targets = tl.load(pairs + slot * rows + places, present, 0, cache_modifier=".cg")
        sources = targets // PAIRS_PER_ROW

    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    gate_rows = tl.minimum(columns, outputs - 1)
    up_rows = gate_rows + outputs
    steps, first_band = tl.cdiv(depth, TILE_COLUMNS), slot * tl.cdiv(2 * outputs if GATED else outputs, TILE_ROWS)
    gate_tiles = w + (first_band + gate_rows // TILE_ROWS).to(tl.int64) * steps * TILE_BYTES
    up_tiles = w + (first_band + up_rows // TILE_ROWS).to(tl.int64) * steps * TILE_BYTES
    x_rows = x + sources.to(tl.int64)[None, :] * depth
    gate = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros_like(gate)
    for step in range(steps):
        k = (tl.arange(0, TILE_COLUMNS) + step * TILE_COLUMNS)[:, None]
        block = tl.load(x_rows + k, present[None, :] & (k < depth), 0.0)
        if FP8:
            scales = tl.load(x_scales + sources * steps + step, present, 0.0)[None, :]
            block = (block.to(tl.float32) * scales).to(out.dtype.element_ty)
        start = step * TILE_BYTES
        weights = _unpacked(gate_tiles + start, gate_rows % TILE_ROWS, GROUP, SCALE, NVFP4, ZERO_POINTS, FP8)
        gate = dot(weights.to(block.dtype), block, gate)
        if GATED:
            weights = _unpacked(up_tiles + start, up_rows % TILE_ROWS, GROUP, SCALE, NVFP4, ZERO_POINTS, FP8)
            up = dot(weights.to(block.dtype), block, up)
    results = out + targets.to(tl.int64)[None, :] * outputs + columns[:, None]
    tl.store(results, swiglu(gate, up, LIMIT) if GATED else gate, present[None, :] & (columns < outputs)[:, None])
