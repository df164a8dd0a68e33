"""Causal prefill attention, bound by arithmetic.

One warp feeds keys and values by TMA, and two warp groups take 64 queries each. A group starts the next block's
scores before it mixes this block's values, so its softmax runs while the tensor cores are busy.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moesaic.kernels.gpu.hopper.pieces import (
    REGISTERS,
    accumulator_layout,
    await_turn,
    barriers,
    buffers,
    copy_in,
    end_turn,
    sync_warps,
    tiled,
)
from moesaic.kernels.gpu.launcher import Launcher, await_inputs
from moesaic.kernels.gpu.pieces import (
    TILE_ENDS,
    TILE_FIRST_KEY,
    TILE_KEY_POSITION,
    TILE_KEYS,
    TILE_LEAD,
    TILE_QUERIES,
    TILE_RESUMES,
    fp8_scale,
)
from moesaic.kernels.operands import PREFILL_TILE, PrefillHeads, Quant

BLOCK = constexpr(PREFILL_TILE)
STAGES = constexpr(2)


@gluon.jit
def _feed(sources: tensor, shared: tensor, signals: tensor, tile: tensor, columns: tensor, ROTARY: constexpr) -> None:
    queries, keys, values, rotary_queries, rotary_keys = sources
    query_buffers, key_buffers, value_buffers, rotary_query_buffers, rotary_key_buffers = shared
    queries_filled, keys_filled, keys_emptied, values_filled, values_emptied = signals
    query_column, key_column = columns
    SIZE: constexpr = keys.block_shape[1]
    first_query, first_key = gl.load(tile), gl.load(tile + TILE_FIRST_KEY)
    mbarrier.expect(queries_filled.index(0), BLOCK * (SIZE + ROTARY) * 2)
    for half in gl.static_range(2):
        row = first_query + 64 * half
        copy_in(queries, [row, query_column], queries_filled.index(0), query_buffers.index(half))
        if ROTARY > 0:
            copy_in(
                rotary_queries, [row, gl.program_id(1) * ROTARY], queries_filled.index(0),
                rotary_query_buffers.index(half),
            )
    blocks = gl.cdiv(gl.load(tile + TILE_KEYS), BLOCK)
    # Keys are wanted one block ahead of values.
    for block in range(blocks + 1):
        if block < blocks:
            await_turn(keys_emptied, block - STAGES)
            stage, key_row = block % STAGES, first_key + block * BLOCK
            mbarrier.expect(keys_filled.index(stage), BLOCK * (SIZE + ROTARY) * 2)
            copy_in(keys, [key_row, key_column], keys_filled.index(stage), key_buffers.index(stage))
            if ROTARY > 0:
                copy_in(rotary_keys, [key_row, 0], keys_filled.index(stage), rotary_key_buffers.index(stage))
        if block > 0:
            await_turn(values_emptied, block - 1 - STAGES)
            barrier = values_filled.index((block - 1) % STAGES)
            mbarrier.expect(barrier, BLOCK * SIZE * 2)
            copy_in(
                values, [first_key + (block - 1) * BLOCK, key_column], barrier,
                value_buffers.index((block - 1) % STAGES),
            )


@gluon.jit
def _start_scores(shared: tensor, block: tensor, HALF: constexpr, ROTARY: constexpr) -> tensor:
    query_buffers, key_buffers, _, rotary_query_buffers, rotary_key_buffers = shared
    zeros = gl.zeros([64, BLOCK], gl.float32, accumulator_layout(BLOCK, 16))
    keys = key_buffers.index(block % STAGES).permute((1, 0))
    scores = warpgroup_mma(query_buffers.index(HALF), keys, zeros, use_acc=False, is_async=True)
    if ROTARY > 0:
        rotary_keys = rotary_key_buffers.index(block % STAGES).permute((1, 0))
        scores = warpgroup_mma(rotary_query_buffers.index(HALF), rotary_keys, scores, is_async=True)
    return scores


@gluon.jit
def _by_word(scores: tensor) -> tensor:
    """The third axis is the word of the mask, and the others make up the bit; see `mask_place`."""
    return gl.reshape(scores, [64, 16, 4, 2])


@gluon.jit
def _mask_rows(stride: tensor, tile: tensor, HALF: constexpr) -> tensor:
    """Where each thread finds its two words for the first block. Rows past the tile's repeat its last."""
    SCORES: constexpr = _by_word(gl.zeros([64, BLOCK], gl.float32, accumulator_layout(BLOCK, 16))).type.layout
    WORDS: constexpr = gl.SliceLayout(1, gl.SliceLayout(3, SCORES))
    rows = gl.load(tile) + gl.minimum(
        64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, WORDS)), gl.load(tile + TILE_QUERIES) - 1
    )
    return (rows * stride + gl.load(tile + TILE_KEY_POSITION) // 32)[:, None] + gl.arange(
        0, 4, gl.SliceLayout(0, WORDS)
    )[None, :]


@gluon.jit
def _selected(scores: tensor, words: tensor) -> tensor:
    by_word = _by_word(scores)
    BITS: constexpr = gl.SliceLayout(0, gl.SliceLayout(2, by_word.type.layout))
    bits = 2 * gl.arange(0, 16, gl.SliceLayout(1, BITS))[:, None] + gl.arange(0, 2, gl.SliceLayout(0, BITS))[None, :]
    seen = gl.expand_dims(gl.expand_dims(words, 1), 3) & gl.expand_dims(gl.expand_dims(1 << bits, 0), 2) != 0
    kept = gl.reshape(gl.where(seen, by_word, -float("inf")), [64, BLOCK])
    return gl.convert_layout(kept, scores.type.layout, assert_trivial=True)


@gluon.jit
def _soften(
    scores: tensor, peak: tensor, mass: tensor, last_visible: tensor, scale: tensor, MASKED: constexpr
) -> tuple[tensor, tensor, tensor, tensor]:
    if MASKED:
        keys = gl.arange(0, BLOCK, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(keys[None, :] <= last_visible[:, None], scores, -float("inf"))
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    decay, weights = gl.exp2(peak - new_peak), gl.exp2(scores * scale - new_peak[:, None])
    return weights, decay, new_peak, mass * decay + gl.sum(weights, 1)


@gluon.jit
def _prepare_mix(weights: tensor, decay: tensor, mixed: tensor) -> tuple[tensor, tensor]:
    MIXED: constexpr = mixed.type.layout
    operand = gl.convert_layout(weights.to(gl.bfloat16), gl.DotOperandLayout(0, MIXED, 2))
    return operand, mixed * gl.convert_layout(decay, gl.SliceLayout(1, MIXED))[:, None]


@gluon.jit
def _run_blocks(
    state: tensor, shared: tensor, signals: tensor, first: tensor, end: tensor, last_visible: tensor, scale: tensor,
    selection: tensor, HALF: constexpr, ROTARY: constexpr, MASKED: constexpr,
) -> tuple[tensor, tensor, tensor, tensor, tensor]:
    """Scores of these blocks, each with the mixing of the block before it."""
    weights, decay, mixed, peak, mass = state
    for block in range(first, end):
        if len(selection) > 0:
            words = gl.load(selection[0] + (selection[1] + 4 * block))
        await_turn(signals[1], block)
        await_turn(signals[3], block - 1)
        operand, mixed = warpgroup_mma_wait(0, deps=_prepare_mix(weights, decay, mixed))
        pending_scores = _start_scores(shared, block, HALF, ROTARY)
        pending_mix = warpgroup_mma(operand, shared[2].index((block - 1) % STAGES), mixed, is_async=True)
        scores = warpgroup_mma_wait(1, deps=(pending_scores,))
        end_turn(signals[2], block)
        if len(selection) > 0:
            scores = _selected(scores, words)
        weights, decay, peak, mass = _soften(scores, peak, mass, last_visible - block * BLOCK, scale, MASKED)
        mixed, operand, weights = warpgroup_mma_wait(0, deps=(pending_mix, operand, weights))
        end_turn(signals[4], block - 1)
    return weights, decay, mixed, peak, mass


@gluon.jit
def _work(
    shared: tensor, signals: tensor, tile: tensor, results: tensor, out_scales: tensor, scale: tensor, mask: tensor,
    mask_stride: tensor, HALF: constexpr, ROTARY: constexpr, POWER_OF_TWO: constexpr,
) -> None:
    carried, lse, out = results
    SIZE: constexpr = shared[0].shape[2]
    WIDE: constexpr = gl.BlockedLayout([1, 16], [512 // SIZE, SIZE // 16], [4, 1], [1, 0])
    head, heads, own_buffer = gl.program_id(1), gl.num_programs(1), shared[0].index(HALF)
    first_query, count, lead, key_count = (
        gl.load(tile), gl.load(tile + TILE_QUERIES), gl.load(tile + TILE_LEAD), gl.load(tile + TILE_KEYS),
    )
    resumes, ends = gl.load(tile + TILE_RESUMES) != 0, gl.load(tile + TILE_ENDS) != 0
    MIXED: constexpr = accumulator_layout(SIZE, 16)
    rows = 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(BLOCK, 16)))
    peak = gl.load(lse + (first_query + rows) * heads + head, (rows < count) & resumes, -1e30)
    mass = gl.full_like(peak, 1.0)  # under a peak of -1e30, the first visible key decays it to nothing
    mixed = gl.zeros([64, SIZE], gl.float32, MIXED)
    if resumes:
        own = 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, MIXED))[:, None]
        starts = carried + ((first_query + own) * heads + head).to(gl.int64) * SIZE
        mixed = gl.load(starts + gl.arange(0, SIZE, gl.SliceLayout(0, MIXED))[None, :], own < count, 0.0).to(gl.float32)
    last_visible, blocks = gl.minimum(lead + rows, key_count - 1), gl.cdiv(key_count, BLOCK)
    unmasked = gl.maximum(gl.minimum(lead + 64 * HALF + 1, key_count) // BLOCK, 1)
    selection = ()  # type: Any
    if mask is not None:  # it is causal itself
        selection, unmasked = (mask, _mask_rows(mask_stride, tile, HALF)), blocks
        words = gl.load(mask + selection[1])

    await_turn(signals[0], 0)
    await_turn(signals[1], 0)
    scores = warpgroup_mma_wait(0, deps=(_start_scores(shared, 0, HALF, ROTARY),))
    end_turn(signals[2], 0)
    if mask is not None:
        scores = _selected(scores, words)
    weights, decay, peak, mass = _soften(scores, peak, mass, last_visible, scale, mask is None)
    state = _run_blocks(
        (weights, decay, mixed, peak, mass), shared, signals, 1, unmasked, last_visible, scale, selection, HALF, ROTARY,
        False,
    )
    if mask is None:
        state = _run_blocks(state, shared, signals, unmasked, blocks, last_visible, scale, (), HALF, ROTARY, True)
    weights, decay, mixed, peak, mass = state
    await_turn(signals[3], blocks - 1)
    operand, mixed = _prepare_mix(weights, decay, mixed)
    mixed = warpgroup_mma(operand, shared[2].index((blocks - 1) % STAGES), mixed)

    gl.store(lse + (first_query + rows) * heads + head, peak + gl.log2(mass), (rows < count) & (ends == 0))
    # The spent query buffer turns the result around for wide stores.
    own_buffer.store((mixed * gl.convert_layout(1.0 / mass, gl.SliceLayout(1, MIXED))[:, None]).to(gl.bfloat16))
    sync_warps()
    result, wide_rows = own_buffer.load(WIDE), 64 * HALF + gl.arange(0, 64, gl.SliceLayout(1, WIDE))
    places, present = (first_query + wide_rows) * heads + head, wide_rows < count
    offsets = places.to(gl.int64)[:, None] * SIZE + gl.arange(0, SIZE, gl.SliceLayout(0, WIDE))[None, :]
    if ends:
        if out_scales is None:
            gl.store(out + offsets, result, present[:, None])
        else:
            fp8 = fp8_scale(gl.max(gl.abs(result.to(gl.float32)), 1), POWER_OF_TWO)
            gl.store(out_scales + places, fp8, present)
            gl.store(out + offsets, (result.to(gl.float32) * (1.0 / fp8)[:, None]).to(gl.float8e4nv), present[:, None])
    else:
        gl.store(carried + offsets, result, present[:, None])


@gluon.jit
def _attend(
    queries: tensor, keys: tensor, values: tensor, rotary_queries: tensor, rotary_keys: tensor, query_stride: tensor,
    key_stride: tensor, tiles: tensor, carried: tensor, lse: tensor, out: tensor, out_scales: tensor,
    scale: tensor, mask: tensor, mask_stride: tensor, PER_KEY: constexpr, ROTARY: constexpr, POWER_OF_TWO: constexpr,
    PDL: constexpr,
) -> None:
    query_buffers, key_buffers = buffers(queries, 2), buffers(keys, STAGES)
    if ROTARY > 0:
        rotary_query_buffers, rotary_key_buffers = buffers(rotary_queries, 2), buffers(rotary_keys, STAGES)
    else:
        rotary_query_buffers, rotary_key_buffers = query_buffers, key_buffers
    shared = query_buffers, key_buffers, buffers(values, STAGES), rotary_query_buffers, rotary_key_buffers
    signals = barriers(1, 1), barriers(STAGES, 1), barriers(STAGES, 2), barriers(STAGES, 1), barriers(STAGES, 2)
    fence_async_shared()
    await_inputs(PDL)
    tile, head = tiles + 8 * gl.program_id(0), gl.program_id(1)
    if gl.load(tile + TILE_QUERIES) == 0:
        return
    columns = head * query_stride, head // PER_KEY * key_stride
    results = carried, lse, out
    gl.warp_specialize(
        [
            (_work, (shared, signals, tile, results, out_scales, scale, mask, mask_stride, 0, ROTARY, POWER_OF_TWO)),
            (_work, (shared, signals, tile, results, out_scales, scale, mask, mask_stride, 1, ROTARY, POWER_OF_TWO)),
            (_feed, ((queries, keys, values, rotary_queries, rotary_keys), shared, signals, tile, columns, ROTARY)),
        ],
        [4, 1], [240, 24],
    )


def _side_by_side(heads: Tensor, rows: int) -> Any:
    """[tokens, heads, size] as a matrix in which head h starts at column h * stride(1)."""
    tokens, count, size = heads.shape
    return tiled(heads.as_strided((tokens, (count - 1) * heads.stride(1) + size), (heads.stride(0), 1)), rows, size)


def attend_prefill(
    launch: Launcher, heads: PrefillHeads, work: tuple[Any, ...], quant: Quant | None
) -> None:
    rotary: tuple[Any, Any] = None, None
    if heads.rotary_queries is not None and heads.rotary_keys is not None:
        rotary = _side_by_side(heads.rotary_queries, 64), tiled(heads.rotary_keys, PREFILL_TILE, 64)
    count = heads.queries.shape[1]
    launch(
        _attend, (len(work[0]), count), _side_by_side(heads.queries, 64), _side_by_side(heads.keys, PREFILL_TILE),
        _side_by_side(heads.values, PREFILL_TILE), *rotary, heads.queries.stride(1), heads.keys.stride(1), *work,
        PER_KEY=count // heads.keys.shape[1], ROTARY=0 if heads.rotary_keys is None else 64,
        POWER_OF_TWO=bool(quant and quant.power_of_two), num_warps=4, maxnreg=REGISTERS,
    )
