"""A decoder layer, the same for every family and layout."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moesaic.attention.base import Attention, LayerKv
from moesaic.attention.metadata import AttentionMetadata
from moesaic.kernels.operands import ContextChunk, Norm
from moesaic.kernels.reference.streams import Mixer
from moesaic.models.residual import Residual
from moesaic.moe.block import Mlp, Moe, MoeMetadata
from moesaic.parallel.overlap import Pause, Pausing


class ForwardBatch(NamedTuple):
    """A DP group's tokens for one forward pass, padded to a multiple of its ranks."""

    attention: AttentionMetadata
    moe: MoeMetadata
    # The final layer's attention and experts feed nothing but the final states, so they skip most of a prompt.
    read: Tensor  # as `moe.present`, for the tokens whose final state will be read
    read_chunks: list[ContextChunk]  # as `attention.chunks`, for those tokens
    micro_batch: int = 0  # 1 for the second of a split step

    @property
    def has_tokens(self) -> bool:
        """An idle group has none, but still runs its experts for the others."""
        return self.attention.tokens.rows.shape[0] > 0


@dataclass(frozen=True)
class Layer:
    index: int
    is_final: bool
    input_layernorm: Norm
    attention: Attention
    post_attention_layernorm: Norm
    mlp: Mlp | Moe
    mixers: tuple[Mixer, ...] = ()  # with several residual streams, one for each of its norms

    def forward(self, residual: Residual, batch: ForwardBatch, kv: LayerKv, slot_counts: Tensor) -> Pausing[None]:
        attention, moe = batch.attention, batch.moe
        if self.is_final:
            attention, moe = attention._replace(chunks=batch.read_chunks), moe._replace(present=batch.read)
        if has_tokens := batch.has_tokens:
            queries = self.store(residual, attention, kv)
        if isinstance(self.mlp, Moe):
            yield Pause.PROJECTED
        if has_tokens:
            residual.add_projection(*self.attention.attend(queries, attention, kv))
            del queries
        plain, x = residual.mlp_input(self.post_attention_layernorm, self.mlp.input_quant)
        residual.add_mlp(
            (yield from self.mlp(plain, x, moe, slot_counts)) if isinstance(self.mlp, Moe) else self.mlp(x)
        )

    def store(self, residual: Residual, metadata: AttentionMetadata, kv: LayerKv) -> Tensor:
        """Write the tokens to the KV cache, and return their queries."""
        x = residual.attention_input(self.input_layernorm, self.attention.input_quant)
        return self.attention.store(x, metadata, kv)

    def store_only(self, residual: Residual, metadata: AttentionMetadata, kv: LayerKv) -> None:
        x = residual.attention_input(self.input_layernorm, self.attention.input_quant)
        self.attention.store_only(x, metadata, kv)
