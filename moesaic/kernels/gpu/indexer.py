"""Sparse attention: choosing kernels, and launching them."""

import torch
import triton.language as tl
from torch import Tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu import flash_mla_sparse, index_scores
from moesaic.kernels.gpu.attention import GpuAttentionOps, _paging, _rotary_options
from moesaic.kernels.gpu.hopper.paged import FEW_HEADS
from moesaic.kernels.gpu.hopper.prefill import PREFILL_SIZES
from moesaic.kernels.gpu.pieces import LOG2_E
from moesaic.kernels.gpu.top_k import select_bits, select_slots
from moesaic.kernels.operands import Activations, KvSplits, Norm, Rotary, Tokens, Weight
from moesaic.kernels.reference.indexer import IndexerOps

# From these up FlashMLA is the faster. A choice may change only above a power of two, or the warm-up misses a kernel.
LIBRARY_HEADS, LIBRARY_TOKENS = 128, 65


def _top_k_options(top_k: int) -> dict[str, int]:
    columns = power_of_two(2 * top_k, 32)
    return {"TOP_K": top_k, "COLUMNS": columns, "num_warps": min(max(columns // 256, 1), 16)}


class GpuIndexerOps(GpuAttentionOps, IndexerOps):
    def _key_options(self, keys: Activations, rotary: Rotary) -> dict[str, object]:
        return {
            "WIDTH": keys.data.shape[1], "POWER_OF_TWO": bool(keys.quant and keys.quant.power_of_two),
            "DTYPE": tl.bfloat16 if self.dtype == torch.bfloat16 else tl.float32, **_rotary_options(rotary),
        }

    def index_store(
        self, parts: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, tokens: Tokens, keys: Activations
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
        self, parts: Tensor, weights: Tensor, rotary: Rotary, positions: Tensor, keys: Activations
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
        self, queries: Tensor, weights: Tensor, keys: Activations, tokens: Tokens, top_k: int, longest: int
    ) -> Tensor:
        count, heads, width = queries.shape
        scores = self._empty(count, longest, dtype=torch.float32)
        if self.hopper and keys.quant is not None and width == 128 and heads in (32, 64) and tokens.page_size >= 64:
            from moesaic.kernels.gpu.hopper.index_scores import score_pages

            score_pages(self.launch, queries, weights, keys, tokens, top_k, scores)
            return scores
        lanes, block = (32, 32) if queries.itemsize == 4 else (128, 64)
        self.launch(
            index_scores.score_keys, (2 * self.launch.free_sms,), queries, weights, *keys[:2], tokens.rows,
            tokens.positions, *_paging(tokens), scores, longest, count, TOP_K=top_k, HEADS=heads, WIDTH=width,
            PAGE=tokens.page_size, TOGETHER=max(lanes // power_of_two(heads, 16), 1),
            BLOCK_T=index_scores.token_block(count), BLOCK_N=block, STAGES=5,
        )
        return scores

    def select(self, scores: Tensor, tokens: Tokens, kv_splits: KvSplits, out: Tensor) -> None:
        self.launch(
            select_slots, (len(scores),), scores, torch.empty_like(scores, dtype=torch.int32), scores.stride(0),
            tokens.rows, tokens.positions, *_paging(tokens), kv_splits.spans, kv_splits.of_token, out,
            PAGE=tokens.page_size, **_top_k_options(out.shape[1]),
        )

    def select_mask(self, scores: Tensor, tokens: Tokens, top_k: int, out: Tensor) -> None:
        self.launch(
            select_bits, (len(scores),), scores, torch.empty_like(scores, dtype=torch.int32), scores.stride(0),
            tokens.positions, out, WORDS=out.shape[1], **_top_k_options(top_k),
        )

    def _hopper_gathers(self, head_size: int, kv_cache: Tensor) -> bool:
        return self._hopper_decodes(head_size, kv_cache, 64) and kv_cache.dtype == torch.bfloat16

    def selected_cost(self, heads: int, sizes: tuple[int, int], kv_cache: Tensor) -> float:
        # Heads are padded to a tile, and a general kernel has about half the speed of one written for Hopper.
        gathers = self._hopper_decodes(kv_cache.shape[1], kv_cache, 64)
        tile = 64 if gathers and (heads > FEW_HEADS or kv_cache.itemsize > 1) else 16
        prefills = self.hopper and sizes in PREFILL_SIZES
        return ceil_div(heads, tile) * tile / heads * (1 + prefills) / (1 + gathers)

    def selected_workers(self, tokens: int, heads: int, head_size: int, kv_cache: Tensor) -> int:
        return self.paged_workers(
            tokens, heads, head_size, kv_cache, 64 if self._hopper_gathers(head_size, kv_cache) else 1
        )

    def attend_selected(
        self, queries: Tensor, kv_cache: Tensor, slots: Tensor, kv_splits: KvSplits, scale: float, kv_b_proj: Weight,
        out: Activations,
    ) -> None:
        count, heads, head_size = queries.shape
        library_is_faster = heads >= LIBRARY_HEADS and count >= LIBRARY_TOKENS and not kv_splits.roomy
        if self.mla_library is not None and (self.always_mla_library or library_is_faster):
            compiles = self.launch.only_compiles  # and then the slots are garbage
            mixed = queries if compiles else flash_mla_sparse.attend_slots(queries, kv_cache, slots, scale)
            self._project(mixed[..., :512], None, None, kv_b_proj, count, out)
            return
        if kv_b_proj.data.shape[1] != 512 or not self._hopper_gathers(head_size, kv_cache):
            # The general kernel reads its rows and lengths from the splits.
            self.attend_paged(queries, kv_cache, Tokens(slots, slots, slots, 1), kv_splits, scale, kv_b_proj, out)
            return
        from moesaic.kernels.gpu.hopper.mla_gather import attend_slots

        partials = self._empty(len(kv_splits.spans), heads, 512)
        lse = self._empty(len(kv_splits.spans), heads, dtype=torch.float32)
        attend_slots(self.launch, queries, kv_cache, slots, kv_splits, partials, lse, scale * LOG2_E)
        self._project(partials, lse, kv_splits, kv_b_proj, count, out)
