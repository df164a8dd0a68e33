"""DSpark: a few more layers, which draft a whole block of tokens in one pass.

The block is a request's newest token, and then a fixed "noise" token in every other place. In each stage it attends to
all of itself, and to a window of keys that are made from the model's own streams. A Markov head then biases each draft
by the token before it. The embedding and the LM head are the model's.
"""

from dataclasses import replace

import torch
from torch import Tensor

from moesaic.attention.kv_cache import KvCache
from moesaic.attention.metadata import AttentionMetadata
from moesaic.kernels.operands import Activations
from moesaic.models.decoder import Decoder
from moesaic.models.layer import ForwardBatch
from moesaic.parallel.overlap import Pausing


class BlockPredictor:
    def __init__(self, model: Decoder, token_table: Tensor, kv_cache: KvCache) -> None:
        assert model.dspark is not None and model.spec.dspark is not None
        self._own, self.spec = model.dspark, model.spec.dspark
        self._token_table, self._kv_cache = token_table, kv_cache
        own = self._own
        self.decoder = replace(model, layers=own.stages, norm=own.norm, head_mixers=own.head_mixers, dspark=None)

    def store(self, metadata: AttentionMetadata, states: Tensor) -> None:
        """Fill every stage's window from the model's final states; see `Decoder.state_size`."""
        kernels, tapped = self.decoder.kernels, states[:, self.decoder.spec.hidden_size :].contiguous()
        projected = kernels.linear(Activations(tapped), self._own.main_proj)
        _, x = kernels.fused_add_rms_norm(projected, None, 1, self._own.main_norm, None)
        for stage in self._own.stages:
            stage.attention.store_only(x, metadata, self._kv_cache.layer(stage.index))

    def forward(self, batch: ForwardBatch) -> Pausing[Tensor]:
        """Each run is a block, from its request's newest token on. Returns the group's final states."""
        tokens, step = batch.attention.tokens, batch.attention.runs
        assert step is not None
        newest = self._token_table[tokens.rows, tokens.positions - step.runs.before]
        block = torch.where(step.runs.before == 0, newest, self.spec.noise_token_id)
        places = torch.arange(len(block), dtype=block.dtype, device=block.device)
        # As a column, since a row's stride would change with the batch, and compile another kernel.
        embedded = self.decoder.embed(tokens._replace(rows=places, positions=torch.zeros_like(places)), block[:, None])
        return self.decoder.run_layers(batch, self.decoder.as_streams(embedded), self._kv_cache)

    def markov_bias(self, previous: Tensor) -> Tensor:
        """[tokens, vocabulary] in fp32, for the drafts that follow these tokens."""
        embedded = Activations(self._own.markov_w1.data[previous])
        return self.decoder.kernels.linear(embedded, self._own.markov_w2, torch.float32)
