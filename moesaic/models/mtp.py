"""Multi-token prediction: one more layer, which guesses the token after next.

At position i it takes the model's final state there and the embedding of token i + 1, and predicts token i + 2. Given
its own final state instead, it goes on from there. The embedding and the head are the model's.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moesaic.attention.kv_cache import KvCache
from moesaic.attention.metadata import AttentionMetadata
from moesaic.kernels.operands import Activations, PartialSum, Tokens
from moesaic.models.decoder import Decoder
from moesaic.models.layer import ForwardBatch
from moesaic.parallel.overlap import Pausing


class Predictor:
    """`states` are always [the group's tokens, `Decoder.state_size`], after the final norm."""

    def __init__(self, model: Decoder, token_table: Tensor, kv_cache: KvCache) -> None:
        assert model.mtp is not None
        self._mtp, self._kv_cache = model.mtp, kv_cache
        mtp = model.mtp
        self.decoder = replace(model, layers=[mtp.layer], norm=mtp.norm, head_mixers=mtp.head_mixers, mtp=None)
        self._following = token_table[:, 1:]

    def forward(self, batch: ForwardBatch, states: Tensor) -> Pausing[Tensor]:
        return self.decoder.run_layers(batch, self._joined(batch.attention.tokens, states), self._kv_cache)

    def store(self, metadata: AttentionMetadata, states: Tensor) -> None:
        """Only fill the layer's KV cache. That takes neither attention nor experts, and so no other DP group."""
        layer, residual = self._mtp.layer, self.decoder.residual(self._joined(metadata.tokens, states))
        layer.store_only(residual, metadata, self._kv_cache.layer(layer.index))

    def _joined(self, tokens: Tokens, states: Tensor) -> Tensor:
        kernels, mtp, group = self.decoder.kernels, self._mtp, self.decoder.token_group
        hidden, streams = self.decoder.spec.hidden_size, self.decoder.spec.streams
        if streams:
            states = states[:, hidden:].unflatten(1, (streams.count, hidden))
        if not len(states):
            return states
        embedded, _ = kernels.fused_add_rms_norm(self.decoder.embed(tokens, self._following), None, 1, mtp.enorm, None)
        own = states.chunk(group.size)[group.rank]
        previous, _ = kernels.fused_add_rms_norm(own.flatten(0, -2), None, 1, mtp.hnorm, None)
        if streams:  # each is projected alone, and gets the same projected embedding
            of_token, of_streams = map(kernels.linear, map(Activations, (embedded, previous)), mtp.projections)
            return of_streams.view(own.shape) + of_token[:, None]
        # The V3 report writes the state first, but the released weights take the embedding first.
        joined = Activations(torch.cat([embedded, previous], 1))
        return kernels.reduce(PartialSum(kernels.linear_split_k(joined, mtp.projections[0])))
