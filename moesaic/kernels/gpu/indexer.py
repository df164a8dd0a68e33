"""Sparse attention: choosing kernels, and launching them."""

import torch
import triton.language as tl
from torch import Tensor

from moesaic.kernels.gpu import flash_mla_sparse, index_scores
from moesaic.kernels.gpu.attention import GpuAttentionOps, _paging, _rotary_options
from moesaic.kernels.gpu.launcher import ceil_div, power_of_two
from moesaic.kernels.gpu.pieces import LOG2_E
from moesaic.kernels.gpu.top_k import select_bits, select_slots
from moesaic.kernels.operands import Norm, Rotary, Rows, Segments, Tokens, Weight
from moesaic.kernels.reference.indexer import IndexerOps

# From these up FlashMLA is the faster. A choice may change only above a power of two, or the warm-up misses a kernel.
LIBRARY_HEADS, LIBRARY_TOKENS = 128, 65


def _top_k_options(top_k: int) -> dict[str, int]:
    columns = power_of_two(2 * top_k, 32)
    return {"TOP_K": top_k, "COLUMNS": columns, "num_warps": min(max(columns // 256, 1), 16)}


class GpuIndexerOps(GpuAttentionOps, IndexerOps):
    def _key_options(self, keys: Rows, rotary: Rotary) -> dict[str, object]:
        return {
            "WIDTH": keys.data.shape[1], "POWER_OF_TWO": bool(keys.quant and keys.quant.power_of_two),
            "DTYPE": tl.bfloat16 if self.dtype == torch.bfloat16 else tl.float32, **_rotary_options(rotary),
        }

    def index_store(
        self, parts: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, tokens: Tokens, keys: Rows
    ) -> Tensor:
        count, heads = parts.shape[1], parts.shape[2] - len(bias)
        weights = self._empty(count, heads, dtype=torch.float32)
        self.launch(
            index_scores.store_index_keys, (ceil_div(count, 16), 2), parts, *norm, bias, rotary.table, tokens.rows,
            tokens.positions, *_paging(tokens), *keys[:2], weights, count, PARTS=len(parts), HEADS=heads,
            SIZE=len(bias), PAGE=tokens.page_size, BLOCK_T=16, **self._key_options(keys, rotary), num_warps=8,
        )
        return weights

    def index_queries(
        self, parts: Tensor, weights: Tensor, rotary: Rotary, positions: Tensor, keys: Rows
    ) -> tuple[Tensor, Tensor]:
        _, count, heads, size = parts.shape
        queries, scaled = keys.data.new_empty(count, heads, keys.data.shape[1]), torch.empty_like(weights)
        block = 16 if count <= 32 and not self.invariant else min(power_of_two(heads, 16), 64)
        self.launch(
            index_scores.form_index_queries, (count, ceil_div(heads, block)), parts, weights, rotary.table, positions,
            queries, scaled, count * heads, PARTS=len(parts), HEADS=heads, SIZE=size, QUANTIZED=keys.quant is not None,
            BLOCK_H=block, **self._key_options(keys, rotary),
        )
        return queries, scaled

    def index_scores(
        self, queries: Tensor, weights: Tensor, keys: Rows, tokens: Tokens, top_k: int, longest: int
    ) -> Tensor:
        count, heads, width = queries.shape
        scores = self._empty(count, longest, dtype=torch.float32)
        if self.hopper and keys.quant is not None and width == 128 and heads in (32, 64) and tokens.page_size >= 64:
            from moesaic.kernels.gpu.hopper.index_scores import score_pages

            score_pages(self.launch, queries, weights, keys, tokens, top_k, scores)
            return scores
        lanes, block = (32, 32) if queries.itemsize == 4 else (128, 64)
        self.launch(
            index_scores.score_keys, (2 * self.launch.free_cores,), queries, weights, *keys[:2], tokens.rows,
            tokens.positions, *_paging(tokens), scores, longest, count, TOP_K=top_k, HEADS=heads, WIDTH=width,
            PAGE=tokens.page_size, TOGETHER=max(lanes // power_of_two(heads, 16), 1),
            BLOCK_T=index_scores.token_block(count), BLOCK_N=block, STAGES=5,
        )
        return scores

    def select(self, scores: Tensor, tokens: Tokens, segments: Segments, out: Tensor) -> None:
        self.launch(
            select_slots, (len(scores),), scores, torch.empty_like(scores, dtype=torch.int32), scores.stride(0),
            tokens.rows, tokens.positions, *_paging(tokens), segments.spans, segments.of_token, out,
            PAGE=tokens.page_size, **_top_k_options(out.shape[1]),
        )

    def select_mask(self, scores: Tensor, tokens: Tokens, top_k: int, out: Tensor) -> None:
        self.launch(
            select_bits, (len(scores),), scores, torch.empty_like(scores, dtype=torch.int32), scores.stride(0),
            tokens.positions, out, WORDS=out.shape[1], **_top_k_options(top_k),
        )

    def _hopper_gathers(self, head_size: int, cache: Tensor) -> bool:
        return self._hopper_decodes(head_size, cache, 64) and cache.dtype == torch.bfloat16

    def selected_cost(self, heads: int, sizes: tuple[int, int], cache: Tensor) -> float:
        # Heads are padded to a tile, and a general kernel has about half the speed of one written for Hopper.
        gathers = self._hopper_gathers(cache.shape[1], cache)
        tile, prefills = 64 if gathers else 16, self.hopper and sizes == (128, 128)
        return ceil_div(heads, tile) * tile / heads * (1 + prefills) / (1 + gathers)

    def selected_workers(self, tokens: int, heads: int, head_size: int, cache: Tensor) -> int:
        return self.paged_workers(tokens, heads, head_size, cache, 64 if self._hopper_gathers(head_size, cache) else 1)

    def attend_selected(
        self, queries: Tensor, cache: Tensor, slots: Tensor, segments: Segments, scale: float, up: Weight, out: Rows
    ) -> None:
        count, heads, head_size = queries.shape
        library_is_faster = heads >= LIBRARY_HEADS and count >= LIBRARY_TOKENS and not segments.roomy
        if self.mla_library is not None and (self.always_mla_library or library_is_faster):
            compiles = self.launch.only_compiles  # and then the slots are garbage
            mixed = queries if compiles else flash_mla_sparse.attend_slots(queries, cache, slots, scale)
            self._project(mixed[..., :512], None, None, up, count, out)
            return
        if up.data.shape[1] != 512 or not self._hopper_gathers(head_size, cache):
            # The general kernel reads its rows and lengths from the segments.
            self.attend_paged(queries, cache, Tokens(slots, slots, slots, 1), segments, scale, up, out)
            return
        from moesaic.kernels.gpu.hopper.mla_gather import attend_slots

        partials = self._empty(len(segments.spans), heads, 512)
        log_sums = self._empty(len(segments.spans), heads, dtype=torch.float32)
        attend_slots(self.launch, queries, cache, slots, segments, partials, log_sums, scale * LOG2_E)
        self._project(partials, log_sums, segments, up, count, out)
