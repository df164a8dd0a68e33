"""The one forward pass, shared by every family and layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.arithmetic import round_up
from moesaic.attention.kv_cache import KvCache
from moesaic.config.layout import share
from moesaic.config.model import ModelSpec
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.kernels.operands import Activations, Norm, Routing, Tokens, Weight
from moesaic.kernels.reference import Kernels
from moesaic.models.layer import ForwardBatch, Layer
from moesaic.models.residual import Residual
from moesaic.moe.block import Moe
from moesaic.parallel.groups import Groups
from moesaic.parallel.overlap import Pausing
from moesaic.weights.store import WeightStore

VOCABULARY_UNIT = 16  # shards start on multiples of this, which keeps rows of logits aligned


class Observer(Protocol):
    """Watches one forward pass. What it launches becomes part of any CUDA graph that captures the pass."""

    def residual(self, stream: Tensor) -> None:
        """Before each half of each layer, and after the last."""

    def routing(self, routing: Routing) -> None: ...


class Mtp(NamedTuple):
    """The multi-token prediction layer; `models/mtp.py` runs it."""

    enorm: Norm
    hnorm: Norm
    eh_proj: Weight
    layer: Layer
    norm: Norm


@dataclass
class Decoder:
    spec: ModelSpec
    kernels: Kernels
    groups: Groups
    weights: WeightStore
    vocabulary: range  # this rank's share
    embedding: Tensor
    layers: list[Layer]
    norm: Norm
    lm_head: Weight
    expert_slots: int  # on this rank; the most in any layer
    expert_layout: ExpertLayout  # at start-up
    mtp: Mtp | None = None
    observer: Callable[[ForwardBatch], Observer] | None = None

    @property
    def all_layers(self) -> Sequence[Layer]:
        """With the MTP layer, if it runs."""
        return self.layers if self.mtp is None else [*self.layers, self.mtp.layer]

    @property
    def moe_blocks(self) -> dict[int, Moe]:
        """By layer."""
        return {layer.index: layer.mlp for layer in self.layers if isinstance(layer.mlp, Moe)}

    def forward(self, batch: ForwardBatch, token_table: Tensor, kv_cache: KvCache) -> Pausing[Tensor]:
        """Returns the group's final hidden states, which are right where `batch.read` says."""
        return (yield from self.run_layers(batch, self.embed(batch.attention.tokens, token_table), kv_cache))

    def embed(self, tokens: Tokens, token_table: Tensor) -> Tensor:
        """This rank's share of the tokens."""
        embedded = self.kernels.embed(
            token_table, tokens, self.embedding, self.vocabulary.start, self.spec.embedding_scale
        )
        return self.groups.attention.reduce_scatter(embedded).wait() if len(embedded) else embedded

    def residual(self, stream: Tensor) -> Residual:
        return Residual(self.kernels, self.groups.attention, stream, self.spec.residual_scale)

    def run_layers(self, batch: ForwardBatch, stream: Tensor, kv_cache: KvCache) -> Pausing[Tensor]:
        residual = self.residual(stream)
        if self.observer is not None:
            observer = self.observer(batch)
            residual.observe = observer.residual
            batch = batch._replace(moe=batch.moe._replace(observe=observer.routing))
        # One launch clears every layer's counters, and each layer's start on 16 bytes.
        counts = torch.zeros(len(self.layers), round_up(self.expert_slots, 4), dtype=torch.int32, device=stream.device)
        for layer, slot_counts in zip(self.layers, counts, strict=True):
            yield from layer.forward(residual, batch, kv_cache.layer(layer.index), slot_counts)
        return residual.output(self.norm)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary] in fp32, the same on every rank of the group."""
        group = self.groups.attention
        logits = self.kernels.linear(Activations(hidden), self.lm_head, torch.float32)
        if group.size > 1:
            widths = [len(share(self.spec.vocab_size, group.size, rank, VOCABULARY_UNIT)) for rank in range(group.size)]
            padded = functional.pad(logits, (0, widths[0] - logits.shape[1]))
            shards = group.all_gather(padded[None], "logits").wait()
            logits = torch.cat([shard[:, :width] for shard, width in zip(shards, widths, strict=True)], 1)
        return logits if self.spec.logit_scale == 1 else logits.mul_(self.spec.logit_scale)
