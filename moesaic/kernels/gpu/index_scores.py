"""The indexer's keys, queries and scores."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.arithmetic import power_of_two
from moesaic.kernels.gpu.cache_io import cache_slots
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.pieces import dot, fp8_scale, load_parts


@triton.jit
def _rope_terms(
    table: tensor, positions: tensor, columns: tensor, DIM: constexpr, INTERLEAVED: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Each column's partner, and the factors of the column and of its partner."""
    turned = columns < DIM
    partners = tl.where(turned, columns ^ 1 if INTERLEAVED else (columns + DIM // 2) % DIM, columns)
    angles = table + positions * DIM + (columns // 2 if INTERLEAVED else columns % (DIM // 2))
    sin = tl.load(angles + DIM // 2, turned, 0.0) * tl.where(columns < partners, -1, 1)
    return partners, tl.load(angles, turned, 1.0), sin


@triton.jit
def _spread_and_scale(values: tensor, DTYPE: constexpr, POWER_OF_TWO: constexpr) -> tuple[tensor, tensor]:
    """The Hadamard transform of each row, over its FP8 scale; and those scales."""
    WIDTH: constexpr = values.shape[1]
    bits = tl.arange(0, WIDTH)[:, None] & tl.arange(0, WIDTH)[None, :]
    for halving in tl.static_range(4):
        bits ^= bits >> (8 >> halving)
    values = tl.dot(values.to(DTYPE), tl.where(bits & 1 == 0, 1.0, -1.0).to(DTYPE)) * WIDTH**-0.5
    scale = fp8_scale(tl.max(tl.abs(values), 1, keep_dims=True), POWER_OF_TWO)
    return values * (1.0 / scale), scale


@triton.jit(do_not_specialize=["tokens"])
def store_index_keys(
    parts: tensor, gains: tensor, eps: tensor, bias: tensor, table: tensor, rows: tensor, positions: tensor,
    page_table: tensor, table_stride: tensor, keys: tensor, scales: tensor, weights: tensor, tokens: tensor,
    PARTS: constexpr, HEADS: constexpr, SIZE: constexpr, WIDTH: constexpr, DIM: constexpr, INTERLEAVED: constexpr,
    PAGE: constexpr, DTYPE: constexpr, POWER_OF_TWO: constexpr, BLOCK_T: constexpr, PDL: constexpr,
) -> None:
    """Bound by latency. Of each pair of programs, the second adds up the heads' weights."""
    token = (tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T))[:, None]
    present, starts, stride = token < tokens, parts + token * (SIZE + HEADS), tokens * (SIZE + HEADS)
    if tl.program_id(1) == 1:
        heads = tl.arange(0, triton.next_power_of_2(HEADS))[None, :]
        await_inputs(PDL)
        total = load_parts(starts + SIZE + heads, present & (heads < HEADS), stride, PARTS)
        tl.store(weights + token * HEADS + heads, total, present & (heads < HEADS))
        return
    columns, position = tl.arange(0, WIDTH)[None, :], tl.load(positions + token, present, 0)
    slots = cache_slots(page_table, table_stride, tl.load(rows + token, present, 0), position, present, PAGE)
    partners, cos, sin = _rope_terms(table, position, columns, DIM, INTERLEAVED)
    inside = columns < SIZE
    gain, shift = tl.load(gains + columns, inside, 0.0), tl.load(bias + columns, inside, 0.0)
    await_inputs(PDL)
    values = load_parts(starts + columns, present & inside, stride, PARTS)
    values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / SIZE, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + eps) * gain + shift
    values = values * cos + tl.gather(values, tl.broadcast_to(partners, values.shape), 1) * sin
    if scales is not None:
        values, scale = _spread_and_scale(values, DTYPE, POWER_OF_TWO)
        tl.store(scales + slots, scale, present)
    tl.store(keys + slots * WIDTH + columns, values, present)


@triton.jit(do_not_specialize=["count"])
def form_index_queries(
    parts: tensor, weights: tensor, table: tensor, positions: tensor, queries: tensor, scaled_weights: tensor,
    count: tensor, PARTS: constexpr, HEADS: constexpr, SIZE: constexpr, WIDTH: constexpr, DIM: constexpr,
    INTERLEAVED: constexpr, DTYPE: constexpr, QUANTIZED: constexpr, POWER_OF_TWO: constexpr, BLOCK_H: constexpr,
    PDL: constexpr,
) -> None:
    """Bound by memory or latency. `count` is tokens times heads."""
    token, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    columns, places, present = tl.arange(0, WIDTH)[None, :], token * HEADS + heads, heads < HEADS
    partners, cos, sin = _rope_terms(table, tl.load(positions + token), columns, DIM, INTERLEAVED)
    await_inputs(PDL)
    weight = tl.load(weights + places, present, 0.0)
    values = load_parts(parts + places * SIZE + columns, present & (columns < SIZE), count.to(tl.int64) * SIZE, PARTS)
    values = values * cos + tl.gather(values, tl.broadcast_to(partners, values.shape), 1) * sin
    if QUANTIZED:
        values, scale = _spread_and_scale(values, DTYPE, POWER_OF_TWO)
        weight *= scale
    tl.store(queries + places * WIDTH + columns, values, present)
    tl.store(scaled_weights + places, weight, present)


@triton.jit
def _team_of(
    rows: tensor, positions: tensor, token: tensor, tokens: tensor, TOGETHER: constexpr
) -> tuple[tensor, tensor]:
    """Neighbouring tokens of one row share their reads of its keys, within aligned groups of TOGETHER.

    Returns the size of the team that `token` leads, and its last position. Both are 0 for the other members.
    """
    row = tl.load(rows + token, token < tokens, -1)
    joined = (token < tokens) & (tl.load(rows + token - 1, (token % TOGETHER > 0) & (token < tokens), -1) != row)
    members, last = 0 * token, 0 * token
    for step in tl.static_range(TOGETHER):
        inside = (token % TOGETHER + step < TOGETHER) & (token + step < tokens)
        joined &= tl.load(rows + token + step, inside, -1) == row
        members += joined.to(tl.int32)
        last = tl.maximum(last, tl.where(joined, tl.load(positions + token + step, inside, 0), 0))
    return members, last


def token_block(tokens: int) -> int:
    """How many tokens `own_blocks` is compiled for."""
    return 128 if tokens <= 128 else power_of_two(tokens, 1024)


@triton.jit
def own_blocks(
    rows: tensor, positions: tensor, token: tensor, tokens: tensor, TOP_K: constexpr, TOGETHER: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor]:
    """Lay all teams' contexts end to end, in blocks. Returns where each ends, and this program's equal share.

    The host takes no part, so it need not know the lengths.
    """
    _, lasts = _team_of(rows, positions, token, tokens, TOGETHER)
    ends = tl.cumsum(tl.where(lasts >= TOP_K, lasts // BLOCK + 1, 0))
    total = tl.max(ends)
    share = tl.cdiv(total, tl.num_programs(0))
    return ends, tl.program_id(0) * share, tl.minimum((tl.program_id(0) + 1) * share, total)


@triton.jit
def next_span(
    ends: tensor, block: tensor, stop: tensor, rows: tensor, positions: tensor, tokens: tensor, TOGETHER: constexpr,
    BLOCK: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """The team that `block` belongs to, as its leader and size, and its positions from that block up to `stop`."""
    token, before = tl.sum((ends <= block).to(tl.int32)), tl.max(tl.where(ends <= block, ends, 0))
    members, last = _team_of(rows, positions, token, tokens, TOGETHER)
    return token, members, (block - before) * BLOCK, tl.minimum((stop - before) * BLOCK, last + 1)


@triton.jit
def _score_span(
    queries: tensor, weights: tensor, keys: tensor, scales: tensor, pages: tensor, scores: tensor, stride: tensor,
    members: tensor, begin: tensor, end: tensor, HEADS: constexpr, WIDTH: constexpr, PAGE: constexpr, TEAM: constexpr,
    BLOCK_N: constexpr, STAGES: constexpr,
) -> None:
    """Keys are the product's rows, so that the sum over heads stays within a few threads."""
    PADDED: constexpr = max(triton.next_power_of_2(HEADS), 16)
    lanes, columns, team = tl.arange(0, TEAM * PADDED), tl.arange(0, WIDTH)[None, :], tl.arange(0, TEAM)[None, :]
    places, real = lanes // PADDED * HEADS + lanes % PADDED, (lanes // PADDED < members) & (lanes % PADDED < HEADS)
    query = tl.trans(tl.load(queries + places[:, None] * WIDTH + columns, real[:, None], 0.0))
    weight = tl.load(weights + places, real, 0.0)[None, :]
    for start in tl.range(begin, end, BLOCK_N, num_stages=STAGES):
        context = start + tl.arange(0, BLOCK_N)
        if PAGE >= BLOCK_N:
            slots = cache_slots(pages, 0, 0, start, True, PAGE) + tl.arange(0, BLOCK_N)
        else:
            slots = cache_slots(pages, 0, 0, context, context < end, PAGE)
        products = dot(tl.load(keys + slots[:, None] * WIDTH + columns), query, None)
        total = tl.sum(tl.reshape(tl.maximum(products, 0.0) * weight, (BLOCK_N, TEAM, PADDED)), 2)
        if scales is not None:
            total *= tl.load(scales + slots)[:, None]
        tl.store(scores + team * stride + context[:, None], total, (team < members) & (context < end)[:, None])


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["rows", "positions"])
def score_keys(
    queries: tensor, weights: tensor, keys: tensor, scales: tensor, rows: tensor, positions: tensor, page_table: tensor,
    table_stride: tensor, scores: tensor, stride: tensor, tokens: tensor, TOP_K: constexpr, HEADS: constexpr,
    WIDTH: constexpr, PAGE: constexpr, TOGETHER: constexpr, BLOCK_T: constexpr, BLOCK_N: constexpr, STAGES: constexpr,
    PDL: constexpr,
) -> None:
    """For any sizes and GPU. Bound by reading the keys in decode, and by arithmetic in prefill."""
    ends, block, stop = own_blocks(rows, positions, tl.arange(0, BLOCK_T), tokens, TOP_K, TOGETHER, BLOCK_N)
    await_inputs(PDL)
    while block < stop:
        token, members, begin, end = next_span(ends, block, stop, rows, positions, tokens, TOGETHER, BLOCK_N)
        own_queries, own_weights = queries + token * HEADS * WIDTH, weights + token * HEADS
        pages, out = page_table + tl.load(rows + token) * table_stride, scores + token.to(tl.int64) * stride
        if members == 1:
            _score_span(
                own_queries, own_weights, keys, scales, pages, out, stride, 1, begin, end, HEADS, WIDTH, PAGE, 1,
                BLOCK_N, STAGES,
            )
        else:
            _score_span(
                own_queries, own_weights, keys, scales, pages, out, stride, members, begin, end, HEADS, WIDTH, PAGE,
                TOGETHER, BLOCK_N, STAGES,
            )
        block += tl.cdiv(end - begin, BLOCK_N)
