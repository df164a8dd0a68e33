"""Attention: choosing kernels, and launching them."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from moesaic.kernels.gpu import absorbed, cache_io, flash
from moesaic.kernels.gpu.hopper import latents as hopper_latents
from moesaic.kernels.gpu.hopper.mla_wide import decode_wide_mla
from moesaic.kernels.gpu.launcher import ceil_div, power_of_two
from moesaic.kernels.gpu.pieces import LOG2_E, quant_options
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import (
    PREFILL_TILE,
    Carry,
    ContextPass,
    Norm,
    PrefillHeads,
    Quant,
    Rotary,
    Rows,
    Segments,
    Tokens,
    Weight,
)
from moesaic.kernels.reference.attention import AttentionOps

# From absorbed queries, the cache, tokens, segments and the softmax scale to [tokens, heads, rank].
MlaLibrary: TypeAlias = Callable[[Tensor, Tensor, Tokens, Segments, float], Tensor]


def _rotary_options(rotary: Rotary) -> dict[str, int]:
    return {"DIM": rotary.table.shape[1], "INTERLEAVED": rotary.interleaved}


def _paging(tokens: Tokens) -> tuple[Tensor, int]:
    return tokens.page_table, tokens.page_table.stride(0)


class GpuAttentionOps(GpuRowOps, AttentionOps):
    invariant: bool
    hopper: bool  # whether the kernels written for Hopper may run
    mla_library: MlaLibrary | None
    always_mla_library: bool  # without it the library gets only sparse attention, the one place where it is faster

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def mla_store(
        self, parts: Tensor, query_norm: Norm | None, latent_norm: Norm, rotary: Rotary, tokens: Tokens, cache: Tensor,
        quant: Quant | None,
    ) -> Rows | None:
        count, query = parts.shape[1], parts.shape[2] - cache.shape[1]
        out = None if query_norm is None else self.empty_rows(count, query, quant)
        self.launch(
            cache_io.mla_store, (count, 2 if out is None else 3), parts, query_norm and query_norm.weight, *latent_norm,
            rotary.table, tokens.rows, tokens.positions, *_paging(tokens), cache, *(out[:2] if out else (None, None)),
            count, PARTS=len(parts), QUERY=query, QUERY_BLOCK=power_of_two(query, quant.group if quant else 1),
            RANK=len(latent_norm.weight), PAGE=tokens.page_size, **_rotary_options(rotary), **quant_options(quant),
            num_warps=2 if out is None else 4,
        )
        return out

    def mla_absorb(
        self, query_parts: Tensor, up: Weight, rotary: Rotary, positions: Tensor, of_token: Tensor | None = None
    ) -> Tensor:
        (parts, count, heads, size), rank = query_parts.shape, up.data.shape[1]
        plain, out = size - rotary.table.shape[1], self._empty(count, heads, rank + rotary.table.shape[1])
        if self.hopper and size == 192 and query_parts.stride(1) % 8 == 0 and hopper_latents.takes(up, heads, plain):
            hopper_latents.absorb(self.launch, query_parts, up, rotary, positions, of_token, out)
            return out
        # With an FP8 weight the two tiles round differently.
        tile = 16 if (count <= 32 and not self.invariant) or self.dtype == torch.float32 else 64
        block = min(power_of_two(rank, 16), 128 if tile > 16 else 64, 128 if up.scale is None else up.block[1])
        self.launch(
            absorbed.absorb_queries, (ceil_div(rank, block) + 1, ceil_div(count, tile), heads), query_parts,
            query_parts.stride(0) if parts > 1 else 0, query_parts.stride(1), up.data, up.scale, rotary.table,
            positions, of_token, out, count, PARTS=parts, PLAIN=plain, VALUE=len(up.data) // heads - plain, RANK=rank,
            SCALE_N=up.block[0], SCALE_K=up.block[1], BLOCK_T=tile, BLOCK_R=block, **_rotary_options(rotary),
        )
        return out

    def rotate(self, heads: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
        out, count = self._empty(*heads.shape), heads.shape[1]
        block = min(power_of_two(count), 64)
        self.launch(
            cache_io.rotate, (len(heads), ceil_div(count, block)), heads, *heads.stride()[:2], rotary.table, positions,
            out, HEADS=count, BLOCK_H=block, **_rotary_options(rotary), num_warps=max(block // 16, 1),
        )
        return out

    def gqa_store(
        self, parts: Tensor, bias: Tensor | None, norms: tuple[Norm, Norm] | None, rotary: Rotary, tokens: Tokens,
        cache: Tensor,
    ) -> Tensor:
        _, count, all_heads, size = parts.shape
        kv_heads = cache.shape[1] // (2 * size)
        out = self._empty(count, all_heads - 2 * kv_heads, size)
        gains = (norms[0].weight, *norms[1]) if norms else (None, None, 0.0)
        self.launch(
            cache_io.gqa_store, (count, ceil_div(all_heads, 8)), parts, bias, *gains, rotary.table, tokens.rows,
            tokens.positions, *_paging(tokens), cache, out, count, PARTS=len(parts), HEADS=out.shape[1],
            KV_HEADS=kv_heads, SIZE=size, PAGE=tokens.page_size, BLOCK_H=8, **_rotary_options(rotary),
        )
        return out

    def _hopper_decodes(self, head_size: int, cache: Tensor, page_size: int) -> bool:
        return self.hopper and head_size == cache.shape[1] == 576 and page_size >= 64

    def paged_workers(self, tokens: int, heads: int, head_size: int, cache: Tensor, page_size: int) -> int:
        cores = self.launch.card.cores
        if self._hopper_decodes(head_size, cache, page_size):
            return cores // ceil_div(heads, 64)
        if head_size == cache.shape[1]:
            return max(2 * cores // ceil_div(heads, 16), 1)
        kv_heads = cache.shape[1] // (2 * head_size)
        return max(4 * cores // (kv_heads * ceil_div(heads // kv_heads, 16)), 1)

    def attend_paged(
        self, queries: Tensor, cache: Tensor, tokens: Tokens, segments: Segments, scale: float, up: Weight | None,
        out: Rows,
    ) -> None:
        count, heads, head_size = queries.shape
        size = head_size if up is None else up.data.shape[1]
        if self.mla_library is not None and up is not None and self.always_mla_library:
            self._project(self.mla_library(queries, cache, tokens, segments, scale), None, None, up, count, out)
            return
        partials = self._empty(len(segments.spans), heads, size)
        log_sums = self._empty(len(segments.spans), heads, dtype=torch.float32)
        if size == 512 and self._hopper_decodes(head_size, cache, tokens.page_size):
            from moesaic.kernels.gpu.hopper.mla_decode import decode_mla

            decode = decode_wide_mla if heads > 64 or cache.itemsize == 1 else decode_mla
            decode(self.launch, queries, cache, tokens, segments, partials, log_sums, scale * LOG2_E)
        else:
            kv_heads = cache.shape[1] // (2 * size) if up is None else 1
            row_bytes = power_of_two(size) * self.dtype.itemsize
            self.launch(
                flash.attend_segments, (kv_heads * ceil_div(heads // kv_heads, 16), len(segments.of_worker) - 1),
                queries, cache, *_paging(tokens), segments.spans, segments.of_worker, partials, log_sums,
                scale * LOG2_E, HEADS=heads, KV_HEADS=kv_heads, SIZE=size, ROTARY=head_size - size,
                PAGE=tokens.page_size, BLOCK_H=16, BLOCK_N=min(max(32768 // row_bytes, 16), 64), num_stages=3,
            )
        if up is None:
            self._merge(partials, log_sums, segments, count, out)
        else:
            self._project(partials, log_sums, segments, up, count, out)

    def _merge(self, partials: Tensor, log_sums: Tensor, segments: Segments, count: int, out: Rows | None) -> None:
        """Few tokens have many segments each, and many have few. Either way a program reads its share in one go."""
        (_, heads, size), quant = partials.shape, out.quant if out else None
        if count <= 4 and not self.invariant:
            columns = min(power_of_two(size), 128)
            self.launch(
                flash.merge_many_segments, (count, heads, ceil_div(size, columns)), partials, log_sums,
                segments.of_token, *(out[:2] if out else (None, None)), HEADS=heads, SIZE=size, BLOCK_C=columns,
                BLOCK_S=64, **quant_options(quant), num_stages=1,
            )
            return
        if self.invariant:  # a token has as many segments in any batch
            depth, block, columns, warps = (24, 1, 256, 1) if count <= 4 else (8, 2, 512, 4)
        else:
            depth, block, columns, warps = (6, 4, 512, 4) if count <= 32 else (2, 8, 512, 4)
        columns = min(power_of_two(size), columns)
        self.launch(
            flash.merge_segments, (count, ceil_div(heads, block), ceil_div(size, columns)), partials, log_sums,
            segments.of_token, *(out[:2] if out else (None, None)), HEADS=heads, SIZE=size, BLOCK_H=block,
            BLOCK_C=columns, BLOCK_S=depth, **quant_options(quant), num_stages=1, num_warps=warps,
        )

    def _project(
        self, latents: Tensor, log_sums: Tensor | None, segments: Segments | None, up: Weight, count: int, out: Rows
    ) -> None:
        """The latents are of segments, which are merged here, or else of tokens."""
        (_, heads, rank), of_token = latents.shape, None if segments is None else segments.of_token
        value = out.data.shape[1] // heads
        if self.hopper and hopper_latents.takes(up, heads, value) and (out.quant is None or out.quant.group == value):
            hopper_latents.project(self.launch, latents, log_sums, segments, up, count, out)
            return
        if segments is not None and log_sums is not None:
            self._merge(latents, log_sums, segments, count, None)
        block = out.quant.group if out.quant else min(power_of_two(value, 16), 64)
        tile = 16 if count <= 32 or self.dtype == torch.float32 else 64
        # Where the depth is cut decides how it rounds.
        step = 64 if up.scale is None else min(128 if tile == 16 and not self.invariant else 64, up.block[1])
        step = min(power_of_two(rank, 16), step)
        self.launch(
            absorbed.project_values, (ceil_div(value, block), ceil_div(count, tile), heads), latents, of_token, *up[:2],
            out.data, out.scale, count, RANK=rank, VALUE=value, UP_ROWS=len(up.data) // heads, SCALE_N=up.block[0],
            SCALE_K=up.block[1], BLOCK_T=tile, BLOCK_V=block, BLOCK_R=step, **quant_options(out.quant),
            ROOMY=segments is not None and segments.roomy, num_warps=8 if block > 64 and tile == 16 else 4,
        )

    def gather_context(
        self, cache: Tensor, tokens: Tokens, context: ContextPass, columns: range, quant: Quant | None
    ) -> Rows:
        out = self.empty_rows(len(context.blocks) * PREFILL_TILE, len(columns), quant)
        block = min(power_of_two(len(columns), quant.group if quant else 1), 512)
        self.launch(
            cache_io.gather_context, (len(out.data) // 8, ceil_div(len(columns), block)), cache, context.blocks,
            *_paging(tokens), out.data, out.scale, WIDTH=cache.shape[1], FIRST=columns.start, COUNT=len(columns),
            PAGE=tokens.page_size, TILE=PREFILL_TILE, BLOCK_T=8, BLOCK_C=block, **quant_options(quant),
        )
        return out

    def attend_prefill(self, heads: PrefillHeads, context: ContextPass, scale: float, carry: Carry, out: Rows) -> None:
        (_, count, size), value = heads.queries.shape, heads.values.shape[2]
        rotary = 0 if heads.rotary_keys is None else heads.rotary_keys.shape[1]
        mask = heads.mask, None if heads.mask is None else heads.mask.stride(0)
        work = context.tiles, *carry, out.data, out.scale, scale * LOG2_E, *mask
        whole_groups = out.quant is None or out.quant.group == value
        if self.hopper and size == value and size in (64, 128) and rotary in (0, 64) and whole_groups:
            from moesaic.kernels.gpu.hopper.prefill import attend_prefill

            attend_prefill(self.launch, heads, work, out.quant)
            return
        row_bytes = (power_of_two(size) + power_of_two(value) + rotary) * self.dtype.itemsize
        block = 16 if self.dtype == torch.float32 else 64
        stages = min((self.launch.card.shared_memory - 8192) // (block * row_bytes) - 1, 3)
        self.launch(
            flash.attend_tiles, (len(context.tiles) * PREFILL_TILE // block, count), heads.queries,
            *heads.queries.stride()[:2], heads.keys, heads.values, *heads.keys.stride()[:2], heads.rotary_queries,
            heads.rotary_keys, *work, PER_KEY=count // heads.keys.shape[1], SIZE=size, VALUE=value, ROTARY=rotary,
            TILE=PREFILL_TILE, BLOCK_M=block, BLOCK_N=block, **quant_options(out.quant), num_stages=max(stages, 1),
            num_warps=8 if value > 128 else 4,
        )
