"""DeepSeek's sparse attention: an indexer scores a token's whole context cheaply, and MLA attends to the top k.

A token's top-k indices are a list of KV slots, which is a page table with pages of one. So paged MLA does the
attending. Early in a prompt it is cheaper to run dense prefill and mask the rest out, and there they are a row of bits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.arithmetic import power_of_two
from moesaic.attention.base import LayerKv, Projection
from moesaic.attention.kv_cache import KV, CacheSpec
from moesaic.attention.metadata import AttentionMetadata, TopKIndices
from moesaic.attention.mla import Mla
from moesaic.attention.slabs import SLAB_TOKENS, topk_bytes
from moesaic.config.model import IndexerSpec
from moesaic.config.workspace import StepBounds, Workspace
from moesaic.kernels.operands import FP8, Activations, Norm, Quant, Rotary, Tokens, Weight
from moesaic.kernels.reference import Kernels

INDEX_KEYS, INDEX_KEY_SCALES = "index keys", "index key scales"


def index_key_width(spec: IndexerSpec) -> int:
    """Keys are padded to a power of two."""
    return power_of_two(spec.head_dim, 32)


@dataclass(frozen=True)
class Indexer:
    """Whole on each rank of a group, so that all of them choose the same tokens."""

    kernels: Kernels
    spec: IndexerSpec
    rotary: Rotary
    key_quant: Quant | None  # of its cached keys
    wk_weights_proj: Weight  # the key, then each head's weight
    k_norm: Norm  # a LayerNorm
    k_bias: Tensor
    wq_b: Weight

    def cache_specs(self) -> list[CacheSpec]:
        width = index_key_width(self.spec)
        if self.key_quant is None:
            return [CacheSpec(INDEX_KEYS, width, self.kernels.dtype)]
        return [CacheSpec(INDEX_KEYS, width, FP8), CacheSpec(INDEX_KEY_SCALES, 1, torch.float32)]

    def store(self, x: Activations, query_latent: Activations, metadata: AttentionMetadata, kv: LayerKv) -> None:
        """Caches every token's key, and leaves in the metadata what `select` makes its queries from."""
        topk = _topk_indices(metadata)
        projected = self.kernels.linear_split_k(x, self.wk_weights_proj, torch.float32)
        keys = self._keys(kv)
        weights = self.kernels.index_store(projected, self.k_norm, self.k_bias, self.rotary, metadata.tokens, keys)
        asking = slice(topk.masked[-1].stop if topk.masked else metadata.paged)
        topk.asking = query_latent.part(asking), weights[asking]

    def select(self, metadata: AttentionMetadata, kv: LayerKv) -> None:
        kernels, keys, top_k = self.kernels, self._keys(kv), self.spec.top_k
        topk, positions = _topk_indices(metadata), metadata.tokens.positions
        assert topk.asking is not None
        latent, weights = topk.asking
        if not len(weights):
            return
        parts = kernels.linear_split_k(latent, self.wq_b).unflatten(2, (self.spec.heads, -1))
        queries, weights = kernels.index_queries(parts, weights, self.rotary, positions[: len(weights)], keys)

        def scored(slab: slice) -> tuple[Tensor, Tokens]:
            tokens = metadata.tokens._replace(rows=metadata.tokens.rows[slab], positions=positions[slab])
            return kernels.index_scores(queries[slab], weights[slab], keys, tokens, top_k, topk.columns), tokens

        topk.slots = positions.new_empty(metadata.paged, top_k)
        for slab, kv_splits in topk.slabs:
            kernels.select(*scored(slab), kv_splits, topk.slots[slab])
        if topk.masked:
            topk.mask = positions.new_empty(len(positions), topk.mask_words)
            for slab in topk.masked:
                kernels.select_mask(*scored(slab), top_k, topk.mask[slab])

    def _keys(self, kv: LayerKv) -> Activations:
        return Activations(kv[INDEX_KEYS], kv.get(INDEX_KEY_SCALES), self.key_quant)


def _topk_indices(metadata: AttentionMetadata) -> TopKIndices:
    assert metadata.topk_indices is not None
    return metadata.topk_indices


@dataclass(frozen=True)
class SparseMla(Mla):
    indexer: Indexer | None  # None where the layer reuses an earlier layer's top-k indices

    @property
    def input_quant(self) -> Quant | None:
        return super().input_quant if self.indexer is None else None

    def cache_specs(self) -> list[CacheSpec]:
        return super().cache_specs() + (self.indexer.cache_specs() if self.indexer else [])

    def workspace(self, step: StepBounds) -> Workspace:
        assert self.spec.indexer is not None
        dense = super().workspace(step._replace(paged_tokens=min(step.tokens, SLAB_TOKENS)))
        sizes = step.tokens, step.graph_tokens  # graphs keep their own
        return dense._replace(held=sum(topk_bytes(self.spec.indexer, size, step.context_length) for size in sizes))

    def store(self, x: Activations, metadata: AttentionMetadata, kv: LayerKv) -> Tensor:
        if self.indexer is None:
            return super().store(x, metadata, kv)
        assert self.q_b_proj is not None
        # Two GEMMs read the latent. If they want it in different forms, each quantises for itself.
        quant = self.q_b_proj.format.input_quant
        queries, latent = self._store(
            x, metadata, kv[KV], quant if quant == self.indexer.wq_b.format.input_quant else None
        )
        assert latent is not None
        self.indexer.store(x, latent, metadata, kv)
        return queries

    def attend(self, queries: Tensor, metadata: AttentionMetadata, kv: LayerKv) -> Projection:
        if self.indexer is not None:
            self.indexer.select(metadata, kv)
        return super().attend(queries, metadata, kv)

    def _attend_paged(self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor, out: Activations) -> None:
        kernels, topk, scale = self.kernels, _topk_indices(metadata), self.spec.softmax_scale
        assert topk.slots is not None
        for slab, kv_splits in topk.slabs:
            absorbed = kernels.mla_absorb(
                queries[:, slab], self.kv_b_proj, self.rotary, metadata.tokens.positions[slab]
            )
            kernels.attend_selected(
                absorbed, kv_cache, topk.slots[slab], kv_splits, scale, self.kv_b_proj, out.part(slab)
            )
