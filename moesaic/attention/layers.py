"""MLA and GQA over the paged KV cache.

`store` projects normed tokens and caches them. `attend` then returns this rank's share of the output projection.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.attention.metadata import AttentionMetadata
from moesaic.config.model import GqaSpec, MlaSpec
from moesaic.kernels.operands import Activations, Norm, PartialSum, PrefillHeads, Quant, Rotary, SoftmaxState, Weight
from moesaic.kernels.reference import Kernels


@dataclass(frozen=True)
class _Attention:
    kernels: Kernels
    rotary: Rotary
    heads: int
    project: Weight  # every projection of the layer's input, merged
    output: Weight

    @property
    def input_quant(self) -> Quant | None:
        """The form in which `store` wants its tokens."""
        return self.project.quant

    def _results(self, metadata: AttentionMetadata, value_size: int) -> Activations:
        # A kernel that holds one head can quantise only groups that lie within it.
        quant = self.output.quant
        fused = quant if quant is not None and value_size % quant.group == 0 else None
        return self.kernels.empty_activations(len(metadata.tokens.rows), self.heads * value_size, fused)

    def _softmax_state(self, metadata: AttentionMetadata, value_size: int) -> SoftmaxState:
        shape, device = (len(metadata.tokens.rows) if metadata.carried else 1, self.heads), self.kernels.device
        values = torch.empty(*shape, value_size, dtype=self.kernels.dtype, device=device)
        return SoftmaxState(values, torch.empty(shape, dtype=torch.float32, device=device))


@dataclass(frozen=True)
class Mla(_Attention):
    """Short runs attend in the latent space, with `up` absorbed. Long runs expand their context through `up`."""

    spec: MlaSpec
    query_norm: Norm | None
    q_b_proj: Weight | None
    latent_norm: Norm
    up: Weight  # for each head, the rows that make its key and then its value

    def store(self, x: Activations, metadata: AttentionMetadata, kv_cache: Tensor) -> Tensor:
        """Returns the queries, as [parts, tokens, heads, size]."""
        return self._store(x, metadata, kv_cache)[0]

    def _store(
        self, x: Activations, metadata: AttentionMetadata, kv_cache: Tensor
    ) -> tuple[Tensor, Activations | None]:
        kernels, spec, tokens = self.kernels, self.spec, metadata.tokens

        def make_queries(rows: Activations, weight: Weight) -> Tensor:
            """Prefill attention cannot add up parts."""
            return kernels.linear(rows, weight)[None] if metadata.chunks else kernels.linear_split_k(rows, weight)

        projected = (make_queries if self.q_b_proj is None else kernels.linear_split_k)(x, self.project)
        quant = None if self.q_b_proj is None else self.q_b_proj.quant
        latent = kernels.mla_store(projected, self.query_norm, self.latent_norm, self.rotary, tokens, kv_cache, quant)
        if latent is not None and self.q_b_proj is not None:
            projected = make_queries(latent, self.q_b_proj)
        return projected[..., : self.heads * (spec.nope_dim + spec.rope.dim)].unflatten(2, (self.heads, -1)), latent

    def attend(self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor) -> PartialSum:
        results = self._results(metadata, self.spec.v_dim)
        if metadata.paged:
            self._attend_paged(queries, metadata, kv_cache, results)
        if metadata.chunks:
            self._prefill(queries[0], metadata, kv_cache, results)
        return PartialSum(self.kernels.linear_split_k(results, self.output))

    def _attend_paged(
        self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor, results: Activations
    ) -> None:
        kernels, tokens, kv_splits, paged = self.kernels, metadata.tokens, metadata.kv_splits, slice(metadata.paged)
        of_token = kv_splits.of_token if kv_splits.roomy else None
        absorbed = kernels.mla_absorb(queries[:, paged], self.up, self.rotary, tokens.positions[paged], of_token)
        kernels.attend_paged(absorbed, kv_cache, tokens, kv_splits, self.spec.softmax_scale, self.up, results)

    def _prefill(self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor, results: Activations) -> None:
        kernels, spec, tokens = self.kernels, self.spec, metadata.tokens
        rotary_queries = kernels.rotate(queries[..., spec.nope_dim :], self.rotary, tokens.positions)
        softmax_state, mask = (
            self._softmax_state(metadata, spec.v_dim),
            None if metadata.topk_indices is None else metadata.topk_indices.mask,
        )
        for context in metadata.chunks:
            latents = kernels.gather_context(kv_cache, tokens, context, range(spec.kv_rank), self.up.quant)
            rotary_keys = kernels.gather_context(
                kv_cache, tokens, context, range(spec.kv_rank, kv_cache.shape[1]), None
            ).data
            expanded = kernels.linear_leading(latents, self.up, context.used).unflatten(1, (self.heads, -1))
            keys, values = expanded.split([spec.nope_dim, spec.v_dim], dim=2)
            heads = PrefillHeads(queries[..., : spec.nope_dim], keys, values, rotary_queries, rotary_keys, mask)
            kernels.attend_prefill(heads, context, spec.softmax_scale, softmax_state, results)
            del expanded, keys, values, heads  # or two chunks would be in memory at once


@dataclass(frozen=True)
class Gqa(_Attention):
    spec: GqaSpec
    project_bias: Tensor | None
    output_bias: Tensor | None  # on one rank of the group, since their outputs are added
    norms: tuple[Norm, Norm] | None

    def store(self, x: Activations, metadata: AttentionMetadata, kv_cache: Tensor) -> Tensor:
        """Returns the queries, as [tokens, heads, size]."""
        projected = self.kernels.linear_split_k(x, self.project).unflatten(2, (-1, self.spec.head_dim))
        return self.kernels.gqa_store(projected, self.project_bias, self.norms, self.rotary, metadata.tokens, kv_cache)

    def attend(self, queries: Tensor, metadata: AttentionMetadata, kv_cache: Tensor) -> PartialSum:
        kernels, tokens, size, scale = self.kernels, metadata.tokens, self.spec.head_dim, self.spec.softmax_scale
        results, softmax_state = self._results(metadata, size), self._softmax_state(metadata, size)
        if metadata.paged:
            kernels.attend_paged(queries[: metadata.paged], kv_cache, tokens, metadata.kv_splits, scale, None, results)
        for context in metadata.chunks:
            entries = kernels.gather_context(kv_cache, tokens, context, range(kv_cache.shape[1]), None).data
            keys, values = entries.unflatten(1, (-1, 2, size)).unbind(2)
            kernels.attend_prefill(PrefillHeads(queries, keys, values), context, scale, softmax_state, results)
        bias = None if self.output_bias is None else self.output_bias.expand(len(queries), -1)
        return PartialSum(kernels.linear_split_k(results, self.output), plus=bias)
