"""Multi-token prediction: one more layer, which guesses the token after next.

At position i it takes the model's final state there and the embedding of token i + 1, and predicts token i + 2. Given
its own final state instead, it goes on from there. The embedding and the head are the model's.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moesaic.attention.metadata import AttentionMetadata
from moesaic.kernels.operands import Activations, PartialSum
from moesaic.models.decoder import Decoder, ForwardBatch
from moesaic.parallel.overlap import Pausing


class Predictor:
    """`states` are always [the group's tokens, hidden size], after the final norm."""

    def __init__(self, model: Decoder, token_table: Tensor, kv_cache: Tensor) -> None:
        assert model.mtp is not None
        self._mtp = model.mtp
        self._decoder = replace(model, layers=[model.mtp.layer], norm=model.mtp.norm)
        self._following = token_table[:, 1:]
        self._cache = kv_cache[len(model.layers) :]

    def forward(self, batch: ForwardBatch, states: Tensor) -> Pausing[Tensor]:
        return self._decoder.run_layers(batch, self._residual(batch.attention, states), self._cache)

    def store(self, metadata: AttentionMetadata, states: Tensor) -> None:
        self._decoder.fill_cache(metadata, self._residual(metadata, states), self._cache)

    def _residual(self, metadata: AttentionMetadata, states: Tensor) -> Tensor:
        kernels, mtp, group = self._decoder.kernels, self._mtp, self._decoder.groups.attention
        if not len(states):
            return states
        embedded, _ = kernels.fused_add_rms_norm(
            self._decoder.embed(metadata, self._following), None, 1, mtp.token_norm, None
        )
        previous, _ = kernels.fused_add_rms_norm(states.chunk(group.size)[group.rank], None, 1, mtp.state_norm, None)
        # The V3 report writes the state first, but the released weights take the embedding first.
        return kernels.reduce(
            PartialSum(kernels.linear_split_k(Activations(torch.cat([embedded, previous], 1)), mtp.join))
        )
