"""The indexer's scores over FP8 keys of 128. Bound by reading the keys in decode, and by arithmetic in prefill.

A program is one warp group, which streams blocks of 64 keys past the queries of a team of tokens. Three programs share
an SM, so that one weighs its products while another has the tensor cores.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from moesaic.kernels.gpu.hopper.pieces import (
    REGISTERS,
    accumulator_layout,
    await_turn,
    barriers,
    buffers,
    copy_in,
    stage_of,
    sync_warps,
    tiled,
)
from moesaic.kernels.gpu.index_scores import next_span, own_blocks, token_block
from moesaic.kernels.gpu.launcher import Launcher, await_inputs, prefetch
from moesaic.kernels.operands import Activations, Tokens

STAGES = constexpr(4)
LANES = constexpr(128)  # heads in one product; a full team takes two, or L2 could not keep up


@gluon.jit
def _first_slot(pages: tensor, start: tensor, end: tensor, PAGE: constexpr) -> tensor:
    start = start.to(gl.uint32)
    return gl.load(pages + start // PAGE, start < end, 0) * PAGE + (start % PAGE).to(gl.int32)


@gluon.jit
def _fetch(ring: tensor, sources: tensor, turn: tensor, slot: tensor, wanted: tensor) -> None:
    if wanted:
        stage = stage_of(turn, STAGES)
        mbarrier.expect(ring[1].index(stage), 64 * 128)
        copy_in(sources[0], [slot, 0], ring[1].index(stage), ring[0].index(stage))
        prefetch(sources[1] + slot + 32 * gl.arange(0, 2, gl.BlockedLayout([1], [32], [4], [0])), True)


@gluon.jit
def _weights(weights: tensor, first: tensor, end: tensor, COUNT: constexpr) -> tensor:
    lanes = first + gl.arange(0, COUNT, gl.SliceLayout(0, accumulator_layout(COUNT, 8)))
    return gl.load(weights + lanes, lanes < end, 0.0)


@gluon.jit
def _score_block(
    keys: tensor, scales: tensor, queries: tensor, weights: tensor, out: tensor, stride: tensor, members: tensor,
    present: tensor, HEADS: constexpr,
) -> None:
    COUNT: constexpr = weights.shape[0]
    zeros = gl.zeros([64, COUNT], gl.float32, accumulator_layout(COUNT, 8))
    products = warpgroup_mma(keys, queries.permute((1, 0)), zeros, use_acc=False)
    total = gl.sum(gl.reshape(gl.maximum(products, 0.0) * weights[None, :], [64, COUNT // HEADS, HEADS]), 2)
    ROWS: constexpr = gl.SliceLayout(1, total.type.layout)
    rows, team = gl.arange(0, 64, ROWS)[:, None], gl.arange(0, COUNT // HEADS, gl.SliceLayout(0, total.type.layout))
    total *= gl.convert_layout(scales, ROWS, assert_trivial=True)[:, None]
    gl.store(out + (team[None, :] * stride + rows), total, (team[None, :] < members) & (rows < present))


@gluon.jit
def _score_span(
    ring: tensor, sources: tensor, queries: tensor, weights: tensor, pages: tensor, out: tensor, stride: tensor,
    span: tensor, turn: tensor, HEADS: constexpr, PAGE: constexpr, ALONE: constexpr,
) -> None:
    members, begin, end = span
    COUNT: constexpr = HEADS if ALONE else LANES
    parts = queries._reinterpret(queries.dtype, [2 * LANES // COUNT, COUNT, 128], queries.layout)
    first_weights = _weights(weights, 0, members * HEADS, COUNT)
    if not ALONE:
        second_weights = _weights(weights, LANES, members * HEADS, COUNT)
    for start in range(begin, end, 64):
        slot, ahead = _first_slot(pages, start, end, PAGE), _first_slot(pages, start + 64 * STAGES, end, PAGE)
        scales = gl.load(sources[1] + slot + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(COUNT, 8))))
        await_turn(ring[1], turn)
        keys = ring[0].index(stage_of(turn, STAGES))
        _score_block(keys, scales, parts.index(0), first_weights, out + start, stride, members, end - start, HEADS)
        if not ALONE:
            TEAM: constexpr = LANES // HEADS
            if members > TEAM:
                later = out + TEAM * stride + start
                _score_block(
                    keys, scales, parts.index(1), second_weights, later, stride, members - TEAM, end - start, HEADS
                )
        sync_warps()
        _fetch(ring, sources, turn, ahead, start + 64 * STAGES < end)
        turn += 1


@gluon.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows", "positions"])
def _score_pages(
    queries: tensor, weights: tensor, keys: tensor, scales: tensor, rows: tensor, positions: tensor, page_table: tensor,
    table_stride: tensor, scores: tensor, stride: tensor, tokens: tensor, TOP_K: constexpr, HEADS: constexpr,
    PAGE: constexpr, BLOCK_T: constexpr, PDL: constexpr,
) -> None:
    TOGETHER: constexpr = 2 * LANES // HEADS
    ring = buffers(keys, STAGES), barriers(STAGES, 1)
    team_queries, queries_filled = buffers(queries, TOGETHER), barriers(1, 1)
    fence_async_shared()
    every_token = gl.arange(0, BLOCK_T, gl.BlockedLayout([BLOCK_T // 128], [32], [4], [0]))
    ends, block, stop = own_blocks(rows, positions, every_token, tokens, TOP_K, TOGETHER, 64)
    await_inputs(PDL)
    turn, spans, sources = 0, 0, (keys, scales)
    while block < stop:
        token, members, begin, end = next_span(ends, block, stop, rows, positions, tokens, TOGETHER, 64)
        pages = page_table + gl.load(rows + token) * table_stride
        for ahead in range(STAGES):
            start = begin + 64 * ahead
            _fetch(ring, sources, turn + ahead, _first_slot(pages, start, end, PAGE), start < end)
        mbarrier.expect(queries_filled.index(0), 2 * LANES * 128, pred=members > 1)
        mbarrier.expect(queries_filled.index(0), HEADS * 128, pred=members == 1)
        for member in range(gl.where(members > 1, TOGETHER, 1)):
            copy_in(queries, [(token + member) * HEADS, 0], queries_filled.index(0), team_queries.index(member))
        await_turn(queries_filled, spans)
        own_weights, out, span = weights + token * HEADS, scores + token.to(gl.int64) * stride, (members, begin, end)
        if members == 1:
            _score_span(ring, sources, team_queries, own_weights, pages, out, stride, span, turn, HEADS, PAGE, True)
        else:
            _score_span(ring, sources, team_queries, own_weights, pages, out, stride, span, turn, HEADS, PAGE, False)
        blocks = gl.cdiv(end - begin, 64)
        block, turn, spans = block + blocks, turn + blocks, spans + 1


def score_pages(
    launch: Launcher, queries: Tensor, weights: Tensor, keys: Activations, tokens: Tokens, top_k: int, scores: Tensor
) -> None:
    count, heads, _ = queries.shape
    launch(
        _score_pages, (3 * launch.free_sms,), tiled(queries.flatten(0, 1), heads, 128), weights,
        tiled(keys.data, 64, 128), keys.scale, tokens.rows, tokens.positions, tokens.page_table,
        tokens.page_table.stride(0), scores, scores.stride(0), count, TOP_K=top_k, HEADS=heads, PAGE=tokens.page_size,
        BLOCK_T=token_block(count), num_warps=4, maxnreg=REGISTERS,
    )
