"""The checkpoint names of MLPs and experts, and which of them a rank takes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from moesaic.config.layout import share
from moesaic.config.model import ModelSpec
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.eplb.replicas import replica_turns
from moesaic.kernels.operands import Replicas, RouterRule
from moesaic.kernels.reference import Kernels
from moesaic.moe.block import Mlp, Moe
from moesaic.moe.router import Router
from moesaic.moe.shared_terms import MoeWithSharedTerms
from moesaic.parallel.groups import Groups
from moesaic.weights.shards import Piece, ShardReader


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


@dataclass(frozen=True)
class MlpBuilder:
    spec: ModelSpec
    groups: Groups
    kernels: Kernels
    reader: ShardReader
    expert_layout: ExpertLayout

    @property
    def slots(self) -> int:
        """On this rank, in each MoE layer."""
        return self._routed_slots + self._shared_slots

    def build(self, index: int) -> Mlp | Moe:
        """A layer past the model's own drafts tokens. No placement has a row for it, so its experts stay in order."""
        layer, placement = f"model.layers.{index}", self.expert_layout.placement
        if index >= self.spec.layers:
            return self._moe(layer, np.arange(placement.slots) % placement.experts)
        if index in self.spec.moe.layers:
            return self._moe(layer, placement.table[index])
        return self._mlp(f"{layer}.mlp", self.spec.dense_width)

    def _mlp_pieces(self, block: str, width: int, part: range) -> list[Piece]:
        """Gate, up and down."""
        hidden = self.spec.hidden_size
        return [
            Piece.of(f"{block}.gate_proj", width, hidden, part),
            Piece.of(f"{block}.up_proj", width, hidden, part),
            Piece.of(f"{block}.down_proj", hidden, width, columns=part),
        ]

    def _mlp(self, block: str, width: int, part: range | None = None) -> Mlp:
        gate, up, down = self._mlp_pieces(block, width, part or range(width))
        return Mlp(self.kernels, self.reader.matrix(gate, up), self.reader.matrix(down))

    def _expert_pieces(self, layer: str, expert: int, part: range) -> list[Piece]:
        moe, hidden = self.spec.moe, self.spec.hidden_size
        if moe.stacked_names is None:
            return self._mlp_pieces(f"{layer}.mlp.experts.{expert}", moe.width, part)
        gate_up, down = (f"{layer}.{name}" for name in moe.stacked_names)
        gate = Piece(gate_up, (moe.experts, 2 * moe.width, hidden), part, range(hidden), expert)
        return [
            gate,
            gate._replace(rows=_shifted(part, moe.width)),
            Piece(down, (moe.experts, hidden, moe.width), range(hidden), part, expert),
        ]

    @property
    def _routed_slots(self) -> int:
        return self.expert_layout.placement.slots // self.groups.layout.ep_size

    @property
    def _shared_slots(self) -> int:
        """Where every rank has every expert, shared experts are slots too, which saves their launches."""
        layout = self.groups.layout
        # Split over ranks, they would not have the bits that they have whole in a wider layout.
        fused = (layout.tp_size if self.kernels.invariant else layout.ep_size) == 1
        return self.spec.moe.shared_experts if fused and self._shared_fit_slots else 0

    @property
    def _shared_fit_slots(self) -> bool:
        moe, fp8 = self.spec.moe, self.spec.fp8
        on_grid = fp8 is None or all(moe.width % size == 0 for size in fp8.block)
        spare = moe.experts - moe.top_k >= moe.shared_experts  # the routing kernel lends them unchosen experts' lanes
        return on_grid and spare

    def _moe(self, layer: str, row: np.ndarray) -> Moe:
        """`row` is the expert in each routed slot of the job."""
        spec, moe, reader = self.spec, self.spec.moe, self.reader
        layout, rank = self.groups.layout, self.groups.world.rank
        # Cutting on block edges keeps FP8 scales whole. A rank may be left with a narrower part, or with none.
        unit = spec.fp8.block[1] if spec.fp8 else 32
        part = share(moe.width, layout.expert_tp_size, layout.expert_tp_rank(rank), unit) or range(0)
        experts = [self._expert_pieces(layer, expert, part) for expert in range(moe.experts)]
        for pieces in experts:
            for piece in pieces:
                reader.check(piece)
        first = layout.ep_rank(rank) * self._routed_slots
        held = [experts[expert] for expert in row[first : first + self._routed_slots]]
        shared_block, shared_width = f"{layer}.mlp.shared_experts", moe.shared_experts * moe.width
        for index in range(self._shared_slots):
            held.append(self._mlp_pieces(shared_block, shared_width, _shifted(part, index * moe.width)))
        router = self._router(f"{layer}.{moe.router_name}", row)
        gate_up = reader.stack([pieces[:2] for pieces in held], self.slots)
        down = reader.stack([pieces[2:] for pieces in held], self.slots)
        if self._shared_slots or not shared_width:
            return Moe(self.kernels, router, gate_up, down, None)
        if self.kernels.invariant and moe.shared_experts > 1 and self._shared_fit_slots:
            parts = (range(first, first + moe.width) for first in range(0, shared_width, moe.width))
            apart = tuple(self._mlp(shared_block, shared_width, part) for part in parts)
            return MoeWithSharedTerms(self.kernels, router, gate_up, down, None, apart)
        return Moe(self.kernels, router, gate_up, down, self._mlp(shared_block, shared_width))

    @cached_property
    def _near(self) -> Tensor:
        """One switch for all layers."""
        return self.reader.allocate((1,), torch.int32)

    def _router(self, module: str, row: np.ndarray) -> Router:
        moe, reader, sigmoid = self.spec.moe, self.reader, self.spec.moe.scoring == "sigmoid"
        weight = reader.matrix(Piece.of(module, moe.experts, self.spec.hidden_size), quantizable=False)
        bias = reader.vector(f"{module}.e_score_correction_bias", moe.experts, dtype=torch.float32) if sigmoid else None
        rule = RouterRule(
            moe.top_k, sigmoid, moe.groups, moe.top_groups, moe.normalize, moe.routed_scale, self._shared_slots
        )
        expert_load = reader.allocate((moe.experts,), torch.int64)
        if self.expert_layout.direct:
            return Router(self.kernels, weight, bias, rule, expert_load, None)
        starts, slots = (reader.allocate(shape, torch.int32) for shape in ((moe.experts + 1,), (2, len(row))))
        router = Router(self.kernels, weight, bias, rule, expert_load, Replicas(starts, slots, self._near))
        if reader.device.type != "meta":
            router.follow(
                replica_turns(row, self.expert_layout.cluster, self.groups.layout.ep_rank(self.groups.world.rank))
            )
        return router
