"""Kernels that rotate, norm and move heads in and out of the cache. All are bound by memory or latency."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.pieces import dot, inverse_rms, load_parts, store_row, store_rows


@triton.jit
def cache_slots(page_table: tensor, stride: tensor, row: tensor, positions: tensor, mask: tensor, PAGE: constexpr) -> tensor:
    return tl.load(page_table + row * stride + positions // PAGE, mask, 0).to(tl.int64) * PAGE + positions % PAGE


@triton.jit
def _partners(columns: tensor, DIM: constexpr, INTERLEAVED: constexpr) -> tensor:
    return tl.where(columns < DIM, columns ^ 1 if INTERLEAVED else (columns + DIM // 2) % DIM, columns)


@triton.jit
def _turn(table: tensor, positions: tensor, columns: tensor, DIM: constexpr, INTERLEAVED: constexpr) -> tuple[tensor, tensor]:
    """The factors of a column and of its partner. Columns from DIM on stay as they are."""
    angles = table + positions * DIM + (columns // 2 if INTERLEAVED else columns % (DIM // 2))
    cos, sin = tl.load(angles, columns < DIM, 1.0), tl.load(angles + DIM // 2, columns < DIM, 0.0)
    return cos, tl.where(columns < _partners(columns, DIM, INTERLEAVED), -sin, sin)


@triton.jit
def _load_rotated(
    starts: tensor, present: tensor, stride: tensor, table: tensor, positions: tensor, columns: tensor,
    PARTS: constexpr, DIM: constexpr, INTERLEAVED: constexpr,
) -> tensor:
    mask = present & (columns < DIM)
    cos, sin = _turn(table, positions, columns, DIM, INTERLEAVED)
    partners = load_parts(starts + _partners(columns, DIM, INTERLEAVED), mask, stride, PARTS)
    return load_parts(starts + columns, mask, stride, PARTS) * cos + partners * sin


@triton.jit
def _load_normed(start: tensor, stride: tensor, gains: tensor, eps: tensor, columns: tensor, SIZE: constexpr, PARTS: constexpr) -> tensor:
    gain = tl.load(gains + columns, columns < SIZE, 0.0).to(tl.float32)
    values = load_parts(start + columns, columns < SIZE, stride, PARTS)
    return values * inverse_rms(values, SIZE, eps) * gain


@triton.jit(do_not_specialize=["tokens"])
def mla_store(
    parts: tensor, query_gains: tensor, latent_gains: tensor, eps: tensor, table: tensor, rows: tensor,
    positions: tensor, page_table: tensor, table_stride: tensor, cache: tensor, out: tensor, scales: tensor,
    tokens: tensor, PARTS: constexpr, QUERY: constexpr, QUERY_BLOCK: constexpr, RANK: constexpr, DIM: constexpr,
    INTERLEAVED: constexpr, PAGE: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, CHAINED: constexpr,
) -> None:
    WIDTH: constexpr = QUERY + RANK + DIM
    token = tl.program_id(0)
    start, stride = parts + token.to(tl.int64) * WIDTH, tokens.to(tl.int64) * WIDTH
    position = tl.load(positions + token)
    slot = cache + cache_slots(page_table, table_stride, tl.load(rows + token), position, True, PAGE) * (RANK + DIM)
    await_inputs(CHAINED)
    if tl.program_id(1) == 0:
        latent, rotary = tl.arange(0, triton.next_power_of_2(RANK)), tl.arange(0, triton.next_power_of_2(DIM))
        key = _load_rotated(start + QUERY + RANK, True, stride, table, position, rotary, PARTS, DIM, INTERLEAVED)
        tl.store(slot + latent, _load_normed(start + QUERY, stride, latent_gains, eps, latent, RANK, PARTS), latent < RANK)
        tl.store(slot + RANK + rotary, key, rotary < DIM)
    elif query_gains is not None:
        query = _load_normed(start, stride, query_gains, eps, tl.arange(0, QUERY_BLOCK), QUERY, PARTS)
        store_row(query, out, scales, token, 0, QUERY, QUERY, GROUP, POWER_OF_TWO)


@triton.jit
def load_weight(
    weight: tensor, scales: tensor, rows: tensor, present: tensor, first: tensor, WIDTH: constexpr, BLOCK: constexpr,
    SCALE_N: constexpr, SCALE_K: constexpr, DTYPE: constexpr,
) -> tensor:
    """[rows, BLOCK columns from `first`] of a weight, dequantised."""
    columns = first + tl.arange(0, BLOCK)
    values = tl.load(weight + rows[:, None] * WIDTH + columns[None, :], present[:, None] & (columns < WIDTH)[None, :], 0.0)
    if scales is not None:
        RUN: constexpr = min(BLOCK, SCALE_K)
        starts = first + tl.arange(0, BLOCK // RUN) * RUN
        places = (rows // SCALE_N * tl.cdiv(WIDTH, SCALE_K))[:, None] + (starts // SCALE_K)[None, :]
        scale = tl.load(scales + places, present[:, None] & (starts < WIDTH)[None, :], 0.0)
        runs = tl.reshape(values, (rows.shape[0], BLOCK // RUN, RUN)).to(tl.float32)
        values = tl.reshape((runs * scale[:, :, None]).to(DTYPE), (rows.shape[0], BLOCK))
    return values


@triton.jit(do_not_specialize=["tokens"])
def mla_absorb(
    parts: tensor, part_stride: tensor, token_stride: tensor, up: tensor, up_scales: tensor, table: tensor,
    positions: tensor, out: tensor, tokens: tensor, PARTS: constexpr, PLAIN: constexpr, VALUE: constexpr,
    RANK: constexpr, DIM: constexpr, INTERLEAVED: constexpr, SCALE_N: constexpr, SCALE_K: constexpr,
    BLOCK_T: constexpr, BLOCK_R: constexpr, CHAINED: constexpr,
) -> None:
    """A program has one head and a slice of the rank; the slice after the last is the rotary part."""
    first, head, heads = tl.program_id(0) * BLOCK_R, tl.program_id(1), tl.num_programs(1)
    plain = tl.arange(0, max(triton.next_power_of_2(PLAIN), 16))
    DTYPE: constexpr = out.dtype.element_ty
    weight = load_weight(up, up_scales, head * (PLAIN + VALUE) + plain, plain < PLAIN, first, RANK, BLOCK_R, SCALE_N, SCALE_K, DTYPE)
    await_inputs(CHAINED)
    for tile in range(tl.program_id(2) * BLOCK_T, tokens, tl.num_programs(2) * BLOCK_T):
        token = (tile + tl.arange(0, BLOCK_T)).to(tl.int64)[:, None]
        present = token < tokens
        starts, targets = parts + token * token_stride + head * (PLAIN + DIM), out + (token * heads + head) * (RANK + DIM)
        if first < RANK:
            query = load_parts(starts + plain[None, :], present & (plain < PLAIN)[None, :], part_stride, PARTS)
            latent = (first + tl.arange(0, BLOCK_R))[None, :]
            tl.store(targets + latent, dot(query.to(DTYPE), weight, None), present & (latent < RANK))
        else:
            rotary, position = tl.arange(0, triton.next_power_of_2(DIM))[None, :], tl.load(positions + token, present, 0)
            rotated = _load_rotated(starts + PLAIN, present, part_stride, table, position, rotary, PARTS, DIM, INTERLEAVED)
            tl.store(targets + RANK + rotary, rotated, present & (rotary < DIM))


@triton.jit
def rotate(
    x: tensor, token_stride: tensor, head_stride: tensor, table: tensor, positions: tensor, out: tensor,
    HEADS: constexpr, DIM: constexpr, INTERLEAVED: constexpr, BLOCK_H: constexpr, CHAINED: constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    await_inputs(CHAINED)
    starts, position, mask = x + token * token_stride + heads * head_stride, tl.load(positions + token), (heads < HEADS) & (columns < DIM)
    if INTERLEAVED:
        # Partners are neighbours, so one wide load fetches both.
        values = tl.load(starts + columns, mask, 0.0).to(tl.float32)
        even, odd = tl.split(tl.reshape(values, (BLOCK_H, columns.shape[1] // 2, 2)))
        cos, sin = _turn(table, position, columns, DIM, INTERLEAVED)
        rotated = values * cos + tl.reshape(tl.join(odd, even), values.shape) * sin
    else:
        rotated = _load_rotated(starts, mask, 0, table, position, columns, 1, DIM, INTERLEAVED)
    tl.store(out + (token * HEADS + heads) * DIM + columns, rotated, mask)


@triton.jit
def _load_head(
    starts: tensor, mask: tensor, stride: tensor, bias: tensor, places: tensor, PARTS: constexpr
) -> tensor:
    values = load_parts(starts + places, mask, stride, PARTS)
    if bias is not None:
        values += tl.load(bias + places, mask, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["tokens"])
def gqa_store(
    parts: tensor, bias: tensor, query_gains: tensor, key_gains: tensor, eps: tensor, table: tensor, rows: tensor,
    positions: tensor, page_table: tensor, table_stride: tensor, cache: tensor, out: tensor, tokens: tensor,
    PARTS: constexpr, HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, DIM: constexpr, INTERLEAVED: constexpr,
    PAGE: constexpr, BLOCK_H: constexpr, CHAINED: constexpr,
) -> None:
    WIDTH: constexpr = (HEADS + 2 * KV_HEADS) * SIZE
    token, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(SIZE))[None, :]
    partners, inside = _partners(columns, DIM, INTERLEAVED), columns < SIZE
    mask, is_query, is_value = inside & (heads < HEADS + 2 * KV_HEADS), heads < HEADS, heads >= HEADS + KV_HEADS
    position = tl.load(positions + token)
    slot = cache_slots(page_table, table_stride, tl.load(rows + token), position, True, PAGE)
    cos, sin = _turn(table, position, columns, DIM, INTERLEAVED)
    await_inputs(CHAINED)
    start, stride = parts + token * WIDTH, tokens.to(tl.int64) * WIDTH
    values = _load_head(start, mask, stride, bias, heads * SIZE + columns, PARTS)
    own, other = values, _load_head(start, mask, stride, bias, heads * SIZE + partners, PARTS)
    if query_gains is not None:
        shrink = inverse_rms(values, SIZE, eps)
        own *= shrink * tl.where(is_query, tl.load(query_gains + columns, inside), tl.load(key_gains + columns, inside))
        other *= shrink * tl.where(is_query, tl.load(query_gains + partners, inside), tl.load(key_gains + partners, inside))
    values = tl.where(is_value, values, own * cos + other * sin)
    tl.store(out + (token * HEADS + heads) * SIZE + columns, values, mask & is_query)
    place = tl.where(is_value, 2 * (heads - HEADS - KV_HEADS) + 1, 2 * (heads - HEADS))
    tl.store(cache + (slot * 2 * KV_HEADS + place) * SIZE + columns, values, mask & (heads >= HEADS))


@triton.jit
def gather_context(
    cache: tensor, blocks: tensor, page_table: tensor, table_stride: tensor, out: tensor, scales: tensor,
    WIDTH: constexpr, FIRST: constexpr, COUNT: constexpr, PAGE: constexpr, TILE: constexpr, BLOCK_T: constexpr,
    BLOCK_C: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, CHAINED: constexpr,
) -> None:
    targets, first = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T), tl.program_id(1) * BLOCK_C
    await_inputs(CHAINED)
    block, offsets = blocks + tl.program_id(0) * BLOCK_T // TILE * 4, targets % TILE
    present, columns = offsets < tl.load(block + 2), first + tl.arange(0, BLOCK_C)
    slots = cache_slots(page_table, table_stride, tl.load(block), tl.load(block + 1) + offsets, present, PAGE)
    values = tl.load(cache + slots[:, None] * WIDTH + FIRST + columns[None, :], present[:, None] & (columns < COUNT)[None, :], 0.0)
    store_rows(values.to(tl.float32), out, scales, targets, targets >= 0, first, COUNT - first, COUNT, GROUP, POWER_OF_TWO)
