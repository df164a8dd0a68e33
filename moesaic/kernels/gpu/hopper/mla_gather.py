"""MLA over listed cache slots, as sparse attention selects them. Bound by arithmetic, and nearly by L2's bandwidth.

This is `mla_decode` with another way to fill the buffers. TMA cannot gather rows, so each group that mixes
fetches its own half of the latents with its threads' asynchronous copies, and the second also the rotary keys.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.mla_decode import ROTARY_STAGES, STAGES, _columns, _mix_turn, _score
from moesaic.kernels.gpu.hopper.pieces import (
    REGISTERS,
    accumulator_layout,
    await_turn,
    barriers,
    buffer_layout,
    plain_buffers,
    stage_of,
    sync_warps,
    tiled,
)
from moesaic.kernels.gpu.launcher import Launcher, await_inputs
from moesaic.kernels.gpu.pieces import SPAN_BEGIN, SPAN_END
from moesaic.kernels.operands import KvSplits

NO_BLOCK, QUERIES, SLOTS = constexpr(0), constexpr(1), constexpr(2)
WIDE = constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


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
