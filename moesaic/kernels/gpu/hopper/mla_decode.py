"""Paged MLA decoding for 33 to 64 heads, a latent of 512 and a rotary key of 64. Bound by memory.

A program has 64 heads. One warp group turns each block of 64 tokens into weights. It keeps 448 of the queries' 576
columns in registers, which is all that fit, and that leaves shared memory for three blocks of latents. Two more groups
each mix half of the latent's columns, and the first of them refills the buffers once both are done with a block.

Everything travels through those buffers: a split's queries as a block before its first, the weights in place of the
spent rotary keys, and the result in place of the last latents.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.pieces import (
    REGISTERS,
    accumulator_layout,
    await_turn,
    barriers,
    buffers,
    copy_in,
    copy_out,
    end_turn,
    plain_buffers,
    stacked,
    stage_of,
    sync_warps,
    tiled,
)
from moesaic.kernels.gpu.launcher import Launcher, await_inputs
from moesaic.kernels.gpu.pieces import SPAN_BEGIN, SPAN_END, SPAN_ROW
from moesaic.kernels.operands import KvSplits, Tokens

STAGES = constexpr(3)
ROTARY_STAGES = constexpr(2)
# A block is named by its first slot. These stand for the others: queries count down from QUERIES, by token.
NO_BLOCK, QUERIES = constexpr(-1), constexpr(-2)


@gluon.jit
def _columns(latents: tensor, stage: tensor, first: tensor, COLUMNS: constexpr) -> tensor:
    """Part of a block. Its buffers are strips of 64 columns, one after the other."""
    parts = latents._reinterpret(gl.bfloat16, [STAGES * 512 // COLUMNS, 64, COLUMNS], latents.layout)
    return parts.index(stage * (512 // COLUMNS) + first // COLUMNS)


@gluon.jit
def _publish(
    scores: tensor, peak: tensor, mass: tensor, scale: tensor, exchange: tensor, decays: tensor, LAST: constexpr
) -> tuple[tensor, tensor]:
    """One step of the online softmax, whose factors go to the groups that mix."""
    new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
    decay, weights = gl.exp2(peak - new_peak), gl.exp2(scores * scale - new_peak[:, None])
    mass = mass * decay + gl.sum(weights, 1)
    if LAST:
        # Dividing the last block's factors by the mass normalises the whole mix.
        decay, weights = decay * (1.0 / mass), weights * (1.0 / mass)[:, None]
    exchange.store(weights.to(gl.bfloat16))
    decays.store(decay)
    return new_peak, mass


@gluon.jit
def _score(
    shared: tensor, signals: tensor, kv_splits: tensor, lse: tensor, scale: tensor, HEADS: constexpr
) -> None:
    latents, rotary_keys, decays, last_queries = shared
    filled, rotary_filled, scored, _ = signals
    spans, first_split, last_split = kv_splits
    SCORES: constexpr = accumulator_layout(64, 16)
    OPERAND: constexpr = gl.DotOperandLayout(0, SCORES, 2)
    WIDE: constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    # Where arithmetic is the bound, a block's weights are announced only when the next block's scores are nearly done.
    # Its mixing then has the tensor cores during the next softmax, when they would stand idle.
    HELD_BACK: constexpr = HEADS > 64
    turn = 0
    for split in range(first_split, last_split):
        begin, end, home = (
            gl.load(spans + 4 * split + SPAN_BEGIN), gl.load(spans + 4 * split + SPAN_END), stage_of(turn, STAGES),
        )
        await_turn(filled, turn)
        await_turn(rotary_filled, turn)
        last_queries.index(0).store(_columns(latents, home, 448, 64).load(WIDE))
        last_queries.index(1).store(rotary_keys.index(stage_of(turn, ROTARY_STAGES)).load(WIDE))
        half, quarter = _columns(latents, home, 0, 256).load(OPERAND), _columns(latents, home, 256, 128).load(OPERAND)
        seventh = _columns(latents, home, 384, 64).load(OPERAND)
        fence_async_shared()
        end_turn(scored, turn)
        turn += 1
        peak = gl.full([64], -float("inf"), gl.float32, gl.SliceLayout(1, SCORES))
        mass = gl.zeros([64], gl.float32, gl.SliceLayout(1, SCORES))
        for start in range(begin, end, 64):
            await_turn(filled, turn)
            stage, exchange = stage_of(turn, STAGES), rotary_keys.index(stage_of(turn, ROTARY_STAGES))
            zeros = gl.zeros([64, 64], gl.float32, SCORES)
            pending = warpgroup_mma(
                half, _columns(latents, stage, 0, 256).permute((1, 0)), zeros, use_acc=False, is_async=True
            )
            pending = warpgroup_mma(quarter, _columns(latents, stage, 256, 128).permute((1, 0)), pending, is_async=True)
            pending = warpgroup_mma(seventh, _columns(latents, stage, 384, 64).permute((1, 0)), pending, is_async=True)
            if HELD_BACK:
                mbarrier.arrive(scored.index(stage_of(turn - 1, STAGES)), pred=start > begin)
            pending = warpgroup_mma(
                last_queries.index(0), _columns(latents, stage, 448, 64).permute((1, 0)), pending, is_async=True
            )
            await_turn(rotary_filled, turn)
            pending = warpgroup_mma(last_queries.index(1), exchange.permute((1, 0)), pending, is_async=True)
            scores = warpgroup_mma_wait(0, deps=(pending,))
            sync_warps()
            if start + 64 < end:
                peak, mass = _publish(scores, peak, mass, scale, exchange, decays.index(stage), False)
            else:
                scores = gl.where(
                    gl.arange(0, 64, gl.SliceLayout(0, SCORES))[None, :] < end - start, scores, -float("inf")
                )
                peak, mass = _publish(scores, peak, mass, scale, exchange, decays.index(stage), True)
                if start + 64 > end:
                    # The rest of a page may hold NaNs, which a weight of zero would not silence.
                    kept = gl.arange(0, 64, gl.SliceLayout(1, WIDE))[:, None] < end - start
                    for first in range(0, 512, 64):
                        strip = _columns(latents, stage, first, 64)
                        strip.store(gl.where(kept, strip.load(WIDE), 0.0).to(gl.bfloat16))
            fence_async_shared()
            end_turn(scored, turn, (start + 64 >= end) | (not HELD_BACK))
            turn += 1
        heads = gl.program_id(0) * 64 + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
        gl.store(lse + split * HEADS + heads, peak + gl.log2(mass), heads < HEADS)


@gluon.jit
def _fetch(sources: tensor, block: tensor, COLUMN: constexpr, barrier: tensor, buffer: tensor) -> None:
    kv_cache, queries = sources
    mbarrier.expect(barrier, buffer.numel * 2, pred=block != NO_BLOCK)
    copy_in(kv_cache, [block, COLUMN], barrier, buffer, pred=block > NO_BLOCK)
    copy_in(
        queries, [QUERIES - block, gl.program_id(0) * 64, COLUMN], barrier, stacked(buffer, queries),
        pred=block < NO_BLOCK,
    )


@gluon.jit
def _refill(shared: tensor, signals: tensor, sources: tensor, turn: tensor, block: tensor, earlier: tensor) -> None:
    """Fetch the latent columns of a turn's block, and the rotary columns of the block before it."""
    stage, rotary_stage = stage_of(turn, STAGES), stage_of(turn - 1, ROTARY_STAGES)
    _fetch(sources[1], earlier, 512, signals[1].index(rotary_stage), shared[1].index(rotary_stage))
    _fetch(sources[0], block, 0, signals[0].index(stage), shared[0].index(stage))


@gluon.jit
def _advance(cursor: tensor, kv_splits: tensor, paging: tensor, PAGE: constexpr) -> tuple[tensor, tensor, tensor]:
    """A cursor is a split, a position in it (-1 for its queries), and the block that it has just passed."""
    split, position, _ = cursor
    spans, _first, last_split = kv_splits
    live, span = split < last_split, spans + 4 * split
    token, row = gl.load(span, live, 0), gl.load(span + SPAN_ROW, live, 0)
    begin, end = gl.load(span + SPAN_BEGIN, live, 0), gl.load(span + SPAN_END, live, 0)
    page = gl.load(paging[0] + row * paging[1] + position // PAGE, live & (position >= 0), 0)
    block = gl.where(position < 0, QUERIES - token, page * PAGE + position % PAGE)
    position = gl.where(position < 0, begin, position + 64)
    return (
        split + (position >= end).to(gl.int32), gl.where(position >= end, -1, position),
        gl.where(live, block, NO_BLOCK),
    )


@gluon.jit
def _mix_turn(
    shared: tensor, signals: tensor, partials: tensor, mixed: tensor, turn: tensor, split: tensor, start: tensor,
    begin: tensor, end: tensor, HALF: constexpr,
) -> tensor:
    """Add a block's weighted latents, unless it holds queries. A split's last block also writes its result."""
    latents, weights, decays, _ = shared
    scored, emptied = signals[2], signals[3]
    await_turn(scored, turn)
    if start >= begin:
        own = _columns(latents, stage_of(turn, STAGES), 256 * HALF, 256)
        mixed *= decays.index(stage_of(turn, STAGES)).load(gl.SliceLayout(1, mixed.type.layout))[:, None]
        mixed = warpgroup_mma(weights.index(stage_of(turn, ROTARY_STAGES)), own, mixed)
        if start + 64 >= end:
            sync_warps()
            own.store(mixed.to(gl.bfloat16))
            fence_async_shared()
            sync_warps()
            copy_out(partials, [split, gl.program_id(0) * 64, 256 * HALF], stacked(own, partials))
            tma.store_wait(0)
    end_turn(emptied, turn)
    return mixed


@gluon.jit
def _mix(
    shared: tensor, signals: tensor, kv_splits: tensor, sources: tensor, paging: tensor, cursor: tensor,
    partials: tensor, HALF: constexpr, PAGE: constexpr,
) -> None:
    spans, first_split, last_split = kv_splits
    MIXED: constexpr = accumulator_layout(256, 16)
    turn = 0
    for split in range(first_split, last_split):
        begin, end = gl.load(spans + 4 * split + SPAN_BEGIN), gl.load(spans + 4 * split + SPAN_END)
        mixed = gl.zeros([64, 256], gl.float32, MIXED)
        for start in range(begin - 64, end, 64):
            if HALF == 0:
                earlier, cursor = cursor[2], _advance(cursor, kv_splits, paging, PAGE)
            mixed = _mix_turn(shared, signals, partials, mixed, turn, split, start, begin, end, HALF)
            if HALF == 0:
                await_turn(signals[3], turn)
                _refill(shared, signals, sources, turn + STAGES, cursor[2], earlier)
            turn += 1


@gluon.jit
def _decode(
    latents: tensor, latent_queries: tensor, rotary_keys: tensor, rotary_queries: tensor, partials: tensor,
    page_table: tensor, table_stride: tensor, spans: tensor, of_worker: tensor, lse: tensor,
    scale: tensor, HEADS: constexpr, PAGE: constexpr, PDL: constexpr,
) -> None:
    shared = (
        buffers(latents, STAGES), buffers(rotary_keys, ROTARY_STAGES), plain_buffers(STAGES, 64),
        buffers(rotary_keys, 2),
    )
    signals = barriers(STAGES, 1), barriers(ROTARY_STAGES, 1), barriers(STAGES, 1), barriers(STAGES, 2)
    fence_async_shared()
    sync_warps()
    kv_splits = spans, gl.load(of_worker + gl.program_id(1)), gl.load(of_worker + gl.program_id(1) + 1)
    sources, paging = ((latents, latent_queries), (rotary_keys, rotary_queries)), (page_table, table_stride)
    first = _advance((kv_splits[1], gl.to_tensor(-1), 0), kv_splits, paging, PAGE)
    second = _advance(first, kv_splits, paging, PAGE)
    third = _advance(second, kv_splits, paging, PAGE)
    # The second block is of the KV cache, which was written at least two kernels ago.
    _refill(shared, signals, sources, 1, second[2], gl.to_tensor(NO_BLOCK))
    await_inputs(PDL)
    _refill(shared, signals, sources, 1, gl.to_tensor(NO_BLOCK), first[2])
    _refill(shared, signals, sources, 0, first[2], gl.to_tensor(NO_BLOCK))
    _refill(shared, signals, sources, 2, third[2], second[2])
    gl.warp_specialize(
        [
            (_score, (shared, signals, kv_splits, lse, scale, HEADS)),
            (_mix, (shared, signals, kv_splits, sources, paging, third, partials, 0, PAGE)),
            (_mix, (shared, signals, kv_splits, sources, paging, third, partials, 1, PAGE)),
        ],
        [4, 4],
        [160, 160],
    )


def decode_mla(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    heads = queries.shape[1]
    launch(
        _decode, (ceil_div(heads, 64), len(kv_splits.of_worker) - 1), tiled(kv_cache, 64, 512), tiled(queries, 64, 512),
        tiled(kv_cache, 64, 64), tiled(queries, 64, 64), tiled(partials, 64, 256), tokens.page_table,
        tokens.page_table.stride(0), kv_splits.spans, kv_splits.of_worker, lse, scale, HEADS=heads,
        PAGE=tokens.page_size, num_warps=4, maxnreg=REGISTERS,
    )
