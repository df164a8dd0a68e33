"""The checkpoint names of MLPs and experts, and which parts of them a rank takes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.config.layout import share
from moesaic.config.model import DenseSpec, MoeNames, MoeSpec
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.kernels.operands import Replicas, RouterRule, Weight
from moesaic.kernels.reference import Kernels
from moesaic.moe.block import Mlp, Moe
from moesaic.moe.router import Router, SoftplusRouter
from moesaic.moe.shared_terms import MoeWithSharedTerms
from moesaic.parallel.groups import Groups
from moesaic.weights.four_bit import FourBit
from moesaic.weights.moe_names import moe_names
from moesaic.weights.source import Piece
from moesaic.weights.store import WeightStore


class _MlpPieces(NamedTuple):
    gate: Piece
    up: Piece
    down: Piece


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


class MlpBuilder:
    def __init__(
        self, job: Job, groups: Groups, kernels: Kernels, weights: WeightStore, expert_layout: ExpertLayout
    ) -> None:
        self._model, self._groups, self._kernels, self._weights = job.model, groups, kernels, weights
        self._plain_tp = job.plain_tp
        self._job_slots = expert_layout.placement.slots
        self._routed_slots = self._job_slots // groups.layout.ep_size
        self._near = None if expert_layout.direct else weights.buffer((1,), torch.int32)  # one switch for all layers

    @property
    def most_slots(self) -> int:
        """On this rank, in any layer."""
        return self._routed_slots + self._model.moe.shared_experts * self._may_fuse_shared(self._model.moe)

    def build(self, index: int, spec: DenseSpec | MoeSpec) -> Mlp | Moe:
        if isinstance(spec, MoeSpec):
            return self._moe(index, spec)
        return self._mlp(self._mlp_pieces(f"model.layers.{index}.mlp", spec.width, self._dense_part(spec.width)))

    def _dense_part(self, width: int) -> range:
        """Of an MLP that takes every token."""
        if not self._plain_tp:
            return range(width)
        world = self._groups.world
        return share(width, world.size, world.rank, self._weights.formats.cut_unit) or range(0)

    def _mlp_pieces(self, block: str, width: int, part: range) -> _MlpPieces:
        return self._pieces([f"{block}.{name}_proj" for name in _MlpPieces._fields], width, part)

    def _pieces(self, modules: Sequence[str], width: int, part: range) -> _MlpPieces:
        hidden, (gate, up, down) = self._model.hidden_size, modules
        return _MlpPieces(
            Piece.of(gate, width, hidden, part),
            Piece.of(up, width, hidden, part),
            Piece.of(down, hidden, width, columns=part),
        )

    def _mlp(self, pieces: _MlpPieces) -> Mlp:
        gate_up = self._limited(self._weights.matrix(pieces.gate, pieces.up))
        return Mlp(self._kernels, gate_up, self._weights.matrix(pieces.down))

    def _limited(self, gate_up: Weight) -> Weight:
        return gate_up._replace(format=gate_up.format._replace(swiglu_limit=self._model.moe.swiglu_limit))

    def _expert_pieces(self, names: MoeNames, spec: MoeSpec, expert: int, part: range) -> _MlpPieces:
        if not names.stacked:
            return self._pieces([name.format(expert) for name in names.experts], spec.width, part)
        hidden, (gate_up, down) = self._model.hidden_size, names.experts
        gate = Piece(gate_up, (spec.experts, 2 * spec.width, hidden), part, range(hidden), expert, names.bare)
        up = gate._replace(rows=_shifted(part, spec.width))
        shape = spec.experts, hidden, spec.width
        return _MlpPieces(gate, up, Piece(down, shape, range(hidden), part, expert, names.bare))

    def _may_fuse_shared(self, spec: MoeSpec) -> bool:
        """Where every rank has every expert, shared experts can be slots too, which saves their launches."""
        layout = self._groups.layout
        # Split over ranks, they would not have the bits that they have whole in a wider layout.
        return (layout.world_size if self._kernels.invariant else layout.ep_size) == 1 and self._shared_fit_slots(spec)

    def _shared_fit_slots(self, spec: MoeSpec) -> bool:
        fp8 = self._model.fp8
        on_grid = fp8 is None or all(spec.width % size == 0 for size in fp8.block)
        spare = (
            spec.experts - spec.top_k >= spec.shared_experts
        )  # the routing kernel lends them unchosen experts' lanes
        return on_grid and spare

    def _stored_alike(self, first: Sequence[Piece], second: Sequence[Piece]) -> bool:
        return list(map(self._weights.format_of, first)) == list(map(self._weights.format_of, second))

    def _moe(self, index: int, spec: MoeSpec) -> Moe:
        layer, layout, weights = self._model.layer_name(index), self._groups.layout, self._weights
        # A rank may be left with a narrower part of each expert, or with none.
        tp_rank = layout.expert_tp_rank(self._groups.world.rank)
        part = share(spec.width, layout.expert_tp_size, tp_rank, weights.formats.cut_unit) or range(0)
        names = moe_names(weights.catalog, layer, spec)
        experts = [self._expert_pieces(names, spec, expert, part) for expert in range(spec.experts)]
        if len({isinstance(weights.format_of(piece), FourBit) for piece in experts[0]}) > 1:
            raise ConfigError(
                f"Only some projections of the experts in {layer} have 4 bits. Use a checkpoint where all or none do."
            )
        shared_width = spec.shared_experts * spec.width

        def shared(within: range, expert: int = 0) -> _MlpPieces:
            return self._pieces(names.shared, shared_width, _shifted(within, expert * spec.width))

        like_routed = shared_width > 0 and self._stored_alike(experts[0], shared(part))
        shared_slots = spec.shared_experts if like_routed and self._may_fuse_shared(spec) else 0
        experts += [shared(part, expert) for expert in range(shared_slots)]
        slots = self._routed_slots + shared_slots
        common = (
            self._kernels,
            spec,
            self._router(names, spec, shared_slots),
            self._limited(weights.experts(index, slots, [(expert.gate, expert.up) for expert in experts])),
            weights.experts(index, slots, [(expert.down,) for expert in experts]),
        )
        if shared_slots or not shared_width:
            return Moe(*common, None)
        if self._kernels.invariant and spec.shared_experts > 1 and like_routed and self._shared_fit_slots(spec):
            apart = tuple(self._mlp(shared(range(spec.width), expert)) for expert in range(spec.shared_experts))
            return MoeWithSharedTerms(*common, None, apart)
        return Moe(*common, self._mlp(shared(self._dense_part(shared_width))))

    def _router(self, names: MoeNames, spec: MoeSpec, shared_slots: int) -> Router:
        weights, sigmoid = self._weights, spec.scoring == "sigmoid"
        weight = weights.matrix(Piece.of(names.router, spec.experts, self._model.hidden_size), quantizable=False)
        biased = spec.scoring != "softmax" and not spec.hashed
        bias = weights.vector(names.bias, spec.experts, torch.float32) if biased else None
        rule = RouterRule(
            spec.top_k, sigmoid, spec.groups, spec.top_groups, spec.normalize, spec.routed_scale, shared_slots
        )
        replicas = None
        if self._near is not None:
            starts = weights.buffer((spec.experts + 1,), torch.int32)
            replicas = Replicas(starts, weights.buffer((2, self._job_slots), torch.int32), self._near)
        common = self._kernels, weight, bias, rule, weights.buffer((spec.experts,), torch.int64), replicas
        if spec.scoring != "sqrtsoftplus":
            return Router(*common)
        name, shape = f"{names.router}.tid2eid", (self._model.vocab_size, spec.top_k)
        return SoftplusRouter(*common, weights.table(name, shape, torch.int32, spec.experts) if spec.hashed else None)
