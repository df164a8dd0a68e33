"""Kernels that rotate, norm and move heads in and out of the KV cache. All are bound by memory or latency."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.launcher import await_inputs, let_pass, prefetch
from moesaic.kernels.gpu.pieces import (
    BLOCK_POSITION,
    BLOCK_TOKENS,
    folded_columns,
    inverse_rms,
    load_parts,
    store_folded,
    store_rows,
)


@triton.jit
def cache_slots(
    page_table: tensor, stride: tensor, row: tensor, positions: tensor, mask: tensor, PAGE: constexpr
) -> tensor:
    return tl.load(page_table + row * stride + positions // PAGE, mask, 0).to(tl.int64) * PAGE + positions % PAGE


@triton.jit
def rotate_into(
    targets: tensor, starts: tensor, present: tensor, stride: tensor, angles: tensor, PARTS: constexpr, DIM: constexpr,
    INTERLEAVED: constexpr,
) -> None:
    """Rotate DIM values from each of [heads, 1] `starts`. `angles` points at their rows of the rotary table."""
    HALF: constexpr = triton.next_power_of_2(DIM // 2)
    pairs = tl.arange(0, HALF)[None, :]
    paired = present & (pairs < DIM // 2)
    cos, sin = tl.load(angles + pairs, pairs < DIM // 2), tl.load(angles + DIM // 2 + pairs, pairs < DIM // 2)
    if INTERLEAVED:
        columns = tl.arange(0, 2 * HALF)[None, :]
        values = load_parts(starts + columns, present & (columns < DIM), stride, PARTS)
        first, second = tl.split(tl.reshape(values, (starts.shape[0], HALF, 2)))
        rotated = tl.reshape(tl.join(first * cos - second * sin, second * cos + first * sin), values.shape)
        tl.store(targets + columns, rotated, present & (columns < DIM))
    else:
        first = load_parts(starts + pairs, paired, stride, PARTS)
        second = load_parts(starts + DIM // 2 + pairs, paired, stride, PARTS)
        tl.store(targets + pairs, first * cos - second * sin, paired)
        tl.store(targets + DIM // 2 + pairs, second * cos + first * sin, paired)


@triton.jit
def await_normed(
    start: tensor, stride: tensor, gains: tensor, eps: tensor, columns: tensor, SIZE: constexpr, PARTS: constexpr,
    PDL: constexpr,
) -> tensor:
    gain = tl.load(gains + columns, columns < SIZE, 0.0).to(tl.float32)
    await_inputs(PDL)
    values = load_parts(start + columns, columns < SIZE, stride, PARTS)
    return values * inverse_rms(values, SIZE, eps) * gain


@triton.jit(do_not_specialize=["tokens"])
def mla_store(
    parts: tensor, query_gains: tensor, latent_gains: tensor, eps: tensor, table: tensor, rows: tensor,
    positions: tensor, page_table: tensor, table_stride: tensor, kv_cache: tensor, out: tensor, scales: tensor,
    tokens: tensor, PARTS: constexpr, QUERY: constexpr, QUERY_BLOCK: constexpr, RANK: constexpr, DIM: constexpr,
    INTERLEAVED: constexpr, PAGE: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, WHOLE: constexpr,
    PDL: constexpr,
) -> None:
    """Unless it is WHOLE, a token has programs for its latent, rotary key and query latent, so their waits overlap."""
    WIDTH: constexpr = QUERY + RANK + DIM
    let_pass(PDL)
    token = tl.program_id(0).to(tl.int64)
    start, stride = parts + token * WIDTH, tokens.to(tl.int64) * WIDTH
    position = tl.load(positions + token)
    slot = kv_cache + cache_slots(page_table, table_stride, tl.load(rows + token), position, True, PAGE) * (RANK + DIM)
    if WHOLE or tl.program_id(1) == 0:
        latent = folded_columns(0, triton.next_power_of_2(RANK), 0)
        normed = await_normed(start + QUERY, stride, latent_gains, eps, latent, RANK, PARTS, PDL)
        tl.store(slot + latent, normed, latent < RANK)
    if WHOLE or tl.program_id(1) == 1:
        prefetch(table + position * DIM + tl.arange(0, 2) * (DIM // 2), PDL)
        await_inputs(PDL)
        one = tl.zeros((1, 1), tl.int32)
        rotate_into(
            slot + RANK + one, start + QUERY + RANK + one, one == 0, stride, table + position * DIM, PARTS, DIM,
            INTERLEAVED,
        )
    if query_gains is not None and (WHOLE or tl.program_id(1) == 2):
        columns = folded_columns(0, QUERY_BLOCK, GROUP)
        query = await_normed(start, stride, query_gains, eps, columns, QUERY, PARTS, PDL)
        store_folded(query, out, scales, token, 0, QUERY, GROUP, POWER_OF_TWO)


@triton.jit
def rotate(
    x: tensor, token_stride: tensor, head_stride: tensor, table: tensor, positions: tensor, out: tensor,
    HEADS: constexpr, DIM: constexpr, INTERLEAVED: constexpr, BLOCK_H: constexpr, PDL: constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]
    await_inputs(PDL)
    starts, angles = x + token * token_stride + heads * head_stride, table + tl.load(positions + token) * DIM
    rotate_into(out + (token * HEADS + heads) * DIM, starts, heads < HEADS, 0, angles, 1, DIM, INTERLEAVED)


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
    positions: tensor, page_table: tensor, table_stride: tensor, kv_cache: tensor, out: tensor, tokens: tensor,
    PARTS: constexpr, HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr, WIDTH: constexpr, DIM: constexpr,
    PAGE: constexpr, BLOCK_H: constexpr, TURNS: constexpr, PDL: constexpr,
) -> None:
    """A program takes TURNS blocks of one token's heads, and a thread has both columns of each pair that it rotates."""
    let_pass(PDL)
    token, own_heads = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)[:, None]
    pairs = tl.arange(0, triton.next_power_of_2(SIZE // 2))[None, :] + 0 * own_heads  # so all loads share one layout
    inside, turned = pairs < SIZE // 2, pairs < DIM // 2
    # Columns past DIM pair up too, and turn by nothing.
    left, right = pairs + tl.where(turned, 0, DIM // 2), pairs + tl.where(turned, DIM // 2, SIZE // 2)
    position = tl.load(positions + token)
    slot = cache_slots(page_table, table_stride, tl.load(rows + token), position, True, PAGE)
    angles = table + position * DIM + pairs
    cos, sin = tl.load(angles, turned, 1.0), tl.load(angles + DIM // 2, turned, 0.0)
    if query_gains is not None:
        left_gains = tl.load(query_gains + left, inside), tl.load(key_gains + left, inside)
        right_gains = tl.load(query_gains + right, inside), tl.load(key_gains + right, inside)
    await_inputs(PDL)
    start, stride = parts + token * WIDTH, tokens.to(tl.int64) * WIDTH
    for turn in tl.range(TURNS, num_stages=5 if TURNS > 1 else 1):
        heads = (tl.program_id(1) * TURNS + turn) * BLOCK_H + own_heads
        mask, is_query, is_value = inside & (heads < HEADS + 2 * KV_HEADS), heads < HEADS, heads >= HEADS + KV_HEADS
        lefts = _load_head(start, mask, stride, bias, heads * SIZE + left, PARTS)
        rights = _load_head(start, mask, stride, bias, heads * SIZE + right, PARTS)
        first, second = lefts, rights
        if query_gains is not None:
            shrink = tl.rsqrt(tl.sum(lefts * lefts + rights * rights, 1, keep_dims=True) / SIZE + eps)
            first *= shrink * tl.where(is_query, left_gains[0], left_gains[1])
            second *= shrink * tl.where(is_query, right_gains[0], right_gains[1])
        lefts = tl.where(is_value, lefts, first * cos - second * sin)
        rights = tl.where(is_value, rights, second * cos + first * sin)
        query = out + (token * HEADS + heads) * SIZE
        tl.store(query + left, lefts, mask & is_query)
        tl.store(query + right, rights, mask & is_query)
        if (tl.program_id(1) * TURNS + turn + 1) * BLOCK_H > HEADS:
            place = tl.where(is_value, 2 * (heads - HEADS - KV_HEADS) + 1, 2 * (heads - HEADS))
            entry = kv_cache + (slot * 2 * KV_HEADS + place) * SIZE
            tl.store(entry + left, lefts, mask & (heads >= HEADS))
            tl.store(entry + right, rights, mask & (heads >= HEADS))


@triton.jit
def gather_context(
    kv_cache: tensor, blocks: tensor, page_table: tensor, table_stride: tensor, out: tensor, scales: tensor,
    WIDTH: constexpr, FIRST: constexpr, COUNT: constexpr, PAGE: constexpr, TILE: constexpr, BLOCK_T: constexpr,
    BLOCK_C: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    targets, first = tl.program_id(0) * BLOCK_T + tl.arange(0, BLOCK_T), tl.program_id(1) * BLOCK_C
    await_inputs(PDL)
    block, offsets = blocks + tl.program_id(0) * BLOCK_T // TILE * 4, targets % TILE
    if tl.load(block + BLOCK_TOKENS) == 0:
        return
    present, columns = offsets < tl.load(block + BLOCK_TOKENS), first + tl.arange(0, BLOCK_C)
    slots = cache_slots(
        page_table, table_stride, tl.load(block), tl.load(block + BLOCK_POSITION) + offsets, present, PAGE
    )
    values = tl.load(
        kv_cache + slots[:, None] * WIDTH + FIRST + columns[None, :], present[:, None] & (columns < COUNT)[None, :], 0.0
    )
    store_rows(
        values.to(tl.float32), out, scales, targets, targets >= 0, first, COUNT - first, COUNT, GROUP, POWER_OF_TWO
    )
