"""Grouped-query attention. A KV slot holds each KV head's key and then its value."""

from dataclasses import dataclass

from torch import Tensor

from moesaic.attention.base import Attention, LayerKv, Projection
from moesaic.attention.kv_cache import KV, CacheSpec
from moesaic.attention.metadata import AttentionMetadata
from moesaic.config.model import GqaSpec
from moesaic.config.workspace import StepBounds, Workspace
from moesaic.kernels.operands import Activations, Norm, PrefillHeads, Quant, QueryRotation, Weight


@dataclass(frozen=True)
class Gqa(Attention):
    spec: GqaSpec
    kv_heads: range
    qkv_proj: Weight
    qkv_bias: Tensor | None
    o_bias: Tensor | None  # on one rank of the group, since their outputs are added
    qk_norms: tuple[Norm, Norm] | None

    @property
    def input_quant(self) -> Quant | None:
        return self.qkv_proj.format.input_quant

    @property
    def query_size(self) -> int:
        return self.spec.head_dim

    @property
    def _kv_width(self) -> int:
        return 2 * len(self.kv_heads) * self.spec.head_dim

    def cache_specs(self) -> list[CacheSpec]:
        return [CacheSpec(KV, self._kv_width, self.kv_dtype, heads=self.kv_heads)]

    def workspace(self, step: StepBounds) -> Workspace:
        return self._workspace(step, 5 * self.heads * self.spec.head_dim, self._kv_width)

    def store(self, x: Activations, metadata: AttentionMetadata, kv: LayerKv) -> Tensor:
        """The queries are [tokens, heads, size]."""
        kernels, tokens, size, norms = self.kernels, metadata.tokens, self.spec.head_dim, self.qk_norms
        rotation = QueryRotation(self.heads, size, norms[0] if norms else None, self.rotary, tokens.positions)
        if self.qkv_bias is None and kernels.pays_to_rotate(self.qkv_proj, rotation):
            heads = kernels.linear_rotating(x, self.qkv_proj, rotation)
            kernels.gqa_store(heads[None, :, self.heads :], None, norms, self.rotary, tokens, kv[KV])
            return heads[:, : self.heads]
        projected = kernels.linear_split_k(x, self.qkv_proj).unflatten(2, (-1, size))
        return kernels.gqa_store(projected, self.qkv_bias, norms, self.rotary, tokens, kv[KV])

    def attend(self, queries: Tensor, metadata: AttentionMetadata, kv: LayerKv) -> Projection:
        kernels, tokens, kv_cache = self.kernels, metadata.tokens, kv[KV]
        size, scale = self.spec.head_dim, self.spec.softmax_scale
        results = self._results(metadata, size)
        softmax_state = self._softmax_state(metadata, size)
        if metadata.paged:
            paged = queries[: metadata.paged].contiguous()
            kernels.attend_paged(paged, kv_cache, tokens, metadata.kv_splits, scale, None, results)
        for chunk in metadata.chunks:
            entries = kernels.gather_context(kv_cache, tokens, chunk, range(self._kv_width), None).data
            keys, values = entries.unflatten(1, (-1, 2, size)).unbind(2)
            kernels.attend_prefill(PrefillHeads(queries, keys, values), chunk, scale, softmax_state, results)
        return Projection(results, self.o_proj, self.o_bias)
