"""Compressed attention and its indexer. A token's heads share their keys, so a program takes one token and many heads.

Prefill and decode run the same kernels, which are bound by gathering and unpacking the keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div, round_up
from moesaic.kernels.gpu import entries as filling
from moesaic.kernels.gpu.entries import entry_slots, load_entries, recent, turned
from moesaic.kernels.gpu.launcher import await_inputs, power_of_two
from moesaic.kernels.gpu.pieces import dot
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.gpu.top_k import select_numbers
from moesaic.kernels.operands import Norm, Rotary, Tokens
from moesaic.kernels.reference.compressed import (
    SLAB_VALUES,
    CompressedOps,
    Entries,
    EntryFormat,
    Pooling,
    Recent,
    RunTokens,
    Span,
)

SCORED_KEYS = 64  # at a time, by one program


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["rows", "positions"])
def _score_entries(
    queries: tensor, weights: tensor, cache: tensor, rows: tensor, positions: tensor, page_table: tensor,
    table_stride: tensor, scores: tensor, stride: tensor, RATIO: constexpr, PER_PAGE: constexpr, TOP_K: constexpr,
    HEADS: constexpr, SIZE: constexpr, EXACT: constexpr, WIDTH: constexpr, BLOCK: constexpr, BLOCK_N: constexpr,
    PDL: constexpr,
) -> None:
    token, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[:, None]
    heads = tl.arange(0, max(triton.next_power_of_2(HEADS), 16))[None, :]
    await_inputs(PDL)
    finished = (tl.load(positions + token) + 1) // RATIO
    if finished > TOP_K:
        own = tl.load(queries + (token * HEADS + heads) * SIZE + lanes, (heads < HEADS) & (lanes < SIZE), 0.0)
        gains = tl.load(weights + token * HEADS + heads, heads < HEADS, 0.0)
        pages = page_table + tl.load(rows + token).to(tl.int64) * table_stride
        for first in range(tl.program_id(1) * BLOCK_N, finished, tl.num_programs(1) * BLOCK_N):
            numbers = first + tl.arange(0, BLOCK_N)
            present = numbers < finished
            starts = cache + entry_slots(pages, numbers, present, PER_PAGE) * WIDTH
            products = dot(load_entries(starts, present, SIZE, EXACT, BLOCK).to(own.dtype), own, None)
            tl.store(scores + token * stride + numbers, tl.sum(tl.maximum(products, 0.0) * gains, 1), present)


@triton.jit
def _absorb(
    own: tensor, starts: tensor, present: tensor, peak: tensor, total: tensor, result: tensor, scale: tensor,
    SIZE: constexpr, EXACT: constexpr,
) -> tuple[tensor, tensor, tensor]:
    keys = load_entries(starts, present, SIZE, EXACT, own.shape[1]).to(own.dtype)
    logits = tl.where(present[None, :], dot(own, tl.trans(keys), None) * scale, -float("inf"))
    higher = tl.maximum(peak, tl.max(logits, 1))
    shares, kept = tl.exp(logits - higher[:, None]), tl.exp(peak - higher)
    return higher, total * kept + tl.sum(shares, 1), dot(shares.to(own.dtype), keys, result * kept[:, None])


@triton.jit(do_not_specialize=["table_stride", "chosen_stride", "most_chosen"])
def _attend_compressed(
    queries: tensor, sinks: tensor, scale: tensor, ring: tensor, fresh: tensor, rows: tensor, positions: tensor,
    page_table: tensor, table_stride: tensor, before: tensor, after: tensor, cache: tensor, chosen: tensor,
    chosen_stride: tensor, most_chosen: tensor, table: tensor, out: tensor, LENGTH: constexpr, SPAN: constexpr,
    TO_RUN_END: constexpr, RATIO: constexpr, PER_PAGE: constexpr, HEADS: constexpr, SIZE: constexpr, EXACT: constexpr,
    WIDTH: constexpr, ROPE: constexpr, BLOCK: constexpr, BLOCK_H: constexpr, BLOCK_N: constexpr, PDL: constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    lanes = tl.arange(0, BLOCK)[None, :]
    places, inside = (token * HEADS + heads[:, None]) * SIZE + lanes, (heads < HEADS)[:, None] & (lanes < SIZE)
    await_inputs(PDL)
    own, row, position = tl.load(queries + places, inside, 0.0), tl.load(rows + token), tl.load(positions + token)
    # The sink is a first key, with a value of zeros.
    peak, total = tl.load(sinks + heads, heads < HEADS, 0.0), tl.full((BLOCK_H,), 1.0, tl.float32)
    result = tl.zeros((BLOCK_H, BLOCK), tl.float32)
    ahead = tl.load(after + token) if TO_RUN_END else 0
    seen, in_run = tl.minimum(position + ahead + 1, SPAN), tl.load(before + token) + ahead
    for first in range(0, seen, BLOCK_N):
        back = first + tl.arange(0, BLOCK_N)
        starts = recent(ring, fresh, row, token + ahead, position + ahead, in_run, back, LENGTH, WIDTH)
        peak, total, result = _absorb(own, starts, back < seen, peak, total, result, scale, SIZE, EXACT)
    if cache is not None:
        count, pages = tl.minimum((position + 1) // RATIO, most_chosen), page_table + row.to(tl.int64) * table_stride
        for first in range(0, count, BLOCK_N):
            listed = first + tl.arange(0, BLOCK_N)
            numbers = tl.load(chosen + token * chosen_stride + listed, listed < count, 0)
            starts = cache + entry_slots(pages, numbers, listed < count, PER_PAGE) * WIDTH
            peak, total, result = _absorb(own, starts, listed < count, peak, total, result, scale, SIZE, EXACT)
    angles = table + position.to(tl.int64) * ROPE
    tl.store(out + places, turned(result / total[:, None], angles, -1, SIZE, ROPE), inside)


def _format_options(format: EntryFormat) -> dict[str, int]:
    return {"SIZE": format.size, "EXACT": format.exact, "WIDTH": format.width, "BLOCK": power_of_two(format.size, 16)}


def _ratio_options(entries: Entries | None, tokens: Tokens) -> dict[str, int]:
    ratio = 1 if entries is None else entries.ratio
    return {"RATIO": ratio, "PER_PAGE": tokens.page_size // ratio}


def _placed(tokens: Tokens) -> tuple[object, ...]:
    return tokens.rows, tokens.positions, tokens.page_table, tokens.page_table.stride(0)


class GpuCompressedOps(GpuRowOps, CompressedOps):
    def latent_and_key(
        self, parts: Tensor, norms: tuple[Norm, Norm], rotary: Rotary, positions: Tensor, format: EntryFormat
    ) -> tuple[Tensor, Tensor]:
        count, rank = len(positions), len(norms[0].weight)
        latents = parts.new_empty(count, rank, dtype=self.dtype)
        keys = parts.new_empty(count, format.width, dtype=format.dtype)
        self.launch(
            filling.latent_and_key, (count,), parts, parts.stride(0), *norms[0], *norms[1], rotary.table, positions,
            latents, keys, PARTS=len(parts), RANK=rank, ROPE=rotary.table.shape[1], **_format_options(format),
        )
        return latents, keys

    def turn_queries(self, queries: Tensor, eps: float | None, rotary: Rotary, positions: Tensor) -> Tensor:
        (count, heads, size), out = queries.shape, torch.empty_like(queries)
        self.launch(
            filling.turn_queries, (count, ceil_div(heads, 8)), queries, eps, rotary.table, positions, out, HEADS=heads,
            SIZE=size, ROPE=rotary.table.shape[1], BLOCK_H=8, BLOCK=power_of_two(size),
        )
        return out

    def write_ring(self, recent: Recent, runs: RunTokens) -> None:
        _, length, width = recent.ring.shape
        self.launch(
            filling.write_ring, (len(recent.fresh),), *recent, runs.tokens.rows, runs.tokens.positions, runs.after,
            LENGTH=length, WIDTH=width,
        )

    def compress(
        self, projected: Recent, runs: RunTokens, leads: Tensor, pooling: Pooling, rotary: Rotary, entries: Entries
    ) -> None:
        self.launch(
            filling.compress, (len(leads),), *projected, leads, *_placed(runs.tokens), runs.before, runs.after,
            runs.shared, pooling.position_bias, *pooling.norm, rotary.table, entries.cache,
            LENGTH=projected.ring.shape[1], HALVES=pooling.position_bias.shape[1] // entries.format.size,
            ROPE=rotary.table.shape[1], **_ratio_options(entries, runs.tokens), **_format_options(entries.format),
        )

    def select_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, tokens: Tokens, columns: int, top_k: int
    ) -> Tensor:
        stride, lanes = round_up(columns, 16), power_of_two(2 * top_k, 32)
        chosen, step = tokens.rows.new_empty(len(queries), top_k), max(SLAB_VALUES // stride // 16, 1) * 16
        for slab in (slice(first, first + step) for first in range(0, len(queries), step)):
            own = tokens._replace(rows=tokens.rows[slab], positions=tokens.positions[slab])
            scores = weights.new_empty(len(own.rows), stride)
            splits = min(ceil_div(4 * self.launch.free_sms, len(scores)), ceil_div(columns, SCORED_KEYS))
            self.launch(
                _score_entries, (len(scores), splits), queries[slab], weights[slab], keys.cache, *_placed(own), scores,
                stride, TOP_K=top_k, HEADS=queries.shape[1], BLOCK_N=SCORED_KEYS, **_ratio_options(keys, tokens),
                **_format_options(keys.format),
            )
            self.launch(
                select_numbers, (len(scores),), scores, torch.empty_like(scores, dtype=torch.int32), stride,
                own.positions, chosen[slab], RATIO=keys.ratio, TOP_K=top_k, COLUMNS=lanes,
                num_warps=min(max(lanes // 256, 1), 16),
            )
        return chosen[:, :columns]

    def attend_compressed(
        self, queries: Tensor, sinks: Tensor, window: Recent, span: Span, format: EntryFormat, runs: RunTokens,
        rotary: Rotary, entries: Entries | None, chosen: Tensor | None,
    ) -> Tensor:
        (count, heads, size), out, narrow = queries.shape, torch.empty_like(queries), queries.itemsize == 4
        block_h = 16 if narrow or heads <= 16 else 32
        listed: tuple[object, ...] = (None, None, 0, 0)
        if entries is not None and chosen is not None and chosen.shape[1]:
            listed = entries.cache, chosen, chosen.stride(0), chosen.shape[1]
        self.launch(
            _attend_compressed, (count, ceil_div(heads, block_h)), queries, sinks, size**-0.5, *window,
            *_placed(runs.tokens), runs.before, runs.after, *listed, rotary.table, out, LENGTH=window.ring.shape[1],
            SPAN=span.positions, TO_RUN_END=span.to_run_end, HEADS=heads, ROPE=rotary.table.shape[1], BLOCK_H=block_h,
            BLOCK_N=16 if narrow else 32, **_ratio_options(entries, runs.tokens), **_format_options(format),
            num_warps=8, num_stages=1,
        )
        return out
