"""What a layer asks of its attention."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from moesaic.attention.kv_cache import CacheSpec, RingSpec
from moesaic.attention.metadata import AttentionMetadata
from moesaic.config.workspace import StepBounds, Workspace
from moesaic.kernels.operands import MAX_FIXED_KV_SPLITS, Activations, Quant, Rotary, SoftmaxState, Weight
from moesaic.kernels.reference import Kernels

LayerKv: TypeAlias = Mapping[str, Tensor]  # see `KvCache.layer`


class Projection(NamedTuple):
    """An output projection that has yet to run, so that it can add straight to the residual stream."""

    x: Activations
    weight: Weight
    bias: Tensor | None = None


@dataclass(frozen=True)
class Attention(ABC):
    """This rank's heads of one layer. It is two calls, so that two-batch overlap can pause between them."""

    kernels: Kernels
    rotary: Rotary
    heads: int
    kv_dtype: torch.dtype
    o_proj: Weight

    @property
    @abstractmethod
    def input_quant(self) -> Quant | None:
        """The form in which `store` wants its tokens."""

    @property
    @abstractmethod
    def query_size(self) -> int:
        """Of one head's query as it meets the KV cache."""

    @abstractmethod
    def cache_specs(self) -> list[CacheSpec]: ...

    def ring_specs(self) -> list[RingSpec]:
        return []

    @abstractmethod
    def workspace(self, step: StepBounds) -> Workspace: ...

    @abstractmethod
    def store(self, x: Activations, metadata: AttentionMetadata, kv: LayerKv) -> Tensor:
        """Project the normed tokens and write them to the KV cache. Returns the queries."""

    def store_only(self, x: Activations, metadata: AttentionMetadata, kv: LayerKv) -> None:
        """For tokens that will not attend."""
        self.store(x, metadata, kv)

    @abstractmethod
    def attend(self, queries: Tensor, metadata: AttentionMetadata, kv: LayerKv) -> Projection:
        """What makes this rank's term of the output."""

    def _workspace(self, step: StepBounds, per_query_token: int, per_context_token: int) -> Workspace:
        """From the activations that prefill holds for each token of the step, and for each of a context chunk."""
        paged = 2 * step.paged_tokens
        if self.kernels.invariant:  # every KV split has a result, and a graph keeps room for the most there can be
            paged += (step.eager_output_tokens + step.graph_tokens) * MAX_FIXED_KV_SPLITS
        attending = max(paged * self.heads * self.query_size, step.context_chunk_tokens * per_context_token)
        return Workspace((step.tokens * per_query_token + attending) * self.kernels.dtype.itemsize)

    def _results(self, metadata: AttentionMetadata, value_size: int) -> Activations:
        # A kernel that holds one head can quantise only groups that lie within it.
        quant = self.o_proj.format.input_quant
        fused = quant if quant is not None and value_size % quant.group == 0 else None
        return self.kernels.empty_activations(len(metadata.tokens.rows), self.heads * value_size, fused)

    def _softmax_state(self, metadata: AttentionMetadata, value_size: int) -> SoftmaxState:
        tokens, device = len(metadata.tokens.rows) if metadata.carried else 1, self.kernels.device
        values = torch.empty(tokens, self.heads, value_size, dtype=self.kernels.dtype, device=device)
        return SoftmaxState(values, torch.empty(tokens, self.heads, dtype=torch.float32, device=device))
