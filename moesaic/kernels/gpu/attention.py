"""Attention: choosing kernels, and launching them."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu import absorbed, cache_io, flash
from moesaic.kernels.gpu.hopper import latents as hopper_latents
from moesaic.kernels.gpu.hopper import prefill as hopper_prefill
from moesaic.kernels.gpu.hopper.paged import (
    NARROW_HEADS,
    decode_fp8_mla,
    decode_gqa,
    decode_narrow_mla,
    decode_wide_mla,
)
from moesaic.kernels.gpu.pieces import LOG2_E, quant_options
from moesaic.kernels.gpu.rows import MANY_ROWS, GpuRowOps
from moesaic.kernels.operands import (
    PREFILL_TILE,
    Activations,
    ContextChunk,
    KvSplits,
    Norm,
    PrefillHeads,
    Quant,
    Rotary,
    SoftmaxState,
    Tokens,
    Weight,
)
from moesaic.kernels.reference.attention import AttentionOps

# From absorbed queries, the KV cache, tokens, splits and the softmax scale to [tokens, heads, rank].
MlaLibrary: TypeAlias = Callable[[Tensor, Tensor, Tokens, KvSplits, float], Tensor]

MERGE_PROGRAMS = 1024  # about as many as start at once
HELD_BYTES = 16 << 10  # of weights, in one warp's registers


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

    def _stores_whole_tokens(self, count: int) -> bool:
        """With this many tokens, one program for each fills the GPU, and more would only wait to be started."""
        return count > 4 * MANY_ROWS and not self.invariant

    def mla_store(
        self, parts: Tensor, query_norm: Norm | None, latent_norm: Norm, rotary: Rotary, tokens: Tokens,
        kv_cache: Tensor, quant: Quant | None,
    ) -> Activations | None:
        count, query = parts.shape[1], parts.shape[2] - kv_cache.shape[1]
        out = None if query_norm is None else self.empty_activations(count, query, quant)
        whole = self._stores_whole_tokens(count)
        self.launch(
            cache_io.mla_store, (count, 1 if whole else 2 if out is None else 3), parts,
            query_norm and query_norm.weight, *latent_norm, rotary.table, tokens.rows, tokens.positions,
            *_paging(tokens), kv_cache, *(out[:2] if out else (None, None)), count, PARTS=len(parts), QUERY=query,
            QUERY_BLOCK=power_of_two(query, quant.group if quant else 1), RANK=len(latent_norm.weight),
            PAGE=tokens.page_size, **_rotary_options(rotary), **quant_options(quant), WHOLE=whole,
            num_warps=2 if out is None or whole else 4,
        )
        return out

    def mla_absorb(
        self, query_parts: Tensor, kv_b_proj: Weight, rotary: Rotary, positions: Tensor, of_token: Tensor | None = None
    ) -> Tensor:
        (parts, count, heads, size), rank = query_parts.shape, kv_b_proj.data.shape[1]
        plain, out = size - rotary.table.shape[1], self._empty(count, heads, rank + rotary.table.shape[1])
        if (
            self.hopper
            and size == 192
            and (self.invariant or heads > 32 or heads * power_of_two(count) > 1024)  # or most SMs would be idle
            and query_parts.stride(1) % 8 == 0
            and hopper_latents.absorbs(kv_b_proj, heads, plain)
        ):
            hopper_latents.absorb(self.launch, query_parts, kv_b_proj, rotary, positions, of_token, out)
            return out
        # With an FP8 weight the two tiles round differently.
        tile = 16 if (count <= 32 and not self.invariant) or self.dtype == torch.float32 else 64
        block = min(
            power_of_two(rank, 16), 128 if tile > 16 else 64,
            128 if kv_b_proj.scale is None else kv_b_proj.format.block[1],
        )
        self.launch(
            absorbed.absorb_queries, (ceil_div(rank, block) + 1, ceil_div(count, tile), heads), query_parts,
            query_parts.stride(0) if parts > 1 else 0, query_parts.stride(1), kv_b_proj.data, kv_b_proj.scale,
            rotary.table, positions, of_token, out, count, PARTS=parts, PLAIN=plain,
            VALUE=len(kv_b_proj.data) // heads - plain, RANK=rank, SCALE_N=kv_b_proj.format.block[0],
            SCALE_K=kv_b_proj.format.block[1], BLOCK_T=tile, BLOCK_R=block, **_rotary_options(rotary),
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
        kv_cache: Tensor,
    ) -> Tensor:
        assert not rotary.interleaved  # in any family with GQA
        _, count, all_heads, size = parts.shape
        kv_heads = kv_cache.shape[1] // (2 * size)
        out = self._empty(count, all_heads - 2 * kv_heads, size)
        gains = (norms[0].weight, *norms[1]) if norms else (None, None, 0.0)
        block, turns = (4, ceil_div(all_heads, 4)) if self._stores_whole_tokens(count) else (8, 1)
        self.launch(
            cache_io.gqa_store, (count, ceil_div(all_heads, block * turns)), parts, bias, *gains, rotary.table,
            tokens.rows, tokens.positions, *_paging(tokens), kv_cache, out, count, PARTS=len(parts), HEADS=out.shape[1],
            KV_HEADS=kv_heads, SIZE=size, WIDTH=parts.stride(1), PAGE=tokens.page_size, DIM=rotary.table.shape[1],
            BLOCK_H=block, TURNS=turns, num_warps=1 if count > 256 and not self.invariant else 4,
        )
        return out

    def _hopper_decodes(self, head_size: int, kv_cache: Tensor, page_size: int) -> bool:
        """Of MLA."""
        return self.hopper and head_size == kv_cache.shape[1] == 576 and (page_size >= 64 or kv_cache.itemsize == 1)

    def _hopper_decodes_gqa(self, head_size: int, kv_cache: Tensor, page_size: int) -> bool:
        """In that kernel, which warp adds a token can depend on the other splits."""
        fits = head_size in (64, 128) and head_size != kv_cache.shape[1] and page_size >= 64
        return self.hopper and fits and not self.invariant

    def paged_workers(self, tokens: int, heads: int, head_size: int, kv_cache: Tensor, page_size: int) -> int:
        sms, is_mla = self.launch.gpu.sm_count, head_size == kv_cache.shape[1]
        kv_heads = 1 if is_mla else kv_cache.shape[1] // (2 * head_size)
        blocks = kv_heads * ceil_div(heads // kv_heads, 16)  # of one worker
        if self._hopper_decodes_gqa(head_size, kv_cache, page_size):
            return max(sms // blocks, 1)
        if self._hopper_decodes(head_size, kv_cache, page_size):
            return sms // ceil_div(heads, 64)
        return max((2 if is_mla else 3 if head_size >= 128 else 4) * sms // blocks, 1)

    def attend_paged(
        self, queries: Tensor, kv_cache: Tensor, tokens: Tokens, kv_splits: KvSplits, scale: float,
        kv_b_proj: Weight | None, out: Activations,
    ) -> None:
        count, heads, head_size = queries.shape
        size = head_size if kv_b_proj is None else kv_b_proj.data.shape[1]
        if self.mla_library is not None and kv_b_proj is not None and self.always_mla_library:
            self._project(
                self.mla_library(queries, kv_cache, tokens, kv_splits, scale), None, None, kv_b_proj, count, out
            )
            return
        partials = self._empty(len(kv_splits.spans), heads, size)
        lse = self._empty(len(kv_splits.spans), heads, dtype=torch.float32)
        if self._hopper_decodes_gqa(head_size, kv_cache, tokens.page_size):
            decode_gqa(self.launch, queries, kv_cache, tokens, kv_splits, partials, lse, scale * LOG2_E)
        elif size == 512 and self._hopper_decodes(head_size, kv_cache, tokens.page_size):
            in_bf16 = decode_wide_mla if heads > NARROW_HEADS else decode_narrow_mla
            decode = decode_fp8_mla if kv_cache.itemsize == 1 else in_bf16
            decode(self.launch, queries, kv_cache, tokens, kv_splits, partials, lse, scale * LOG2_E)
        else:
            kv_heads = kv_cache.shape[1] // (2 * size) if kv_b_proj is None else 1
            row_bytes = power_of_two(size) * self.dtype.itemsize
            self.launch(
                flash.attend_splits, (kv_heads * ceil_div(heads // kv_heads, 16), len(kv_splits.of_worker) - 1),
                queries, kv_cache, *_paging(tokens), kv_splits.spans, kv_splits.of_worker, partials, lse,
                scale * LOG2_E, HEADS=heads, KV_HEADS=kv_heads, SIZE=size, ROTARY=head_size - size,
                PAGE=tokens.page_size, BLOCK_H=16, BLOCK_N=min(max(32768 // row_bytes, 16), 64),
                num_stages=2 if kv_b_proj is None and size >= 128 else 3,  # so that `paged_workers` all fit at once
                IN_FP16=kv_cache.itemsize == 1 and self.dtype.itemsize == 2,  # which FP8 widens to the fastest
            )
        if kv_b_proj is None:
            self._merge(partials, lse, kv_splits, count, out)
        else:
            self._project(partials, lse, kv_splits, kv_b_proj, count, out)

    def _merge(self, partials: Tensor, lse: Tensor, kv_splits: KvSplits, count: int, out: Activations | None) -> None:
        """Few tokens have many splits each, and many have few. Either way a program reads its share in one go."""
        (_, heads, size), quant = partials.shape, out.quant if out else None
        results = out[:2] if out else (None, None)
        if self.invariant:  # a token has as many splits in any batch
            depth, block, columns, warps = (24, 1, 256, 1) if count <= 4 else (8, 2, 512, 4)
        elif count > 64:
            depth, block, columns, warps = 2, 8, 512, 4
        else:
            # A thread's instructions are the kernel's time, so tiles are small until they would be too many.
            depth, columns = 1 + ceil_div(len(kv_splits.of_worker) - 1, power_of_two(count)), 512
            block = power_of_two(ceil_div(power_of_two(count) * heads, MERGE_PROGRAMS))
            warps = min(max(block * power_of_two(size) // 256, 1), 4)
        if depth > 6 and not self.invariant:
            depth, columns = (64, 128 if quant else 64) if 1 < count <= 4 else (16, 128)
            columns = min(power_of_two(size), columns)
            self.launch(
                flash.merge_many_splits, (count, heads, ceil_div(size, columns)), partials, lse, kv_splits.of_token,
                *results, HEADS=heads, SIZE=size, BLOCK_C=columns, BLOCK_S=depth, **quant_options(quant), num_stages=1,
                num_warps=4 if depth == 64 and columns > 64 else 1, leaves_room=True,
            )
            return
        columns = min(power_of_two(size), columns)
        self.launch(
            flash.merge_splits, (count, ceil_div(heads, block), ceil_div(size, columns)), partials, lse,
            kv_splits.of_token, *results, HEADS=heads, SIZE=size, BLOCK_H=block, BLOCK_C=columns, BLOCK_S=depth,
            **quant_options(quant), num_stages=1, num_warps=warps, leaves_room=True,
        )

    def _project(
        self, latents: Tensor, lse: Tensor | None, kv_splits: KvSplits | None, kv_b_proj: Weight, count: int,
        out: Activations,
    ) -> None:
        """The latents are of splits, which are merged here, or else of tokens."""
        (_, heads, rank), of_token = latents.shape, None if kv_splits is None else kv_splits.of_token
        value = out.data.shape[1] // heads
        if (
            self.hopper
            and not self.invariant
            and kv_splits is not None
            and lse is not None
            and hopper_latents.projects_few(self.launch, kv_b_proj, heads, count, out)
        ):
            hopper_latents.project_few(self.launch, latents, lse, kv_splits, kv_b_proj, count, out)
            return
        if self.hopper and hopper_latents.projects(kv_b_proj, heads, out):
            hopper_latents.project(self.launch, latents, lse, kv_splits, kv_b_proj, count, out)
            return
        if kv_splits is not None and lse is not None:
            self._merge(latents, lse, kv_splits, count, None)
        block = out.quant.group if out.quant else min(power_of_two(value, 16), 64)
        tile = 16 if count <= 32 or self.dtype == torch.float32 else 64
        # Where the depth is cut decides how it rounds.
        step = (
            64
            if kv_b_proj.scale is None
            else min(128 if tile == 16 and not self.invariant else 64, kv_b_proj.format.block[1])
        )
        step, warps = min(power_of_two(rank, 16), step), 8 if block > 64 and tile == 16 else 4
        held = tile == 16 and not self.invariant and block * rank * kv_b_proj.data.itemsize <= warps * HELD_BYTES
        self.launch(
            absorbed.project_values, (ceil_div(value, block), ceil_div(count, tile), heads), latents, of_token,
            kv_b_proj.data, kv_b_proj.scale, out.data, out.scale, count, RANK=rank, VALUE=value,
            UP_ROWS=len(kv_b_proj.data) // heads, SCALE_N=kv_b_proj.format.block[0], SCALE_K=kv_b_proj.format.block[1],
            BLOCK_T=tile, BLOCK_V=block, BLOCK_R=step, **quant_options(out.quant),
            ROOMY=kv_splits is not None and kv_splits.roomy, HELD=held, num_warps=warps,
        )

    def gather_context(
        self, kv_cache: Tensor, tokens: Tokens, context: ContextChunk, columns: range, quant: Quant | None
    ) -> Activations:
        out = self.empty_activations(len(context.blocks) * PREFILL_TILE, len(columns), quant)
        block = min(power_of_two(len(columns), quant.group if quant else 1), 512)
        tile = 8 if context.used is None else 32  # in a graph most programs find nothing to do
        self.launch(
            cache_io.gather_context, (len(out.data) // tile, ceil_div(len(columns), block)), kv_cache, context.blocks,
            *_paging(tokens), out.data, out.scale, WIDTH=kv_cache.shape[1], FIRST=columns.start, COUNT=len(columns),
            PAGE=tokens.page_size, TILE=PREFILL_TILE, BLOCK_T=tile, BLOCK_C=block, **quant_options(quant),
        )
        return out

    def attend_prefill(
        self, heads: PrefillHeads, context: ContextChunk, scale: float, softmax_state: SoftmaxState, out: Activations
    ) -> None:
        if self.hopper and hopper_prefill.takes(heads, out):
            hopper_prefill.attend(self.launch, heads, context.tiles, scale * LOG2_E, softmax_state, out, self.claims)
            return
        (_, count, size), value = heads.queries.shape, heads.values.shape[2]
        rotary = 0 if heads.rotary_keys is None else heads.rotary_keys.shape[1]
        mask = heads.mask, None if heads.mask is None else heads.mask.stride(0)
        work = context.tiles, *softmax_state, out.data, out.scale, scale * LOG2_E, *mask
        row_bytes = (power_of_two(size) + power_of_two(value) + rotary) * self.dtype.itemsize
        block = 16 if self.dtype == torch.float32 else 64
        stages = min((self.launch.gpu.shared_memory - 8192) // (block * row_bytes) - 1, 3)
        self.launch(
            flash.attend_tiles, (len(context.tiles) * PREFILL_TILE // block, count), heads.queries,
            *heads.queries.stride()[:2], heads.keys, heads.values, *heads.keys.stride()[:2], heads.rotary_queries,
            heads.rotary_keys, *work, PER_KEY=count // heads.keys.shape[1], SIZE=size, VALUE=value, ROTARY=rotary,
            TILE=PREFILL_TILE, BLOCK_M=block, BLOCK_N=block, **quant_options(out.quant), num_stages=max(stages, 1),
            num_warps=8 if value > 128 else 4,
        )
