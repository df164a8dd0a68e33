"""The one forward pass, shared by every family and layout.

Attention sees all of its group's tokens and a share of the heads. Between attentions each rank keeps a share of the
tokens, so the feed-forward half gets distinct tokens on every rank of the job.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.arithmetic import round_up
from moesaic.attention.layers import Gqa, Mla
from moesaic.attention.metadata import AttentionMetadata
from moesaic.config.layout import share
from moesaic.config.model import ModelSpec
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.kernels.operands import Activations, Norm, PartialSum, Weight
from moesaic.kernels.reference import Kernels
from moesaic.moe.block import Mlp, Moe, MoeWork
from moesaic.parallel.groups import Groups
from moesaic.parallel.overlap import Pause, Pausing

VOCABULARY_UNIT = 16  # shards start on multiples of this, which keeps rows of logits aligned


class ForwardBatch(NamedTuple):
    """A group's tokens for one step, padded to a multiple of its ranks. An idle group has none."""

    attention: AttentionMetadata
    moe: MoeWork
    # As `moe.present`, for the tokens whose final state will be read. The last layer's experts feed nothing else,
    # so they skip the rest of a prompt.
    read: Tensor


class Layer(NamedTuple):
    attention_norm: Norm
    attention: Mla | Gqa
    mlp_norm: Norm
    mlp: Mlp | Moe


class Mtp(NamedTuple):
    """The multi-token prediction layer; `models/mtp.py` runs it."""

    token_norm: Norm
    state_norm: Norm
    join: Weight
    layer: Layer
    norm: Norm


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    kernels: Kernels
    groups: Groups
    vocabulary: range  # this rank's share
    embedding: Tensor
    layers: list[Layer]
    norm: Norm
    head: Weight
    expert_slots: int  # on this rank, in each MoE layer
    expert_layout: ExpertLayout  # of the experts, as they were loaded
    mtp: Mtp | None = None

    def forward(self, batch: ForwardBatch, token_table: Tensor, kv_cache: Tensor) -> Pausing[Tensor]:
        """Fills `kv_cache`, [layers, slots, width]. Returns the group's final states, right where `batch.read` says."""
        return (yield from self.run_layers(batch, self.embed(batch.attention, token_table), kv_cache))

    def embed(self, metadata: AttentionMetadata, token_table: Tensor) -> Tensor:
        """This rank's share of the tokens."""
        first_id, scale = self.vocabulary.start, self.spec.embedding_scale
        embedded = self.kernels.embed(token_table, metadata.tokens, self.embedding, first_id, scale)
        return self.groups.attention.reduce_scatter(embedded).wait() if len(embedded) else embedded

    def run_layers(self, batch: ForwardBatch, residual: Tensor, kv_cache: Tensor) -> Pausing[Tensor]:
        kernels, group, gain = self.kernels, self.groups.attention, self.spec.residual_scale
        metadata, busy = batch.attention, len(batch.attention.tokens.rows) > 0
        counts = torch.zeros(len(self.layers), round_up(self.expert_slots, 4), dtype=torch.int32, device=kernels.device)
        update: PartialSum | None = None
        for index, layer in enumerate(self.layers):
            if busy:
                queries = layer.attention.store(
                    self._attention_input(layer, residual, update), metadata, kv_cache[index]
                )
            if isinstance(layer.mlp, Moe):
                yield Pause.PROJECTED
            if busy:
                update = self._own_share(layer.attention.attend(queries, metadata, kv_cache[index]))
                del queries
            plain, x = kernels.fused_add_rms_norm(residual, update, gain, layer.mlp_norm, layer.mlp.gate_up.quant)
            if isinstance(layer.mlp, Moe):
                moe_work = batch.moe._replace(present=batch.read) if layer is self.layers[-1] else batch.moe
                update = yield from layer.mlp(plain, x, moe_work, counts[index, : self.expert_slots])
            else:
                update = layer.mlp(x)
        hidden, _ = kernels.fused_add_rms_norm(residual, update, gain, self.norm, None)
        return group.all_gather(hidden).wait() if busy else hidden

    def fill_cache(self, metadata: AttentionMetadata, residual: Tensor, kv_cache: Tensor) -> None:
        """Only the first layer's. That takes neither attention nor experts, and so no other DP group."""
        self.layers[0].attention.store(self._attention_input(self.layers[0], residual, None), metadata, kv_cache[0])

    def _attention_input(self, layer: Layer, residual: Tensor, update: PartialSum | None) -> Activations:
        group = self.groups.attention
        quant = layer.attention.input_quant if group.size == 1 else None
        plain, x = self.kernels.fused_add_rms_norm(
            residual, update, self.spec.residual_scale, layer.attention_norm, quant
        )
        return x if group.size == 1 else Activations(group.all_gather(plain).wait())

    def _own_share(self, partial: PartialSum) -> PartialSum:
        group = self.groups.attention
        if group.size == 1:
            return partial
        total = self.kernels.reduce(partial)
        if self.kernels.invariant:  # a reduction adds in an order that depends on where the token stands
            shares = [len(total) // group.size] * group.size
            return PartialSum(group.all_to_all(total, shares, shares).wait().unflatten(0, (group.size, -1)))
        return PartialSum(group.reduce_scatter(total).wait()[None])

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, vocabulary] in fp32, the same on every rank of the group."""
        group = self.groups.attention
        logits = self.kernels.linear(Activations(hidden), self.head, torch.float32)
        if group.size > 1:
            widths = [len(share(self.spec.vocab_size, group.size, rank, VOCABULARY_UNIT)) for rank in range(group.size)]
            padded = functional.pad(logits, (0, widths[0] - logits.shape[1]))
            shards = group.all_gather(padded[None], "logits").wait()
            logits = torch.cat([shard[:, :width] for shard, width in zip(shards, widths, strict=True)], 1)
        return logits if self.spec.logit_scale == 1 else logits.mul_(self.spec.logit_scale)
