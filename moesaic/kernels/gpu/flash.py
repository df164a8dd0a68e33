"""Attention kernels for any head size and GPU. Scores are in base 2."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.cache_io import cache_slots
from moesaic.kernels.gpu.launcher import await_inputs, await_inputs_alone, let_pass, prefetch
from moesaic.kernels.gpu.pieces import (
    SPAN_BEGIN,
    SPAN_END,
    SPAN_ROW,
    TILE_ENDS,
    TILE_FIRST_KEY,
    TILE_KEY_POSITION,
    TILE_KEYS,
    TILE_LEAD,
    TILE_QUERIES,
    TILE_RESUMES,
    dot,
    mask_place,
    store_rows,
)


@triton.jit
def _load_tile(starts: tensor, present: tensor, SIZE: constexpr, DTYPE: constexpr) -> tensor:
    columns = tl.arange(0, max(triton.next_power_of_2(SIZE), 16))[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < SIZE), 0.0).to(DTYPE)


@triton.jit
def _absorb_block(
    scores: tensor, values: tensor, peak: tensor, mass: tensor, mixed: tensor
) -> tuple[tensor, tensor, tensor]:
    """One step of the online softmax."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak[:, None])
    weights = weights.to(values.dtype)
    return new_peak, mass * decay + tl.sum(weights.to(tl.float32), 1), dot(weights, values, mixed * decay[:, None])


@triton.jit
def attend_splits(
    queries: tensor, kv_cache: tensor, page_table: tensor, table_stride: tensor, spans: tensor, of_worker: tensor,
    partials: tensor, lse: tensor, scale: tensor, HEADS: constexpr, KV_HEADS: constexpr, SIZE: constexpr,
    ROTARY: constexpr, PAGE: constexpr, BLOCK_H: constexpr, BLOCK_N: constexpr, IN_FP16: constexpr, PDL: constexpr,
) -> None:
    """Bound by reading the KV cache. With ROTARY this is MLA, whose latent is both key and value."""
    DTYPE: constexpr = tl.float16 if IN_FP16 else queries.dtype.element_ty
    PER_KEY: constexpr = HEADS // KV_HEADS
    WIDTH: constexpr = SIZE + ROTARY if ROTARY > 0 else 2 * KV_HEADS * SIZE
    kv_head, within = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS * BLOCK_H + tl.arange(0, BLOCK_H)
    heads, real = kv_head * PER_KEY + within, within < PER_KEY
    first_split, last_split = tl.load(of_worker + tl.program_id(1)), tl.load(of_worker + tl.program_id(1) + 1)
    if first_split < last_split:  # its first block starts on its way while the queries are made
        LINE: constexpr = 1024 // kv_cache.dtype.element_ty.primitive_bitwidth
        OWN: constexpr = WIDTH // KV_HEADS
        opening = spans + 4 * first_split
        early = tl.minimum(tl.load(opening + SPAN_BEGIN) + tl.arange(0, BLOCK_N), tl.load(opening + SPAN_END) - 1)
        early_slots = cache_slots(page_table, table_stride, tl.load(opening + SPAN_ROW), early, early >= 0, PAGE)
        lines = tl.minimum(tl.arange(0, triton.next_power_of_2((OWN + LINE - 1) // LINE)) * LINE, OWN - 1)
        prefetch(kv_cache + early_slots[:, None] * WIDTH + kv_head * OWN + lines[None, :], PDL)
    await_inputs_alone(PDL)
    for split in range(first_split, last_split):
        span = spans + 4 * split
        token, row, end = tl.load(span).to(tl.int64), tl.load(span + SPAN_ROW), tl.load(span + SPAN_END)
        starts = queries + (token * HEADS + heads) * (SIZE + ROTARY)
        query = _load_tile(starts, real, SIZE, DTYPE)
        if ROTARY > 0:
            rotary_query = _load_tile(starts + SIZE, real, ROTARY, DTYPE)
        peak, mass = tl.full((BLOCK_H,), -float("inf"), tl.float32), tl.zeros((BLOCK_H,), tl.float32)
        mixed = tl.zeros(query.shape, tl.float32)
        for start in range(tl.load(span + SPAN_BEGIN), end, BLOCK_N):
            offsets = tl.arange(0, BLOCK_N)
            present = start + offsets < end
            if PAGE >= BLOCK_N:
                slots = cache_slots(page_table, table_stride, row, start, True, PAGE) + offsets
            else:
                slots = cache_slots(page_table, table_stride, row, start + offsets, present, PAGE)
            entries = kv_cache + slots * WIDTH + kv_head * 2 * SIZE
            keys = _load_tile(entries, present, SIZE, DTYPE)
            scores = dot(query, tl.trans(keys), None)
            if ROTARY > 0:
                scores = dot(rotary_query, tl.trans(_load_tile(entries + SIZE, present, ROTARY, DTYPE)), scores)
                values = keys
            else:
                values = _load_tile(entries + SIZE, present, SIZE, DTYPE)
            scores = tl.where(present[None, :], scores * scale, -float("inf"))
            peak, mass, mixed = _absorb_block(scores, values, peak, mass, mixed)
        places, columns = tl.cast(split, tl.int64) * HEADS + heads, tl.arange(0, mixed.shape[1])[None, :]
        mixed *= (1.0 / mass)[:, None]
        tl.store(partials + places[:, None] * SIZE + columns, mixed, real[:, None] & (columns < SIZE))
        tl.store(lse + places, peak + tl.log2(mass), real)


@triton.jit
def merge_splits(
    partials: tensor, lse: tensor, of_token: tensor, out: tensor, out_scales: tensor, HEADS: constexpr,
    SIZE: constexpr, BLOCK_H: constexpr, BLOCK_C: constexpr, BLOCK_S: constexpr, GROUP: constexpr,
    POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    """Merge a token's splits into `out`, or with none into its first split. Bound by latency."""
    let_pass(PDL)
    token, first = tl.program_id(0), tl.program_id(2) * BLOCK_C
    heads, columns = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), first + tl.arange(0, BLOCK_C)[None, :]
    begin, end = tl.load(of_token + token), tl.load(of_token + token + 1)
    await_inputs(PDL)
    if out is None:
        if end - begin < 2:
            return
    peak, mass = tl.full((BLOCK_H,), -1e30, tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    mixed = tl.zeros((BLOCK_H, BLOCK_C), tl.float32)
    for start in range(begin, end, BLOCK_S):
        # Unrolled, so that all these loads are in flight at once.
        for offset in tl.static_range(BLOCK_S):
            places, present = (start + offset) * HEADS + heads, (heads < HEADS) & (start + offset < end)
            score = tl.load(lse + places, present, -float("inf"))
            starts = partials + places.to(tl.int64)[:, None] * SIZE
            values = tl.load(starts + columns, present[:, None] & (columns < SIZE), 0.0)
            new_peak = tl.maximum(peak, score)
            decay, weight = tl.exp2(peak - new_peak), tl.exp2(score - new_peak)
            # Which product is fused is spelt out, so that every tile rounds alike.
            mixed = tl.fma(values.to(tl.float32), weight[:, None], mixed * decay[:, None])
            peak, mass = new_peak, mass * decay + weight
    mixed *= (1.0 / tl.where(mass == 0, 1.0, mass))[:, None]
    rows, target = (begin if out is None else token) * HEADS + heads, partials if out is None else out
    store_rows(mixed, target, out_scales, rows, heads < HEADS, first, SIZE - first, SIZE, GROUP, POWER_OF_TWO)


@triton.jit
def merge_many_splits(
    partials: tensor, lse: tensor, of_token: tensor, out: tensor, out_scales: tensor, HEADS: constexpr,
    SIZE: constexpr, BLOCK_C: constexpr, BLOCK_S: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr,
    PDL: constexpr,
) -> None:
    """As `merge_splits`, for a few tokens that are spread over the whole GPU. A program has one head."""
    let_pass(PDL)
    token, head, first = tl.program_id(0), tl.program_id(1), tl.program_id(2) * BLOCK_C
    columns = first + tl.arange(0, BLOCK_C)[None, :]
    begin, end = tl.load(of_token + token), tl.load(of_token + token + 1)
    await_inputs(PDL)
    if out is None:
        if end - begin < 2:
            return
    peak, mass, mixed = -1e30, 0.0, tl.zeros((1, BLOCK_C), tl.float32)
    for start in range(begin, end, BLOCK_S):
        kv_splits = start + tl.arange(0, BLOCK_S)[:, None]
        places, present = kv_splits * HEADS + head, kv_splits < end
        scores = tl.load(lse + places, present, -float("inf"))
        values = tl.load(partials + places.to(tl.int64) * SIZE + columns, present & (columns < SIZE), 0.0)
        new_peak = tl.maximum(peak, tl.max(scores))
        decay, weights = tl.exp2(peak - new_peak), tl.exp2(scores - new_peak)
        mixed = mixed * decay + tl.sum(values.to(tl.float32) * weights, 0, keep_dims=True)
        peak, mass = new_peak, mass * decay + tl.sum(weights)
    mixed *= 1.0 / tl.where(mass == 0, 1.0, mass)
    row, target = (begin if out is None else token) * HEADS + head + tl.arange(0, 1), partials if out is None else out
    store_rows(mixed, target, out_scales, row, row >= 0, first, SIZE - first, SIZE, GROUP, POWER_OF_TWO)


@triton.jit
def attend_tiles(
    queries: tensor, query_stride: tensor, query_head_stride: tensor, keys: tensor, values: tensor, key_stride: tensor,
    key_head_stride: tensor, rotary_queries: tensor, rotary_keys: tensor, tiles: tensor, carried: tensor,
    lse: tensor, out: tensor, out_scales: tensor, scale: tensor, mask: tensor, mask_stride: tensor,
    PER_KEY: constexpr, SIZE: constexpr, VALUE: constexpr, ROTARY: constexpr, TILE: constexpr, BLOCK_M: constexpr,
    BLOCK_N: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    """Causal prefill attention over one chunk; bound by arithmetic."""
    DTYPE: constexpr = queries.dtype.element_ty
    tile = tiles + 8 * (tl.program_id(0) // (TILE // BLOCK_M))
    first_row = tl.program_id(0) % (TILE // BLOCK_M) * BLOCK_M
    head, heads = tl.program_id(1), tl.num_programs(1)
    await_inputs(PDL)
    if first_row >= tl.load(tile + TILE_QUERIES):
        return
    rows = first_row + tl.arange(0, BLOCK_M)
    token, present = tl.load(tile) + rows, rows < tl.load(tile + TILE_QUERIES)
    lead, first_key = tl.load(tile + TILE_LEAD), tl.load(tile + TILE_FIRST_KEY)
    key_count, resumes = tl.load(tile + TILE_KEYS), tl.load(tile + TILE_RESUMES) != 0
    places = token.to(tl.int64) * heads + head
    query = _load_tile(queries + token.to(tl.int64) * query_stride + head * query_head_stride, present, SIZE, DTYPE)
    if ROTARY > 0:
        rotary_query = _load_tile(rotary_queries + places * ROTARY, present, ROTARY, DTYPE)
    peak = tl.load(lse + places, present & resumes, -1e30)
    mass = tl.full((BLOCK_M,), 1.0, tl.float32)  # under a peak of -1e30, the first visible key decays it to nothing
    mixed = _load_tile(carried + places * VALUE, present & resumes, VALUE, tl.float32)
    last_visible = tl.minimum(lead + rows, key_count - 1)
    for start in range(0, tl.minimum(lead + first_row + BLOCK_M, key_count), BLOCK_N):
        # Contexts are padded with zeros to whole tiles, so these loads need no mask.
        context = start + tl.arange(0, BLOCK_N)
        everywhere, stored = tl.full((BLOCK_N,), True, tl.int1), (first_key + context).to(tl.int64)
        entries = stored * key_stride + head // PER_KEY * key_head_stride
        scores = dot(query, tl.trans(_load_tile(keys + entries, everywhere, SIZE, DTYPE)), None)
        if ROTARY > 0:
            scores = dot(
                rotary_query, tl.trans(_load_tile(rotary_keys + stored * ROTARY, everywhere, ROTARY, DTYPE)), scores
            )
        scores = tl.where(context[None, :] <= last_visible[:, None], scores * scale, -float("inf"))
        if mask is not None:
            word, bit = mask_place((tl.load(tile + TILE_KEY_POSITION) + context)[None, :])
            words = tl.load(mask + token[:, None] * mask_stride + word, present[:, None], 0)
            scores = tl.where(words >> bit & 1 != 0, scores, -float("inf"))
        peak, mass, mixed = _absorb_block(
            scores, _load_tile(values + entries, everywhere, VALUE, DTYPE), peak, mass, mixed
        )
    mixed *= (1.0 / mass)[:, None]
    if tl.load(tile + TILE_ENDS) != 0:
        store_rows(mixed, out, out_scales, token, present, head * VALUE, VALUE, heads * VALUE, GROUP, POWER_OF_TWO)
    else:
        store_rows(mixed, carried, None, token, present, head * VALUE, VALUE, heads * VALUE, 0, False)
        tl.store(lse + places, peak + tl.log2(mass), present)
