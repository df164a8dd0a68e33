"""DeepSeek's sparse attention: an indexer scores a token's whole context cheaply, and MLA attends to the best few.

A token's selection is a list of cache slots, which is a page table with pages of one. So paged MLA does the attending.
Early in a prompt it is cheaper to run dense prefill and mask the rest out, and there the selection is a row of bits.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.attention.layers import Mla
from moesaic.attention.metadata import AttentionWork, Selection
from moesaic.config.model import IndexerSpec, ModelSpec
from moesaic.kernels.operands import Norm, Quant, Rotary, Rows, Sum, Tokens, Weight
from moesaic.kernels.reference import Kernels


def index_keys(model: ModelSpec, cache: Tensor, dtype: torch.dtype) -> dict[int, Rows]:
    """The indexers' caches to go with `cache`, [layers, slots, width], by layer.

    They are FP8, as DeepSeek's are, if that cache is, or if an FP8 checkpoint runs with bfloat16 activations.
    """
    if (spec := model.indexer) is None:
        return {}
    width = max(1 << (spec.head_dim - 1).bit_length(), 32)
    fp8 = cache.itemsize == 1 or (model.fp8 is not None and dtype == torch.bfloat16)
    quant = Quant(width, model.fp8 is not None and model.fp8.power_of_two_scales) if fp8 else None
    own = (layer for layer in range(len(cache)) if layer not in spec.shared_layers)
    return {layer: Rows.empty(cache.shape[1], width, quant, dtype, cache.device) for layer in own}


def _part(rows: Rows, which: slice) -> Rows:
    return Rows(rows.data[which], None if rows.scale is None else rows.scale[which], rows.quant)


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
    query_up: Weight

    def store(self, x: Rows, query_latent: Rows, work: AttentionWork, selection: Selection) -> None:
        """Caches every token's key, and leaves in `selection` what `select` makes its queries from."""
        projected, keys = self.kernels.linear_parts(x, self.project, torch.float32), selection.keys[self.layer]
        weights = self.kernels.index_store(projected, self.key_norm, self.key_bias, self.rotary, work.tokens, keys)
        asking = slice(selection.masked[-1].stop if selection.masked else work.paged)
        selection.asking = _part(query_latent, asking), weights[asking]

    def select(self, work: AttentionWork, selection: Selection) -> None:
        kernels, keys, top_k = self.kernels, selection.keys[self.layer], self.spec.top_k
        assert selection.asking is not None
        (latent, weights), positions = selection.asking, work.tokens.positions
        if not len(weights):
            return
        parts = kernels.linear_parts(latent, self.query_up).unflatten(2, (self.spec.heads, -1))
        queries, weights = kernels.index_queries(parts, weights, self.rotary, positions[: len(weights)], keys)

        def scored(slab: slice) -> tuple[Tensor, Tokens]:
            tokens = work.tokens._replace(rows=work.tokens.rows[slab], positions=positions[slab])
            return kernels.index_scores(queries[slab], weights[slab], keys, tokens, top_k, selection.columns), tokens

        selection.slots = positions.new_empty(work.paged, top_k)
        for slab, segments in selection.slabs:
            kernels.select(*scored(slab), segments, selection.slots[slab])
        if selection.masked:
            selection.mask = positions.new_empty(len(positions), selection.mask_words)
            for slab in selection.masked:
                kernels.select_mask(*scored(slab), top_k, selection.mask[slab])


@dataclass(frozen=True)
class SparseMla(Mla):
    indexer: Indexer | None  # None where the layer reuses the last selection

    @property
    def input_quant(self) -> Quant | None:
        return self.project.quant if self.indexer is None else None

    def store(self, x: Rows, work: AttentionWork, cache: Tensor) -> Tensor:
        queries, query_latent = self._store(x, work, cache)
        assert work.selection is not None and query_latent is not None
        if self.indexer is not None:
            self.indexer.store(x, query_latent, work, work.selection)
        return queries

    def attend(self, queries: Tensor, work: AttentionWork, cache: Tensor) -> Sum:
        assert work.selection is not None
        if self.indexer is not None:
            self.indexer.select(work, work.selection)
        return super().attend(queries, work, cache)

    def _attend_paged(self, queries: Tensor, work: AttentionWork, cache: Tensor, results: Rows) -> None:
        kernels, selection = self.kernels, work.selection
        assert selection is not None and selection.slots is not None
        for slab, segments in selection.slabs:
            positions = work.tokens.positions[slab]
            absorbed = kernels.mla_absorb(queries[:, slab], self.up, self.rotary, positions)
            kernels.attend_selected(
                absorbed, cache, selection.slots[slab], segments, self.spec.softmax_scale, self.up, _part(results, slab)
            )
