"""MLA and GQA over the paged cache.

`store` projects normed tokens and caches them. `attend` then returns this rank's share of the output projection.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.attention.metadata import AttentionWork
from moesaic.config.model import GqaSpec, MlaSpec
from moesaic.kernels.operands import Carry, Norm, PrefillHeads, Quant, Rotary, Rows, Sum, Weight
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

    def _results(self, work: AttentionWork, value_size: int) -> Rows:
        # A kernel that holds one head can quantise only groups that lie within it.
        quant = self.output.quant
        fused = quant if quant is not None and value_size % quant.group == 0 else None
        return self.kernels.empty_rows(len(work.tokens.rows), self.heads * value_size, fused)

    def _carry(self, work: AttentionWork, value_size: int) -> Carry:
        shape, device = (len(work.tokens.rows) if work.carried else 1, self.heads), self.kernels.device
        values = torch.empty(*shape, value_size, dtype=self.kernels.dtype, device=device)
        return Carry(values, torch.empty(shape, dtype=torch.float32, device=device))


@dataclass(frozen=True)
class Mla(_Attention):
    """Short runs attend in the latent space, with `up` absorbed. Long runs expand their context through `up`."""

    spec: MlaSpec
    query_norm: Norm | None
    query_up: Weight | None
    latent_norm: Norm
    up: Weight  # for each head, the rows that make its key and then its value

    def store(self, x: Rows, work: AttentionWork, cache: Tensor) -> Tensor:
        """Returns the queries, as [parts, tokens, heads, size]."""
        return self._store(x, work, cache)[0]

    def _store(self, x: Rows, work: AttentionWork, cache: Tensor) -> tuple[Tensor, Rows | None]:
        kernels, spec, tokens = self.kernels, self.spec, work.tokens

        def make_queries(rows: Rows, weight: Weight) -> Tensor:
            """Prefill attention cannot add up parts."""
            return kernels.linear(rows, weight)[None] if work.passes else kernels.linear_parts(rows, weight)

        projected = (make_queries if self.query_up is None else kernels.linear_parts)(x, self.project)
        quant = None if self.query_up is None else self.query_up.quant
        latent = kernels.mla_store(projected, self.query_norm, self.latent_norm, self.rotary, tokens, cache, quant)
        if latent is not None and self.query_up is not None:
            projected = make_queries(latent, self.query_up)
        return projected[..., : self.heads * (spec.nope_dim + spec.rope.dim)].unflatten(2, (self.heads, -1)), latent

    def attend(self, queries: Tensor, work: AttentionWork, cache: Tensor) -> Sum:
        results = self._results(work, self.spec.v_dim)
        if work.paged:
            self._attend_paged(queries, work, cache, results)
        if work.passes:
            self._prefill(queries[0], work, cache, results)
        return Sum(self.kernels.linear_parts(results, self.output))

    def _attend_paged(self, queries: Tensor, work: AttentionWork, cache: Tensor, results: Rows) -> None:
        kernels, tokens, segments, paged = self.kernels, work.tokens, work.segments, slice(work.paged)
        of_token = segments.of_token if segments.roomy else None
        absorbed = kernels.mla_absorb(queries[:, paged], self.up, self.rotary, tokens.positions[paged], of_token)
        kernels.attend_paged(absorbed, cache, tokens, segments, self.spec.softmax_scale, self.up, results)

    def _prefill(self, queries: Tensor, work: AttentionWork, cache: Tensor, results: Rows) -> None:
        kernels, spec, tokens = self.kernels, self.spec, work.tokens
        rotary_queries = kernels.rotate(queries[..., spec.nope_dim :], self.rotary, tokens.positions)
        carry, mask = self._carry(work, spec.v_dim), None if work.selection is None else work.selection.mask
        for context in work.passes:
            latents = kernels.gather_context(cache, tokens, context, range(spec.kv_rank), self.up.quant)
            rotary_keys = kernels.gather_context(cache, tokens, context, range(spec.kv_rank, cache.shape[1]), None).data
            expanded = kernels.linear_leading(latents, self.up, context.used).unflatten(1, (self.heads, -1))
            keys, values = expanded.split([spec.nope_dim, spec.v_dim], dim=2)
            heads = PrefillHeads(queries[..., : spec.nope_dim], keys, values, rotary_queries, rotary_keys, mask)
            kernels.attend_prefill(heads, context, spec.softmax_scale, carry, results)
            del expanded, keys, values, heads  # or two passes would be in memory at once


@dataclass(frozen=True)
class Gqa(_Attention):
    spec: GqaSpec
    project_bias: Tensor | None
    output_bias: Tensor | None  # on one rank of the group, since their outputs are added
    norms: tuple[Norm, Norm] | None

    def store(self, x: Rows, work: AttentionWork, cache: Tensor) -> Tensor:
        """Returns the queries, as [tokens, heads, size]."""
        projected = self.kernels.linear_parts(x, self.project).unflatten(2, (-1, self.spec.head_dim))
        return self.kernels.gqa_store(projected, self.project_bias, self.norms, self.rotary, work.tokens, cache)

    def attend(self, queries: Tensor, work: AttentionWork, cache: Tensor) -> Sum:
        kernels, tokens, size, scale = self.kernels, work.tokens, self.spec.head_dim, self.spec.softmax_scale
        results, carry = self._results(work, size), self._carry(work, size)
        if work.paged:
            kernels.attend_paged(queries[: work.paged], cache, tokens, work.segments, scale, None, results)
        for context in work.passes:
            entries = kernels.gather_context(cache, tokens, context, range(cache.shape[1]), None).data
            keys, values = entries.unflatten(1, (-1, 2, size)).unbind(2)
            kernels.attend_prefill(PrefillHeads(queries, keys, values), context, scale, carry, results)
        bias = None if self.output_bias is None else self.output_bias.expand(len(queries), -1)
        return Sum(kernels.linear_parts(results, self.output), plus=bias)
