"""DeepSeek's sparse attention: an indexer scores a token's whole context cheaply, and MLA attends to the best few.

A token's selection is a list of cache slots, which is a page table with pages of one. So paged MLA does the attending.
Early in a prompt it is cheaper to run dense prefill and mask the rest out, and there the selection is a row of bits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.attention.layers import Mla
from moesaic.attention.metadata import AttentionMetadata, TopKIndices
from moesaic.config.model import IndexerSpec, ModelSpec
from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant, Rotary, Tokens, Weight
from moesaic.kernels.reference import Kernels


def index_keys(model: ModelSpec, kv_cache: Tensor, dtype: torch.dtype) -> dict[int, Activations]:
    """The indexers' caches to go with `kv_cache`, [layers, slots, width], by layer.

    They are FP8, as DeepSeek's are, if that cache is, or if an FP8 checkpoint runs with bfloat16 activations.
    """
    if (spec := model.indexer) is None:
        return {}
    width = max(1 << (spec.head_dim - 1).bit_length(), 32)
    fp8 = kv_cache.itemsize == 1 or (model.fp8 is not None and dtype == torch.bfloat16)
    quant = Quant(width, model.fp8 is not None and model.fp8.power_of_two_scales) if fp8 else None
    own = (layer for layer in range(len(kv_cache)) if layer not in spec.shared_layers)
    return {layer: Activations.empty(kv_cache.shape[1], width, quant, dtype, kv_cache.device) for layer in own}


def _part(rows: Activations, which: slice) -> Activations:
    return Activations(rows.data[which], None if rows.scale is None else rows.scale[which], rows.quant)


@dataclass(frozen=True)
class Indexer:
    """Whole on each rank of a group, so that all of them make the same selection."""

    kernels: Kernels
    spec: IndexerSpec
    layer: int
    rotary: Rotary
    project: Weight  # the key, then each head's weight
    key_norm: Norm  # a layer norm
    key_bias: Tensor
    q_b_proj: Weight

    def store(
        self, x: Activations, query_latent: Activations, metadata: AttentionMetadata, topk_indices: TopKIndices
    ) -> None:
        """Caches every token's key, and leaves in `topk_indices` what `select` makes its queries from."""
        projected, keys = self.kernels.linear_split_k(x, self.project, torch.float32), topk_indices.keys[self.layer]
        weights = self.kernels.index_store(projected, self.key_norm, self.key_bias, self.rotary, metadata.tokens, keys)
        asking = slice(topk_indices.masked[-1].stop if topk_indices.masked else metadata.paged)
        topk_indices.asking = _part(query_latent, asking), weights[asking]

    def select(self, metadata: AttentionMetadata, topk_indices: TopKIndices) -> None:
        kernels, keys, top_k = self.kernels, topk_indices.keys[self.layer], self.spec.top_k
        assert topk_indices.asking is not None
        (latent, weights), positions = topk_indices.asking, metadata.tokens.positions
        if not len(weights):
            return
        parts = kernels.linear_split_k(latent, self.q_b_proj).unflatten(2, (self.spec.heads, -1))
        queries, weights = kernels.index_queries(parts, weights, self.rotary, positions[: len(weights)], keys)

        def scored(slab: slice) -> tuple[Tensor, Tokens]:
            tokens = metadata.tokens._replace(rows=metadata.tokens.rows[slab], positions=positions[slab])
            return kernels.index_scores(queries[slab], weights[slab], keys, tokens, top_k, topk_indices.columns), tokens

        topk_indices.slots = positions.new_empty(metadata.paged, top_k)
        for slab, kv_splits in topk_indices.slabs:
            kernels.select(*scored(slab), kv_splits, topk_indices.slots[slab])
        if topk_indices.masked:
            topk_indices.mask = positions.new_empty(len(positions), topk_indices.mask_words)
            for slab in topk_indices.masked:
                kernels.select_mask(*scored(slab), top_k, topk_indices.mask[slab])


@dataclass(frozen=True)
class SparseMla(Mla):
    indexer: Indexer | None  # None where the layer reuses the last selection

    @property
    def input_quant(self) -> Quant | None:
        return self.project.quant if self.indexer is None else None

    def store(self, x: Activations, metadata: AttentionMetadata, kv_cache: Tensor) -> Tensor:
        queries, query_latent = self._store(x, metadata, kv_cache)
        assert metadata.topk_indices is not None and query_latent is not None
        if self.indexer is not None:
            self.indexer.store(x, query_latent, metadata, metadata.topk_indices)
        return queries

    def attend(self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor) -> PartialSum:
        assert metadata.topk_indices is not None
        if self.indexer is not None:
            self.indexer.select(metadata, metadata.topk_indices)
        return super().attend(queries, metadata, kv_cache)

    def _attend_paged(
        self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor, results: Activations
    ) -> None:
        kernels, topk_indices = self.kernels, metadata.topk_indices
        assert topk_indices is not None and topk_indices.slots is not None
        for slab, kv_splits in topk_indices.slabs:
            positions = metadata.tokens.positions[slab]
            absorbed = kernels.mla_absorb(queries[:, slab], self.up, self.rotary, positions)
            kernels.attend_selected(
                absorbed,
                kv_cache,
                topk_indices.slots[slab],
                kv_splits,
                self.spec.softmax_scale,
                self.up,
                _part(results, slab),
            )
