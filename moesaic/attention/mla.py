"""Multi-head latent attention. A KV slot holds the normed latent and then the rotary key, which all heads share."""

from dataclasses import dataclass

from torch import Tensor

from moesaic.attention.base import Attention, LayerKv, Projection
from moesaic.attention.kv_cache import KV, CacheSpec
from moesaic.attention.metadata import AttentionMetadata
from moesaic.config.model import MlaSpec
from moesaic.config.workspace import StepBounds, Workspace
from moesaic.kernels.operands import Activations, Norm, PrefillHeads, Quant, Weight


@dataclass(frozen=True)
class Mla(Attention):
    """Short runs attend in the latent space, with `kv_b_proj` absorbed. Long runs expand their context through it."""

    spec: MlaSpec
    qkv_a_proj: Weight  # q_a_proj, or q_proj where queries have no latent; then kv_a_proj_with_mqa
    q_a_layernorm: Norm | None
    q_b_proj: Weight | None
    kv_a_layernorm: Norm
    kv_b_proj: Weight  # for each head, the rows that make its key and then its value

    @property
    def input_quant(self) -> Quant | None:
        return self.qkv_a_proj.format.input_quant

    @property
    def query_size(self) -> int:
        return self.spec.kv_rank + self.spec.rope.dim

    def cache_specs(self) -> list[CacheSpec]:
        return [CacheSpec(KV, self.query_size, self.kv_dtype)]

    def workspace(self, step: StepBounds) -> Workspace:
        spec = self.spec
        queries_and_results = self.heads * (spec.nope_dim + 2 * spec.rope.dim + 2 * spec.v_dim)
        return self._workspace(step, queries_and_results, self.heads * (spec.nope_dim + spec.v_dim) + self.query_size)

    def store(self, x: Activations, metadata: AttentionMetadata, kv: LayerKv) -> Tensor:
        """The queries are [split-K parts, tokens, heads, size]."""
        latent_quant = None if self.q_b_proj is None else self.q_b_proj.format.input_quant
        return self._store(x, metadata, kv[KV], latent_quant)[0]

    def _store(
        self, x: Activations, metadata: AttentionMetadata, kv_cache: Tensor, latent_quant: Quant | None
    ) -> tuple[Tensor, Activations | None]:
        """Also returns the queries' latent, if they have one."""
        kernels = self.kernels

        def make_queries(rows: Activations, weight: Weight) -> Tensor:
            """Prefill attention cannot add up split-K parts."""
            return kernels.linear(rows, weight)[None] if metadata.chunks else kernels.linear_split_k(rows, weight)

        projected = (make_queries if self.q_b_proj is None else kernels.linear_split_k)(x, self.qkv_a_proj)
        latent = kernels.mla_store(
            projected, self.q_a_layernorm, self.kv_a_layernorm, self.rotary, metadata.tokens, kv_cache, latent_quant
        )
        if latent is not None and self.q_b_proj is not None:
            projected = make_queries(latent, self.q_b_proj)
        queries = projected[..., : self.heads * (self.spec.nope_dim + self.spec.rope.dim)]
        return queries.unflatten(2, (self.heads, -1)), latent

    def attend(self, queries: Tensor, metadata: AttentionMetadata, kv: LayerKv) -> Projection:
        results = self._results(metadata, self.spec.v_dim)
        if metadata.paged:
            self._attend_paged(queries, metadata, kv[KV], results)
        if metadata.chunks:
            self._prefill(queries[0], metadata, kv[KV], results)
        return Projection(results, self.o_proj)

    def _attend_paged(self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor, out: Activations) -> None:
        kernels, tokens, kv_splits = self.kernels, metadata.tokens, metadata.kv_splits
        paged = slice(metadata.paged)
        of_token = kv_splits.of_token if kv_splits.roomy else None
        absorbed = kernels.mla_absorb(queries[:, paged], self.kv_b_proj, self.rotary, tokens.positions[paged], of_token)
        kernels.attend_paged(absorbed, kv_cache, tokens, kv_splits, self.spec.softmax_scale, self.kv_b_proj, out)

    def _prefill(self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor, out: Activations) -> None:
        kernels, spec, tokens = self.kernels, self.spec, metadata.tokens
        rotary_queries = kernels.rotate(queries[..., spec.nope_dim :], self.rotary, tokens.positions)
        softmax_state = self._softmax_state(metadata, spec.v_dim)
        mask = None if metadata.topk_indices is None else metadata.topk_indices.mask
        latent_columns, rotary_columns = range(spec.kv_rank), range(spec.kv_rank, self.query_size)
        for chunk in metadata.chunks:
            latents = kernels.gather_context(kv_cache, tokens, chunk, latent_columns, self.kv_b_proj.format.input_quant)
            rotary_keys = kernels.gather_context(kv_cache, tokens, chunk, rotary_columns, None).data
            expanded = kernels.linear_leading(latents, self.kv_b_proj, chunk.used).unflatten(1, (self.heads, -1))
            keys, values = expanded.split([spec.nope_dim, spec.v_dim], dim=2)
            heads = PrefillHeads(queries[..., : spec.nope_dim], keys, values, rotary_queries, rotary_keys, mask)
            kernels.attend_prefill(heads, chunk, spec.softmax_scale, softmax_state, out)
            del expanded, keys, values, heads  # or two chunks would be in memory at once
