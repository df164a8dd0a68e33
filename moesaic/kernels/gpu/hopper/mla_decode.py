"""Paged MLA decoding for a latent of 512 and a rotary key of 64. Bound by memory up to 64 heads, then by arithmetic.

A program has 64 heads. One warp group turns each block of 64 tokens into weights. It keeps 448 of the queries' 576
columns in registers, which is all that fit, and that leaves shared memory for three blocks of latents. Two more groups
each mix half of the latent's columns, and the first of them refills the buffers once both are done with a block.
The weights travel in the buffer of the spent rotary keys.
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
from moesaic.kernels.gpu.launcher import Launcher, await_inputs, ceil_div

STAGES = constexpr(3)
ROTARY_STAGES = constexpr(2)


@gluon.jit
def _load_queries(queries: tensor, FIRST: constexpr, COLUMNS: constexpr, HEADS: constexpr, LAYOUT: constexpr) -> tensor:
    # Heads past the last repeat it, and are never stored.
    heads = gl.minimum(gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), HEADS - 1)
    return gl.load(queries + heads[:, None] * 576 + FIRST + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :])


@gluon.jit
def _columns(latents: tensor, stage: tensor, first: tensor, COLUMNS: constexpr) -> tensor:
    """Part of a block. Its buffers are strips of 64 columns, one after the other."""
    parts = latents._reinterpret(gl.bfloat16, [STAGES * 512 // COLUMNS, 64, COLUMNS], latents.layout)
    return parts.index(stage * (512 // COLUMNS) + first // COLUMNS)


@gluon.jit
def _score(
    shared: tensor, signals: tensor, segments: tensor, queries: tensor, log_sums: tensor, scale: tensor, HEADS: constexpr
) -> None:
    latents, rotary_keys, decays, last_queries = shared
    filled, rotary_filled, scored, _ = signals
    spans, first_segment, last_segment = segments
    SCORES: constexpr = accumulator_layout(64, 16)
    OPERAND: constexpr = gl.DotOperandLayout(0, SCORES, 2)
    WIDE: constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    turn = 0
    for segment in range(first_segment, last_segment):
        own = queries + gl.load(spans + 4 * segment).to(gl.int64) * (HEADS * 576)
        begin, end = gl.load(spans + 4 * segment + 2), gl.load(spans + 4 * segment + 3)
        eighth, rotary = _load_queries(own, 448, 64, HEADS, WIDE), _load_queries(own, 512, 64, HEADS, WIDE)
        half = _load_queries(own, 0, 256, HEADS, OPERAND)
        last_queries.index(0).store(eighth)
        last_queries.index(1).store(rotary)
        quarter, seventh = _load_queries(own, 256, 128, HEADS, OPERAND), _load_queries(own, 384, 64, HEADS, OPERAND)
        fence_async_shared()
        sync_warps()
        peak = gl.full([64], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
        mass = gl.zeros([64], gl.float32, gl.SliceLayout(1, SCORES))
        for start in range(begin, end, 64):
            await_turn(filled, turn)
            stage, exchange = turn % STAGES, rotary_keys.index(turn % ROTARY_STAGES)
            zeros = gl.zeros([64, 64], gl.float32, SCORES)
            pending = warpgroup_mma(half, _columns(latents, stage, 0, 256).permute((1, 0)), zeros, use_acc=False, is_async=True)
            pending = warpgroup_mma(quarter, _columns(latents, stage, 256, 128).permute((1, 0)), pending, is_async=True)
            pending = warpgroup_mma(seventh, _columns(latents, stage, 384, 64).permute((1, 0)), pending, is_async=True)
            pending = warpgroup_mma(last_queries.index(0), _columns(latents, stage, 448, 64).permute((1, 0)), pending, is_async=True)
            await_turn(rotary_filled, turn)
            pending = warpgroup_mma(last_queries.index(1), exchange.permute((1, 0)), pending, is_async=True)
            scores = warpgroup_mma_wait(0, deps=(pending,))
            scores = gl.where(gl.arange(0, 64, gl.SliceLayout(0, SCORES))[None, :] < end - start, scores, -float("inf"))
            new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
            decay, weights = gl.exp2(peak - new_peak), gl.exp2(scores * scale - new_peak[:, None])
            peak, mass = new_peak, mass * decay + gl.sum(weights, 1)
            # Dividing the last block's factors by the mass normalises the whole mix.
            shrink = gl.where(start + 64 >= end, 1.0 / mass, 1.0)
            sync_warps()
            exchange.store((weights * shrink[:, None]).to(gl.bfloat16))
            decays.index(stage).store(decay * shrink)
            if start + 64 > end:
                # The rest of a page may hold NaNs, which a weight of zero would not silence.
                kept = gl.arange(0, 64, gl.SliceLayout(1, WIDE))[:, None] < end - start
                for first in range(0, 512, 64):
                    strip = _columns(latents, stage, first, 64)
                    strip.store(gl.where(kept, strip.load(WIDE), 0.0).to(gl.bfloat16))
            fence_async_shared()
            end_turn(scored, turn)
            turn += 1
        heads = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
        gl.store(log_sums + segment * HEADS + heads, peak + gl.log2(mass), heads < HEADS)


@gluon.jit
def _refill(
    shared: tensor, signals: tensor, sources: tensor, turn: tensor, slot: tensor, earlier_slot: tensor
) -> None:
    """Fetch the latents of a turn, and the rotary keys of the turn before it. A slot of -1 is no block."""
    rotary_stage = (turn + ROTARY_STAGES - 1) % ROTARY_STAGES
    barrier = signals[1].index(rotary_stage)
    mbarrier.expect(barrier, 64 * 64 * 2, pred=earlier_slot >= 0)
    copy_in(sources[1], [earlier_slot, 512], barrier, shared[1].index(rotary_stage), pred=earlier_slot >= 0)
    barrier = signals[0].index(turn % STAGES)
    mbarrier.expect(barrier, 64 * 512 * 2, pred=slot >= 0)
    copy_in(sources[0], [slot, 0], barrier, shared[0].index(turn % STAGES), pred=slot >= 0)


@gluon.jit
def _next_block(cursor: tensor, segments: tensor, paging: tensor, PAGE: constexpr) -> tuple[tensor, tensor, tensor]:
    """A cursor is a segment, a position in it, and the first slot of the block before that."""
    segment, position, _ = cursor
    spans, _first, last_segment = segments
    live, span = segment < last_segment, spans + 4 * segment
    page = gl.load(paging[0] + gl.load(span + 1, live, 0) * paging[1] + position // PAGE, live, 0)
    done = position + 64 >= gl.load(span + 3, live, 0)
    following = gl.where(done, gl.load(span + 6, segment + 1 < last_segment, 0), position + 64)
    return segment + done.to(gl.int32), following, gl.where(live, page * PAGE + position % PAGE, -1)


@gluon.jit
def _mix(
    shared: tensor, signals: tensor, segments: tensor, sources: tensor, paging: tensor, cursor: tensor,
    partials: tensor, HALF: constexpr, HEADS: constexpr, PAGE: constexpr,
) -> None:
    latents, weights, decays, _ = shared
    scored, emptied = signals[2], signals[3]
    spans, first_segment, last_segment = segments
    MIXED: constexpr = accumulator_layout(256, 16)
    turn = 0
    for segment in range(first_segment, last_segment):
        mixed = gl.zeros([64, 256], gl.float32, MIXED)
        for _start in range(gl.load(spans + 4 * segment + 2), gl.load(spans + 4 * segment + 3), 64):
            if HALF == 0:
                earlier_slot, cursor = cursor[2], _next_block(cursor, segments, paging, PAGE)
            await_turn(scored, turn)
            mixed *= decays.index(turn % STAGES).load(gl.SliceLayout(1, MIXED))[:, None]
            mixed = warpgroup_mma(weights.index(turn % ROTARY_STAGES), _columns(latents, turn % STAGES, 256 * HALF, 256), mixed)
            end_turn(emptied, turn)
            if HALF == 0:
                await_turn(emptied, turn)
                _refill(shared, signals, sources, turn + STAGES, cursor[2], earlier_slot)
            turn += 1
        heads = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(1, MIXED))[:, None]
        starts = partials + (segment * HEADS + heads).to(gl.int64) * 512 + 256 * HALF
        # The merge needs finite partials; `log_sums` carries a NaN on.
        finite = gl.where(gl.abs(mixed) < float("inf"), mixed, 0.0).to(gl.bfloat16)
        gl.store(starts + gl.arange(0, 256, gl.SliceLayout(0, MIXED))[None, :], finite, heads < HEADS)


@gluon.jit
def _decode(
    queries: tensor, latent_tiles: tensor, rotary_tiles: tensor, page_table: tensor, table_stride: tensor,
    spans: tensor, of_worker: tensor, partials: tensor, log_sums: tensor, scale: tensor, HEADS: constexpr,
    PAGE: constexpr, CHAINED: constexpr,
) -> None:
    decays = gl.allocate_shared_memory(gl.float32, [STAGES, 64], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    shared = buffers(latent_tiles, STAGES), buffers(rotary_tiles, ROTARY_STAGES), decays, buffers(rotary_tiles, 2)
    signals = barriers(STAGES, 1), barriers(ROTARY_STAGES, 1), barriers(STAGES, 1), barriers(STAGES, 2)
    fence_async_shared()
    sync_warps()
    first, last = gl.load(of_worker + gl.program_id(1)), gl.load(of_worker + gl.program_id(1) + 1)
    segments, sources, paging = (spans, first, last), (latent_tiles, rotary_tiles), (page_table, table_stride)
    cursor = first, gl.load(spans + 4 * first + 2, first < last, 0), gl.to_tensor(-1)
    # The cache was written at least two kernels ago, so it can be on its way before the queries are there.
    for turn in gl.static_range(STAGES):
        earlier_slot, cursor = cursor[2], _next_block(cursor, segments, paging, PAGE)
        _refill(shared, signals, sources, turn, cursor[2], earlier_slot)
    await_inputs(CHAINED)
    gl.warp_specialize(
        [
            (_score, (shared, signals, segments, queries, log_sums, scale, HEADS)),
            (_mix, (shared, signals, segments, sources, paging, cursor, partials, 0, HEADS, PAGE)),
            (_mix, (shared, signals, segments, sources, paging, cursor, partials, 1, HEADS, PAGE)),
        ],
        [4, 4],
        [160, 160],
    )


def decode_mla(launch: Launcher, queries: Tensor, cache: Tensor, work: tuple[Any, ...], workers: int, page_size: int) -> None:
    heads = queries.shape[1]
    launch(
        _decode, (ceil_div(heads, 64), workers), queries, tiled(cache, 64, 512), tiled(cache, 64, 64), *work,
        HEADS=heads, PAGE=page_size, num_warps=4, maxnreg=REGISTERS,
    )
