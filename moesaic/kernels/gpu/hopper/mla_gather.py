"""MLA over listed cache slots, as sparse attention selects them. Bound by arithmetic, and nearly by L2's bandwidth.

A program has 64 heads. One warp group turns each block of 64 tokens into weights. It keeps 448 of the queries' 576
columns in registers, which is all that fit, and that leaves shared memory for three blocks of latents. Two more groups
each mix half of the latent's columns. TMA cannot gather rows, so each fetches its own half with its threads'
asynchronous copies, and the second also the rotary keys.

Everything travels through those buffers: a split's queries as a block before its first, the weights in place of the
spent rotary keys, and the result in place of the last latents.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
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
    buffer_layout,
    copy_out,
    end_turn,
    plain_buffers,
    stacked,
    stage_of,
    sync_warps,
    tiled,
)
from moesaic.kernels.gpu.launcher import Launcher, await_inputs
from moesaic.kernels.gpu.pieces import SPAN_BEGIN, SPAN_END
from moesaic.kernels.operands import KvSplits

STAGES, ROTARY_STAGES = constexpr(3), constexpr(2)
NO_BLOCK, QUERIES, SLOTS = constexpr(0), constexpr(1), constexpr(2)
WIDE = constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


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
def _next_block(
    cursor: tensor, kv_splits: tensor, slots: tensor, HEADS: constexpr, TOP_K: constexpr
) -> tuple[tensor, tensor]:
    """A cursor is a split and a place in it, -1 for its queries. A block is its kind and its rows, -1 for zeros."""
    split, place = cursor
    lanes = gl.arange(0, 64, gl.SliceLayout(1, WIDE))
    live, span = split < kv_splits[2], kv_splits[0] + 4 * split
    token, begin, end = gl.load(span, live, 0), gl.load(span + SPAN_BEGIN, live, 0), gl.load(span + SPAN_END, live, 0)
    heads = gl.program_id(0) * 64 + lanes
    queries = gl.where((place < 0) & (heads < HEADS), token * HEADS + heads, -1)
    rows = gl.load(slots + token * TOP_K + place + lanes, (place >= 0) & (place + lanes < end), queries)
    kind = gl.where(live, gl.where(place < 0, QUERIES, SLOTS), NO_BLOCK)
    place = gl.where(place < 0, begin, place + 64)
    return (split + (place >= end).to(gl.int32), gl.where(place >= end, -1, place)), (kind, rows)


@gluon.jit
def _gather(sources: tensor, block: tensor, FIRST: constexpr, barrier: tensor, buffer: tensor) -> None:
    kind, rows = block
    if kind != NO_BLOCK:
        source = sources[0] if kind == SLOTS else sources[1]
        starts = gl.multiple_of(source + rows.to(gl.int64) * 576, 16)
        columns = FIRST + gl.arange(0, buffer.shape[1], gl.SliceLayout(0, WIDE))
        async_copy.async_copy_global_to_shared(
            buffer, starts[:, None] + columns[None, :], (rows >= 0)[:, None], cache_modifier=".cg"
        )
        async_copy.mbarrier_arrive(barrier, increment_count=False)


@gluon.jit
def _refill(
    shared: tensor, signals: tensor, sources: tensor, turn: tensor, block: tensor, earlier: tensor, HALF: constexpr
) -> None:
    """Fetch half the latent columns of a turn's block, and the rotary columns of the block before it."""
    stage, rotary_stage = stage_of(turn, STAGES), stage_of(turn - 1, ROTARY_STAGES)
    if HALF == 1:
        _gather(sources, earlier, 512, signals[1].index(rotary_stage), shared[1].index(rotary_stage))
    _gather(sources, block, 256 * HALF, signals[0].index(stage), _columns(shared[0], stage, 256 * HALF, 256))


@gluon.jit
def _mix(
    shared: tensor, signals: tensor, kv_splits: tensor, sources: tensor, slots: tensor, partials: tensor,
    HALF: constexpr, HEADS: constexpr, TOP_K: constexpr,
) -> None:
    spans, first_split, last_split = kv_splits
    MIXED: constexpr = accumulator_layout(256, 16)
    cursor = first_split, gl.to_tensor(-1)
    block = gl.to_tensor(NO_BLOCK), gl.zeros([64], gl.int32, gl.SliceLayout(1, WIDE))
    for ahead in range(STAGES):
        earlier = block
        cursor, block = _next_block(cursor, kv_splits, slots, HEADS, TOP_K)
        _refill(shared, signals, sources, ahead, block, earlier, HALF)
    turn = 0
    for split in range(first_split, last_split):
        begin, end = gl.load(spans + 4 * split + SPAN_BEGIN), gl.load(spans + 4 * split + SPAN_END)
        mixed = gl.zeros([64, 256], gl.float32, MIXED)
        for start in range(begin - 64, end, 64):
            earlier = block
            cursor, block = _next_block(cursor, kv_splits, slots, HEADS, TOP_K)
            mixed = _mix_turn(shared, signals, partials, mixed, turn, split, start, begin, end, HALF)
            if HALF == 1:
                await_turn(signals[3], turn)
            _refill(shared, signals, sources, turn + STAGES, block, earlier, HALF)
            turn += 1


@gluon.jit
def _attend_slots(
    kv_cache: tensor, queries: tensor, partials: tensor, slots: tensor, spans: tensor, of_worker: tensor, lse: tensor,
    scale: tensor, HEADS: constexpr, TOP_K: constexpr, PDL: constexpr,
) -> None:
    LAYOUT: constexpr = buffer_layout(gl.bfloat16)
    shared = (
        gl.allocate_shared_memory(gl.bfloat16, [STAGES, 64, 512], LAYOUT),
        gl.allocate_shared_memory(gl.bfloat16, [ROTARY_STAGES, 64, 64], LAYOUT), plain_buffers(STAGES, 64),
        gl.allocate_shared_memory(gl.bfloat16, [2, 64, 64], LAYOUT),
    )
    # Every thread that copies arrives for itself.
    signals = barriers(STAGES, 256), barriers(ROTARY_STAGES, 128), barriers(STAGES, 1), barriers(STAGES, 2)
    fence_async_shared()
    sync_warps()
    kv_splits = spans, gl.load(of_worker + gl.program_id(1)), gl.load(of_worker + gl.program_id(1) + 1)
    await_inputs(PDL)
    gl.warp_specialize(
        [
            (_score, (shared, signals, kv_splits, lse, scale, HEADS)),
            (_mix, (shared, signals, kv_splits, (kv_cache, queries), slots, partials, 0, HEADS, TOP_K)),
            (_mix, (shared, signals, kv_splits, (kv_cache, queries), slots, partials, 1, HEADS, TOP_K)),
        ],
        [4, 4],
        [160, 160],
    )


def attend_slots(
    launch: Launcher, queries: Tensor, kv_cache: Tensor, slots: Tensor, kv_splits: KvSplits, partials: Tensor,
    lse: Tensor, scale: float,
) -> None:
    heads = queries.shape[1]
    launch(
        _attend_slots, (ceil_div(heads, 64), len(kv_splits.of_worker) - 1), kv_cache, queries, tiled(partials, 64, 256),
        slots, kv_splits.spans, kv_splits.of_worker, lse, scale, HEADS=heads, TOP_K=slots.shape[1], num_warps=4,
        maxnreg=REGISTERS,
    )
