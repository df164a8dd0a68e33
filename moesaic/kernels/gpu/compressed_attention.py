"""The general kernels for attention over a window and compressed entries. Hopper has `compressed_attention.cu`.

A token's heads share their keys, so a program takes one token and up to 64 heads. With few tokens, several programs
share each one's keys (split-KV). A second kernel merges their results, and readies them for the output projection.

Vectors are cut at EDGES into strips, of which the last is the rotary part. The others each have one FP8 scale.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels.gpu.entries import entry_slots, load_angles, load_strip, recent, strip_of_heads, turned
from moesaic.kernels.gpu.launcher import await_inputs, let_pass
from moesaic.kernels.gpu.pieces import LOG2_E, dot, store_rows

TO_BASE_2 = constexpr(LOG2_E)


@triton.jit
def _load_queries(
    queries: tensor, heads: tensor, eps: tensor, table: tensor, position: tensor, EDGES: constexpr, HEADS: constexpr,
    SIZE: constexpr, ROPE: constexpr, DTYPE: constexpr,
) -> list[tensor]:
    """Normed and rotated, by strip."""
    strips: tl.tuple = ()
    squares = tl.zeros(heads.shape, tl.float32)
    for n in tl.static_range(len(EDGES) - 1):
        places, inside = strip_of_heads(queries, heads, EDGES[n], EDGES[n + 1], HEADS, SIZE)
        values = tl.load(places, inside, 0.0).to(tl.float32)
        squares += tl.sum(values * values, 1)
        if n == len(EDGES) - 2:
            cos, sin = load_angles(table, position, values.shape[1], ROPE, ROPE)
            values = turned(values, cos, sin)
        strips = strips + (values,)
    return [(strip * tl.rsqrt(squares / SIZE + eps)[:, None]).to(DTYPE) for strip in strips]


@triton.jit(do_not_specialize=["table_stride", "chosen_stride", "most_chosen"])
def attend_compressed(
    queries: tensor, eps: tensor, scale: tensor, ring: tensor, fresh: tensor, rows: tensor, positions: tensor,
    page_table: tensor, table_stride: tensor, before: tensor, after: tensor, cache: tensor, chosen: tensor,
    chosen_stride: tensor, most_chosen: tensor, table: tensor, partials: tensor, lse: tensor, LENGTH: constexpr,
    SPAN: constexpr, TO_RUN_END: constexpr, RATIO: constexpr, PER_PAGE: constexpr, HEADS: constexpr, SIZE: constexpr,
    EXACT: constexpr, WIDTH: constexpr, ROPE: constexpr, EDGES: constexpr, DTYPE: constexpr, BLOCK_H: constexpr,
    BLOCK_N: constexpr, STRIDE: constexpr, PDL: constexpr,
) -> None:
    """`partials` is [tokens, splits, heads, size]. `lse` is in base 2, and minus infinity for a split with no key."""
    token, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(2), tl.num_programs(2)
    heads, part = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H), token * splits + split
    await_inputs(PDL)
    row, position = tl.load(rows + token), tl.load(positions + token)
    ahead = tl.load(after + token) if TO_RUN_END else 0
    # The keys are numbered from the window's end backwards, and then through the chosen entries.
    in_window, in_run = tl.minimum(position + ahead + 1, SPAN), tl.load(before + token) + ahead
    count = in_window + tl.minimum((position + 1) // RATIO, most_chosen)
    if split * BLOCK_N >= count:
        tl.store(lse + part * HEADS + heads, -float("inf"), heads < HEADS)
        return
    own = _load_queries(queries + token * (HEADS * SIZE), heads, eps, table, position, EDGES, HEADS, SIZE, ROPE, DTYPE)
    peak, total = tl.full((BLOCK_H,), -float("inf"), tl.float32), tl.zeros((BLOCK_H,), tl.float32)
    mixed = [tl.zeros(strip.shape, tl.float32) for strip in own]
    for first in range(split * BLOCK_N, count, splits * BLOCK_N):
        index = first + tl.arange(0, BLOCK_N)
        starts = recent(ring, fresh, row, token + ahead, position + ahead, in_run, index, LENGTH, WIDTH, STRIDE)
        if cache is not None:
            listed = (index >= in_window) & (index < count)
            numbers = tl.load(chosen + token * chosen_stride + (index - in_window), listed, 0)
            slots = entry_slots(page_table + row.to(tl.int64) * table_stride, numbers, listed, PER_PAGE)
            starts = tl.where(listed, cache + slots * WIDTH, starts)
        keys: tl.tuple = ()
        for n in tl.static_range(len(EDGES) - 1):
            keys = keys + (load_strip(starts, index < count, EDGES[n], EDGES[n + 1], SIZE, EXACT, DTYPE),)
        logits = tl.zeros((BLOCK_H, BLOCK_N), tl.float32)
        for n in tl.static_range(len(EDGES) - 1):
            logits = dot(own[n], tl.trans(keys[n]), logits)
        logits = tl.where((index < count)[None, :], logits * (scale * TO_BASE_2), -float("inf"))
        higher = tl.maximum(peak, tl.max(logits, 1))
        shares, kept = tl.exp2(logits - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * kept + tl.sum(shares, 1)
        added: tl.tuple = ()
        for n in tl.static_range(len(EDGES) - 1):
            added = added + (dot(shares.to(DTYPE), keys[n], mixed[n] * kept[:, None]),)
        mixed = added
    tl.store(lse + part * HEADS + heads, peak + tl.log2(total), heads < HEADS)
    partials += part * (HEADS * SIZE)
    for n in tl.static_range(len(EDGES) - 1):
        places, inside = strip_of_heads(partials, heads, EDGES[n], EDGES[n + 1], HEADS, SIZE)
        tl.store(places, mixed[n] * (1.0 / total)[:, None], inside)


@triton.jit
def merge_compressed(
    partials: tensor, lse: tensor, sinks: tensor, table: tensor, positions: tensor, out: tensor, scales: tensor,
    SPLITS: constexpr, HEADS: constexpr, PER_GROUP: constexpr, SIZE: constexpr, ROPE: constexpr, BLOCK_H: constexpr,
    BLOCK: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, PDL: constexpr,
) -> None:
    """`out` is [groups, tokens, PER_GROUP heads, size]. A sink is one more key, with a value of zeros."""
    let_pass(PDL)
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    lanes, present = tl.arange(0, BLOCK), heads < HEADS
    sink = tl.load(sinks + heads, present, 0.0)[:, None] * TO_BASE_2
    cos, sin = load_angles(table, tl.load(positions + token), BLOCK, SIZE, ROPE)
    await_inputs(PDL)
    peak, total, values = sink, tl.full(sink.shape, 1.0, tl.float32), tl.zeros((BLOCK_H, BLOCK), tl.float32)
    for split in tl.static_range(SPLITS):  # unrolled, so that all these loads are in flight at once
        parts = ((token * SPLITS + split) * HEADS + heads)[:, None]
        score = tl.load(lse + parts, present[:, None], -float("inf"))
        partial = tl.load(partials + parts * SIZE + lanes[None, :], present[:, None] & (lanes < SIZE)[None, :], 0.0)
        higher = tl.maximum(peak, score)
        kept, share = tl.exp2(peak - higher), tl.exp2(score - higher)
        values = values * kept + tl.where(score == -float("inf"), 0.0, partial.to(tl.float32) * share)
        peak, total = higher, total * kept + share
    values = turned(values * (1.0 / total), cos, -sin)
    targets = (heads // PER_GROUP * tl.num_programs(0) + token) * PER_GROUP + heads % PER_GROUP
    store_rows(values, out, scales, targets, present, 0, SIZE, SIZE, GROUP, POWER_OF_TWO)
