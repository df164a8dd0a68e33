"""Launching the kernels of compressed attention, and the general kernel for its indexer's scores."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div, power_of_two, round_up
from moesaic.kernels.gpu import entries as filling
from moesaic.kernels.gpu.compressed_attention import attend_compressed, merge_compressed
from moesaic.kernels.gpu.entries import entry_slots, load_strip, strip_of_heads
from moesaic.kernels.gpu.hopper import compressed as hopper
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.pieces import dot, quant_options
from moesaic.kernels.gpu.rows import MANY_ROWS, GpuRowOps
from moesaic.kernels.gpu.top_k import select_numbers
from moesaic.kernels.operands import Activations, Norm, Quant, Rotary, Tokens
from moesaic.kernels.reference.compressed import (
    ENTRY_QUANT,
    SCORED_TOKENS,
    SLAB_VALUES,
    CompressedOps,
    Compression,
    Entries,
    EntryFormat,
    Heads,
    Recent,
    RunTokens,
    Span,
)

SCORED_KEYS = 64  # at a time, by one program
MOST_SPLITS = 8  # of a token's keys


@triton.jit(do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["rows", "positions"])
def _score_entries(
    queries: tensor, weights: tensor, cache: tensor, rows: tensor, positions: tensor, page_table: tensor,
    table_stride: tensor, scores: tensor, stride: tensor, RATIO: constexpr, PER_PAGE: constexpr, TOP_K: constexpr,
    HEADS: constexpr, SIZE: constexpr, EXACT: constexpr, WIDTH: constexpr, EDGES: constexpr, BLOCK_N: constexpr,
    WEIGHTS_STRIDE: constexpr, PDL: constexpr,
) -> None:
    token, heads = tl.program_id(0).to(tl.int64), tl.arange(0, max(triton.next_power_of_2(HEADS), 16))
    queries += token * (HEADS * SIZE)
    await_inputs(PDL)
    finished = (tl.load(positions + token) + 1) // RATIO
    if finished > TOP_K:
        own: tl.tuple = ()
        for n in tl.static_range(len(EDGES) - 1):
            places, inside = strip_of_heads(queries, heads, EDGES[n], EDGES[n + 1], HEADS, SIZE)
            own = own + (tl.trans(tl.load(places, inside, 0.0)),)
        gains = tl.load(weights + token * WEIGHTS_STRIDE + heads, heads < HEADS, 0.0)[None, :]
        pages = page_table + tl.load(rows + token).to(tl.int64) * table_stride
        for first in range(tl.program_id(1) * BLOCK_N, finished, tl.num_programs(1) * BLOCK_N):
            numbers = first + tl.arange(0, BLOCK_N)
            present = numbers < finished
            starts = cache + entry_slots(pages, numbers, present, PER_PAGE) * WIDTH
            products = tl.zeros((BLOCK_N, heads.shape[0]), tl.float32)
            for n in tl.static_range(len(EDGES) - 1):
                keys = load_strip(starts, present, EDGES[n], EDGES[n + 1], SIZE, EXACT, own[n].dtype)
                products = dot(keys, own[n], products)
            tl.store(scores + token * stride + numbers, tl.sum(tl.maximum(products, 0.0) * gains, 1), present)


def _format_options(format: EntryFormat) -> dict[str, int]:
    return {"SIZE": format.size, "EXACT": format.exact, "WIDTH": format.width, "BLOCK": power_of_two(format.size, 16)}


def _strip_options(format: EntryFormat) -> dict[str, object]:
    rounded = format.size - format.exact
    edges = tuple(sorted({*range(0, rounded, ENTRY_QUANT.group), rounded, format.size}))
    return {"SIZE": format.size, "EXACT": format.exact, "WIDTH": format.width, "EDGES": edges}


def _ratio_options(entries: Entries | None, tokens: Tokens) -> dict[str, int]:
    ratio = 1 if entries is None else entries.ratio
    return {"RATIO": ratio, "PER_PAGE": tokens.page_size // ratio}


def _ring_options(recent: Recent) -> dict[str, int]:
    return {"LENGTH": recent.ring.shape[1], "STRIDE": recent.fresh.stride(0)}


def _ring_sizes(recents: Sequence[Recent]) -> tuple[tuple[int, ...], ...]:
    return tuple((*each.ring.shape[1:], each.fresh.stride(0)) for each in recents)


def _placed(tokens: Tokens) -> tuple[object, ...]:
    return tokens.rows, tokens.positions, tokens.page_table, tokens.page_table.stride(0)


class GpuCompressedOps(GpuRowOps, CompressedOps):
    hopper: bool

    def latent_and_key(
        self, parts: Tensor, norms: tuple[Norm, Norm], rotary: Rotary, positions: Tensor, format: EntryFormat,
        quant: Quant | None,
    ) -> tuple[Activations, Tensor]:
        count, rank = len(positions), len(norms[0].weight)
        latents = self.empty_activations(count, rank, quant)
        keys = parts.new_empty(count, format.width, dtype=format.dtype)
        self.launch(
            filling.latent_and_key, (count, 2), parts, count, *norms[0], *norms[1], rotary.table, positions,
            latents.data, latents.scale, keys, PARTS=len(parts), RANK=rank, ROPE=rotary.table.shape[1],
            **_format_options(format), **quant_options(quant), leaves_room=True,
        )
        return latents, keys

    def turn_queries(self, queries: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
        (count, heads, size), out = queries.shape, torch.empty_like(queries)
        block = 32 if count > MANY_ROWS else 8
        self.launch(
            filling.turn_queries, (count, ceil_div(heads, block)), queries, rotary.table, positions, out, HEADS=heads,
            SIZE=size, ROPE=rotary.table.shape[1], BLOCK_H=block, BLOCK=power_of_two(size),
        )
        return out

    def write_ring(self, recent: Recent, runs: RunTokens) -> None:
        self._write_rings([recent], runs)

    def _write_rings(self, recents: Sequence[Recent], runs: RunTokens) -> None:
        self.launch(
            filling.write_rings, (len(runs.after), len(recents)), *recents[0], *recents[-1], runs.tokens.rows,
            runs.tokens.positions, runs.after, RINGS=_ring_sizes(recents),
        )

    def compress(self, compressions: Sequence[Compression], runs: RunTokens, leads: Tensor, rotary: Rotary) -> None:
        recents, formats = [each.projected for each in compressions], [each.entries.format for each in compressions]
        own = [(*recent, bias, *norm, entries.cache) for recent, (bias, norm), entries in compressions]
        self.launch(
            filling.compress, (len(leads), len(own)), *own[0], *own[-1], leads, *_placed(runs.tokens), runs.before,
            runs.after, runs.shared, rotary.table, RINGS=_ring_sizes(recents), ROPE=rotary.table.shape[1],
            FORMATS=tuple((each.size, each.exact, each.width) for each in formats),
            **_ratio_options(compressions[0].entries, runs.tokens),
        )
        self._write_rings(recents, runs)

    def select_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, tokens: Tokens, columns: int, top_k: int
    ) -> Tensor:
        stride, lanes = round_up(columns, 16), power_of_two(2 * top_k, 32)
        chosen, step = tokens.rows.new_empty(len(queries), top_k), max(SLAB_VALUES // stride // 16 * 16, SCORED_TOKENS)
        for slab in (slice(first, first + step) for first in range(0, len(queries), step)):
            own = tokens._replace(rows=tokens.rows[slab], positions=tokens.positions[slab])
            scores = weights.new_empty(len(own.rows), stride)
            if self.hopper and hopper.scores(queries, weights, keys, tokens):
                hopper.score(self.launch, queries[slab], weights[slab], keys, own, top_k, scores)
            else:
                splits = min(ceil_div(4 * self.launch.free_sms, len(scores)), ceil_div(columns, SCORED_KEYS))
                self.launch(
                    _score_entries, (len(scores), splits), queries[slab], weights[slab], keys.cache, *_placed(own),
                    scores, stride, TOP_K=top_k, HEADS=queries.shape[1], BLOCK_N=SCORED_KEYS,
                    **_ratio_options(keys, tokens), **_strip_options(keys.format), WEIGHTS_STRIDE=weights.stride(0),
                )
            self.launch(
                select_numbers, (len(scores),), scores, torch.empty_like(scores, dtype=torch.int32), stride,
                own.positions, chosen[slab], RATIO=keys.ratio, TOP_K=top_k, COLUMNS=lanes,
                num_warps=min(max(lanes // 128, 1), 16),
            )
        return chosen[:, :columns]

    def attend_compressed(
        self, queries: Tensor, heads: Heads, window: Recent, span: Span, format: EntryFormat, runs: RunTokens,
        rotary: Rotary, entries: Entries | None, chosen: Tensor | None,
    ) -> Activations:
        count, all_heads, size = queries.shape
        fused = heads.quant if heads.quant is not None and size % heads.quant.group == 0 else None
        out = self.empty_activations(heads.groups * count, all_heads // heads.groups * size, fused)
        if entries is None or chosen is None or not chosen.shape[1]:
            entries = chosen = None
        if self.hopper and hopper.attends(format, rotary, out):
            hopper.attend(self.launch, queries, heads, window, span, runs, rotary, entries, chosen, out)
        else:
            self._attend(queries, heads, window, span, format, runs, rotary, entries, chosen, out)
        return out if fused == heads.quant else self.quantize(out.data, heads.quant)

    def _attend(
        self, queries: Tensor, heads: Heads, window: Recent, span: Span, format: EntryFormat, runs: RunTokens,
        rotary: Rotary, entries: Entries | None, chosen: Tensor | None, out: Activations,
    ) -> None:
        (count, all_heads, size), rope, fp32 = queries.shape, rotary.table.shape[1], queries.itemsize == 4
        block = 64 if self.hopper else 16  # of heads and of keys. Hopper's takes fewer instructions even when padded
        programs = power_of_two(count) * ceil_div(all_heads, block)
        splits = min(power_of_two(self.launch.gpu.sm_count // programs + 1, 2) // 2, MOST_SPLITS)
        partials = queries.new_empty(count, splits, all_heads, size)
        lse = queries.new_empty(count, splits, all_heads, dtype=torch.float32)
        listed = (None, 0, 0) if chosen is None else (chosen, chosen.stride(0), chosen.shape[1])
        # FP8 widens to fp16 in a quarter of the instructions that bfloat16 takes, and normed vectors are in its range.
        dtype = tl.float32 if fp32 else tl.float16 if format.dtype == torch.uint8 else tl.bfloat16
        self.launch(
            attend_compressed, (count, ceil_div(all_heads, block), splits), queries, heads.eps, size**-0.5, *window,
            *_placed(runs.tokens), runs.before, runs.after, entries and entries.cache, *listed, rotary.table, partials,
            lse, SPAN=span.positions, TO_RUN_END=span.to_run_end, HEADS=all_heads, ROPE=rope, DTYPE=dtype,
            BLOCK_H=block, BLOCK_N=block, **_ratio_options(entries, runs.tokens), **_ring_options(window),
            **_strip_options(format), num_warps=8, num_stages=1,
        )
        block = 2 if splits > 2 else 8
        self.launch(
            merge_compressed, (count, ceil_div(all_heads, block)), partials, lse, heads.sinks, rotary.table,
            runs.tokens.positions, out.data, out.scale, SPLITS=splits, HEADS=all_heads,
            PER_GROUP=all_heads // heads.groups, SIZE=size, ROPE=rope, BLOCK_H=block, BLOCK=power_of_two(size),
            **quant_options(out.quant),
        )
