"""Putting a rank's decoder together: every weight is declared by its name in the checkpoint, and loaded afterwards."""

import numpy as np
import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.config.layout import share
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.eplb.placement import Placement
from moesaic.eplb.replicas import replica_turns
from moesaic.kernels.operands import FP8, Norm, Weight
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.streams import Mixer
from moesaic.models.build_attention import AttentionBuilder
from moesaic.models.build_mlp import MlpBuilder
from moesaic.models.decoder import VOCABULARY_UNIT, Decoder, Dspark, Mtp
from moesaic.models.layer import Layer
from moesaic.moe.block import Moe
from moesaic.parallel.groups import Groups
from moesaic.weights.formats import Allocate, Formats
from moesaic.weights.source import Piece, Source
from moesaic.weights.store import HeldExperts, Progress, Slots, WeightStore


class DecoderBuilder:
    def __init__(
        self,
        job: Job,
        groups: Groups,
        kernels: Kernels,
        catalog: Source,
        device: torch.device,
        expert_layout: ExpertLayout | None = None,
        pool: Allocate | None = None,
    ) -> None:
        spec, group = job.model, groups.attention
        if spec.vocab_size <= (group.size - 1) * VOCABULARY_UNIT:
            raise ConfigError(f"A vocabulary of {spec.vocab_size} is too small to split. Raise --attn-dp-size.")
        self._spec, self._groups, self._kernels = spec, groups, kernels
        self._plain_tp = job.plain_tp
        self._expert_layout = expert_layout or ExpertLayout.of(job)
        self._vocabulary = share(spec.vocab_size, group.size, group.rank, VOCABULARY_UNIT)
        self.weights = WeightStore(catalog, Formats(spec.quantization, kernels.dtype, kernels.quantizes), device, pool)
        kv_dtype = FP8 if job.settings.kv_cache_dtype == "fp8_e4m3" else kernels.dtype
        positions = job.context_length + (spec.dspark.block if spec.dspark else 0)  # a block may pass the context's end
        self._attention = AttentionBuilder(spec, group, kernels, self.weights, kv_dtype, positions)
        self._mlp = MlpBuilder(job, groups, kernels, self.weights, self._expert_layout)

    def layer(self, index: int) -> Layer:
        """Those after the last are a drafter's."""
        name, names, spec = self._spec.layer_name(index), self._spec.names, self._spec.all_layers[index]
        return Layer(
            index=index,
            is_final=index >= len(self._spec.layers) - 1,
            input_layernorm=self._norm(f"{name}.{names.attention_norm}"),
            attention=self._attention.build(f"{name}.{names.attention}", spec.attention),
            post_attention_layernorm=self._norm(f"{name}.{names.mlp_norm}"),
            mlp=self._mlp.build(index, spec.mlp),
            mixers=self._mixers(f"{name}.hc_attn", f"{name}.hc_ffn"),
        )

    def decoder(self, layers: list[Layer] | None = None) -> Decoder:
        """With all of the model's layers by default."""
        spec = self._spec
        embedding = self._by_token(spec.names.embedding)
        layers = [self.layer(index) for index in range(len(spec.layers))] if layers is None else layers
        return Decoder(
            spec=spec,
            kernels=self._kernels,
            groups=self._groups,
            weights=self.weights,
            vocabulary=self._vocabulary,
            embedding=embedding.data,
            layers=layers,
            norm=self._norm(spec.names.norm),
            head_mixers=self._mixers("hc_head", final=True),
            lm_head=embedding if spec.tied_embeddings else self._by_token(spec.names.lm_head),
            expert_slots=self._mlp.most_slots,
            expert_layout=self._expert_layout,
            plain_tp=self._plain_tp,
            mtp=self._mtp() if spec.mtp else None,
            dspark=self._dspark() if spec.runs_dspark else None,
        )

    def _mtp(self) -> Mtp:
        index, hidden = len(self._spec.layers), self._spec.hidden_size
        name, apart = self._spec.layer_name(index), self._spec.streams is not None
        widths = dict(e_proj=hidden, h_proj=hidden) if apart else dict(eh_proj=2 * hidden)
        # First, since their absence says most.
        projections = tuple(self.weights.matrix(Piece.of(f"{name}.{each}", hidden, widths[each])) for each in widths)
        return Mtp(
            enorm=self._norm(f"{name}.enorm"),
            hnorm=self._norm(f"{name}.hnorm"),
            projections=projections,
            layer=self.layer(index),
            norm=self._norm(f"{name}.norm" if apart else f"{name}.shared_head.norm"),
            head_mixers=self._mixers(f"{name}.hc_head", final=True),
        )

    def _dspark(self) -> Dspark:
        spec, own, hidden = self._spec, self._spec.dspark, self._spec.hidden_size
        assert own is not None
        stages = range(len(spec.layers), len(spec.all_layers))
        first, last = spec.layer_name(stages[0]), spec.layer_name(stages[-1])
        w1, w2 = (Piece.of(f"{last}.markov_head.markov_w{n}", spec.vocab_size, own.markov_rank) for n in (1, 2))
        return Dspark(
            main_proj=self.weights.matrix(Piece.of(f"{first}.main_proj", hidden, len(own.target_layers) * hidden)),
            main_norm=self._norm(f"{first}.main_norm"),
            stages=[self.layer(index) for index in stages],
            norm=self._norm(f"{last}.norm"),
            head_mixers=self._mixers(f"{last}.hc_head", final=True),
            markov_w1=self.weights.matrix(w1, quantizable=False),
            markov_w2=self.weights.matrix(w2, quantizable=False),
        )

    def _mixers(self, *names: str, final: bool = False) -> tuple[Mixer, ...]:
        """None for a model with one residual stream."""
        if (streams := self._spec.streams) is None:
            return ()
        weights, gates = self.weights, streams.count * (1 if final else 2 + streams.count)
        return tuple(
            Mixer(
                weights.table(f"{name}_fn", (gates, streams.count * self._spec.hidden_size), torch.float32),
                weights.vector(f"{name}_base", gates, torch.float32),
                weights.vector(f"{name}_scale", 1 if final else 3, torch.float32),
                streams.sinkhorn_rounds,
                streams.eps,
            )
            for name in names
        )

    def _by_token(self, module: str) -> Weight:
        piece = Piece.of(module, self._spec.vocab_size, self._spec.hidden_size, self._vocabulary)
        return self.weights.matrix(piece, quantizable=False)

    def _norm(self, module: str) -> Norm:
        return Norm(self.weights.vector(f"{module}.weight", self._spec.hidden_size), self._spec.norm_eps)


def _expert_table(decoder: Decoder, placement: Placement) -> np.ndarray:
    """No placement has a row for a drafter's layers, so their experts stay in order."""
    drafters = len(decoder.spec.all_layers) - len(decoder.spec.layers)
    return np.vstack([placement.table, *[np.arange(placement.slots) % placement.experts] * drafters])


def held_experts(decoder: Decoder, placement: Placement) -> HeldExperts:
    layout, table = decoder.groups.layout, _expert_table(decoder, placement)
    ep_rank, slots = layout.ep_rank(decoder.groups.world.rank), placement.slots // layout.ep_size
    held = {}
    for layer in decoder.all_layers:
        if isinstance(layer.mlp, Moe):
            shared = range(placement.experts, placement.experts + layer.mlp.router.rule.always)
            held[layer.index] = [*table[layer.index, ep_rank * slots : (ep_rank + 1) * slots].tolist(), *shared]
    return held


def load_weights(
    decoder: Decoder,
    source: Source,
    placement: Placement,
    progress: Progress | None = None,
    version: str = "",
    only: Slots | None = None,
) -> int:
    """Read weights in place, with the experts where `placement` has them. See `WeightStore.load`."""
    nbytes = decoder.weights.load(source, held_experts(decoder, placement), progress, version, only)
    table = _expert_table(decoder, placement)
    for layer in decoder.all_layers:
        if isinstance(layer.mlp, Moe) and layer.mlp.router.replicas is not None:
            turns = replica_turns(table[layer.index], decoder.expert_layout.cluster, decoder.routing_rank)
            layer.mlp.router.follow(turns)
    return nbytes
