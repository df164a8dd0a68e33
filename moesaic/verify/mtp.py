"""Holding the MTP layer's draft passes against the reference. A fault here would only cost speed, and so go unseen."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import msgspec
import torch
from torch import Tensor

from moesaic.kernels.operands import Activations, KvSplits, Norm, PartialSum, Routing, Tokens
from moesaic.models.decoder import Decoder
from moesaic.parallel.groups import Groups
from moesaic.verify.judging import FLOOR, TIE_MARGIN, Finding, compare, judge_layer
from moesaic.verify.recording import Recording
from moesaic.verify.reference import Reference
from moesaic.verify.script import SPECULATION
from moesaic.verify.selections import judge_selections

MTP_STAGES = ("input", "attention", "experts", "final norm")  # numbered after the head


class Drafted(NamedTuple):
    positions: list[int]
    states: Tensor  # [drafts, stages, hidden size] after each stage
    choices: Tensor  # [drafts, top-k] experts
    selected: Tensor  # [drafts, sparse attention's top-k] positions; negative for none


class MtpProbe:
    """Made after the model's `Probe`, which it keeps from seeing the MTP layer. A pass must have one token, unsplit."""

    def __init__(self, decoder: Decoder) -> None:
        assert decoder.mtp is not None
        mtp, kernels, self._decoder = decoder.mtp, decoder.kernels, decoder
        norms = (mtp.layer.attention_norm, mtp.layer.mlp_norm, mtp.norm, mtp.token_norm, mtp.state_norm)
        self._stages, self._inside = {id(norm): stage for stage, norm in enumerate(norms)}, False
        self._states = decoder.embedding.new_zeros(1, len(norms), decoder.spec.hidden_size)
        self._slots = torch.zeros(1, decoder.spec.moe.top_k, dtype=torch.int32, device=kernels.device)
        self._selection = self._slots.new_zeros(1, decoder.spec.indexer.top_k if decoder.spec.indexer else 0)
        self._notes: list[tuple[int, Tensor, Tensor, Tensor]] = []
        self._fused_add_rms_norm, self._route, self._select = kernels.fused_add_rms_norm, kernels.route, kernels.select
        vars(kernels).update(fused_add_rms_norm=self.fused_add_rms_norm, route=self.route, select=self.select)

    def fused_add_rms_norm(
        self, residual: Tensor, update: PartialSum | None, scale: float, norm: Norm, quant: Any
    ) -> tuple[Tensor, Activations]:
        kernels, self._inside = self._decoder.kernels, id(norm) in self._stages
        if not self._inside:
            return self._fused_add_rms_norm(residual, update, scale, norm, quant)
        result = type(kernels).fused_add_rms_norm(kernels, residual, update, scale, norm, quant)
        self._states[: len(residual), self._stages[id(norm)]] = residual[:1]
        return result

    def route(self, *arguments: Any) -> Routing:
        if not self._inside:
            return self._route(*arguments)
        routing = type(self._decoder.kernels).route(self._decoder.kernels, *arguments)
        self._slots[: len(routing.topk_ids)] = routing.topk_ids[:1, : self._slots.shape[1]]
        return routing

    def select(self, scores: Tensor, tokens: Tokens, kv_splits: KvSplits, out: Tensor) -> None:
        if not self._inside:
            return self._select(scores, tokens, kv_splits, out)
        type(self._decoder.kernels).select(self._decoder.kernels, scores, tokens, kv_splits, out)
        self._selection.copy_(out[:1])

    def note(self, position: int, output: Tensor) -> None:
        """Every rank calls this after a pass. The token was the first rank's of its group."""
        states, slots = (
            self._decoder.groups.attention.all_gather(each).wait()[0] for each in (self._states, self._slots)
        )
        self._notes.append((position, torch.cat([states[:3], output[None]]), slots.clone(), self._selection[0].clone()))

    def drafted(self, page_size: int) -> Drafted:
        """The request's pages must be in order, from page 1."""
        positions, states, slots, selections = zip(*self._notes, strict=True)
        experts = torch.stack(slots) % self._decoder.spec.moe.experts  # this layer's are always in order
        return Drafted(list(positions), torch.stack(states), experts, torch.stack(selections) - page_size)


@dataclass(frozen=True)
class _MtpReference(Reference):
    def joined(self, final_states: Tensor, following: Tensor) -> Tensor:
        name = f"model.layers.{self.spec.layers}"
        embedded = self._norm(self.embedding(following), f"{name}.enorm")
        previous = self._norm(self._norm(final_states, "model.norm"), f"{name}.hnorm")
        return self._linear(torch.cat([embedded, previous], -1), f"{name}.eh_proj", self.spec.hidden_size)

    def normed(self, state: Tensor) -> Tensor:
        return self._norm(state, f"model.layers.{self.spec.layers}.shared_head.norm")


def judge_mtp(model: Reference, recording: Recording, drafted: Drafted, groups: Groups) -> list[Finding]:
    """Every rank calls this with its group's request, and rank 0 gets the findings."""
    final_states, following, states, choices, *selections = (
        groups.world.all_gather(each[None].contiguous()).wait()[:: groups.layout.attn_tp_size]
        for each in (recording.states[:-1, -1], recording.token_ids[1:], *drafted[1:])
        if each.numel()
    )
    if groups.world.rank:
        return []
    spec, layer, at, states = model.spec, model.spec.layers, drafted.positions, states.float()
    own = torch.arange(following.shape[1], device=following.device)
    spec = msgspec.structs.replace(spec, moe=msgspec.structs.replace(spec.moe, layers=(layer,)))
    reference = _MtpReference(**vars(replace(model, spec=spec, positions=own, visible=own <= own[:, None])))
    phases, first = torch.full_like(own[at], SPECULATION), 2 * layer + 2

    def held(stage: int, engine: Tensor, expected: Tensor) -> Finding:
        size = expected[0].norm(dim=-1) + 1e-30
        return compare(first + stage, engine, expected, size, FLOOR * size, phases)

    joined = reference.joined(torch.stack([final_states.float()] * 2), following)
    selected, misselected = None, 0
    if spec.indexer is not None:
        selected = reference.visible.repeat(len(states), 1, 1)
        selected[:, at] = (selections[0][..., None] == own).any(-2)
        scores, visible = reference.index_scores(layer, joined)[:, :, at], reference.visible[at]
        verdict = judge_selections(scores, selected[:, at], visible, spec.indexer.top_k, TIE_MARGIN, FLOOR)
        misselected = int(verdict.wrong.sum())
    attended = reference.after_attention(layer, joined, selected) - joined
    attention = held(1, states[:, :, 1] - states[:, :, 0], attended[:, :, at])
    return [
        held(0, states[:, :, 0], joined[:, :, at]),
        attention._replace(excess=torch.inf, phase=SPECULATION, misrouted=misselected) if misselected else attention,
        judge_layer(reference, first, states[:, :, 1:3], choices, phases)._replace(stage=first + 2),
        held(3, states[:, :, 3], reference.normed(torch.stack([states[:, :, 2]] * 2))),
    ]
