"""The one forward pass, shared by every family and layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.arithmetic import round_up
from moesaic.attention.kv_cache import KvCache
from moesaic.config.layout import share
from moesaic.config.model import ModelSpec
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.kernels.operands import Activations, Norm, Routing, SamplingMetadata, Tokens, Weight
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.streams import Mixer
from moesaic.models.layer import ForwardBatch, Layer
from moesaic.models.residual import FusedAllReduces, ReplicatedResidual, Residual, SymmetricResidual
from moesaic.models.streams import ReplicatedStreamResidual, StreamResidual
from moesaic.moe.block import Moe
from moesaic.parallel.groups import Group, Groups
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
    projections: tuple[Weight, ...]  # `eh_proj`, or with several residual streams `e_proj` and `h_proj`
    layer: Layer
    norm: Norm
    head_mixers: tuple[Mixer, ...]


class Dspark(NamedTuple):
    """`models/dspark.py` runs it."""

    main_proj: Weight
    main_norm: Norm
    stages: list[Layer]
    norm: Norm
    head_mixers: tuple[Mixer, ...]
    markov_w1: Weight
    markov_w2: Weight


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
    plain_tp: bool  # see `Job`
    mtp: Mtp | None = None
    dspark: Dspark | None = None
    head_mixers: tuple[Mixer, ...] = ()  # with several residual streams, the one before the final norm
    all_reduces: FusedAllReduces = field(default_factory=dict)
    observer: Callable[[ForwardBatch], Observer] | None = None
    routes_every_token: bool = False  # in the final layer too

    @property
    def all_layers(self) -> Sequence[Layer]:
        """With the MTP layer or DSpark's stages, if they run."""
        if self.dspark is not None:
            return [*self.layers, *self.dspark.stages]
        return self.layers if self.mtp is None else [*self.layers, self.mtp.layer]

    @property
    def drafts(self) -> bool:
        return self.mtp is not None or self.dspark is not None

    @property
    def finishes_every_token(self) -> bool:
        """Whether the final layer may skip none. A drafter's layers read all their states."""
        return self.drafts or self.routes_every_token

    @property
    def state_size(self) -> int:
        """Of a token's final state. What a drafter reads of several residual streams follows the normed state."""
        streams = self.spec.streams
        return self.spec.hidden_size * (1 + (streams.count if streams and self.spec.mtp else len(self._tapped)))

    @property
    def _tapped(self) -> tuple[int, ...]:
        return self.spec.dspark.target_layers if self.dspark and self.spec.dspark else ()

    @property
    def token_group(self) -> Group:
        """The ranks among which a DP group's tokens are shared out between attentions."""
        return Group() if self.plain_tp else self.groups.attention

    @property
    def routing_rank(self) -> int:
        """Whose turns this rank takes among an expert's replicas. Ranks with the same tokens must choose alike."""
        return 0 if self.plain_tp else self.groups.layout.ep_rank(self.groups.world.rank)

    @property
    def moe_blocks(self) -> dict[int, Moe]:
        """By layer."""
        return {layer.index: layer.mlp for layer in self.layers if isinstance(layer.mlp, Moe)}

    def forward(self, batch: ForwardBatch, token_table: Tensor, kv_cache: KvCache) -> Pausing[Tensor]:
        """Returns the group's final hidden states, which are right where `batch.read` says."""
        tokens, group = batch.attention.tokens, self.token_group
        stream = self.embed(tokens, token_table)
        if self.spec.streams:
            stream = self.as_streams(stream)
            # A place with no draft, or after a NaN, holds a negative number.
            token_ids = token_table[tokens.rows, tokens.positions].clamp_(min=0).tensor_split(group.size)[group.rank]
            batch = batch._replace(moe=batch.moe._replace(token_ids=token_ids))
        return (yield from self.run_layers(batch, stream, kv_cache))

    def embed(self, tokens: Tokens, token_table: Tensor) -> Tensor:
        """This rank's share of the tokens."""
        embedded = self.kernels.embed(
            token_table, tokens, self.embedding, self.vocabulary.start, self.spec.embedding_scale
        )
        add_up = self.groups.attention.all_reduce if self.plain_tp else self.groups.attention.reduce_scatter
        return add_up(embedded).wait() if len(embedded) else embedded

    def as_streams(self, embedded: Tensor) -> Tensor:
        assert self.spec.streams is not None
        return embedded[:, None].repeat(1, self.spec.streams.count, 1)

    def residual(self, stream: Tensor) -> Residual:
        common = self.kernels, self.groups.attention, stream, self.spec.residual_scale
        if self.head_mixers:
            mixers = [*(mixer for layer in self.layers for mixer in layer.mixers), *self.head_mixers]
            kind = ReplicatedStreamResidual if self.plain_tp else StreamResidual
            return kind(*common, mixers=mixers, keeps_streams=self.spec.mtp, tapped=self._tapped)
        if self.all_reduces:
            return SymmetricResidual(*common, all_reduces=self.all_reduces)
        return (ReplicatedResidual if self.plain_tp else Residual)(*common)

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
        group, logits = self.groups.attention, self._own_logits(hidden)
        if group.size == 1:
            return logits
        widths = [self._shard_width(rank) for rank in range(group.size)]
        padded = functional.pad(logits, (0, widths[0] - logits.shape[1]))
        shards = group.all_gather(padded[None], "logits").wait()
        return torch.cat([shard[:, :width] for shard, width in zip(shards, widths, strict=True)], 1)

    def sample_by_shard(self, hidden: Tensor, draws: SamplingMetadata, token_table: Tensor) -> Tensor:
        """As `Kernels.sample` of `logits`, for draws with no top-k, top-p or min-p. Only the shards' winners travel."""
        own = self.kernels.shard_winners(self._own_logits(hidden), draws, self.vocabulary.start, self._shard_width(0))
        winners = self.groups.attention.all_gather(own[None], "draws").wait()
        return self.kernels.choose_winner(winners, draws, token_table)

    def _own_logits(self, hidden: Tensor) -> Tensor:
        if hidden.shape[1] > self.spec.hidden_size:  # see `state_size`
            hidden = hidden[:, : self.spec.hidden_size].contiguous()
        logits = self.kernels.linear(Activations(hidden), self.lm_head, torch.float32)
        return logits if self.spec.logit_scale == 1 else logits.mul_(self.spec.logit_scale)

    def _shard_width(self, rank: int) -> int:
        return len(share(self.spec.vocab_size, self.groups.attention.size, rank, VOCABULARY_UNIT))
