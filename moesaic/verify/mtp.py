"""Holding the MTP layer's draft passes against the reference. A fault here would only cost speed, and so go unseen."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.models.mtp import Predictor
from moesaic.parallel.groups import Groups
from moesaic.verify.judging import FLOOR, TIE_MARGIN, Finding, compare, judge_layer
from moesaic.verify.probe import Probe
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
    """Watches draft passes, each of which must have one token."""

    def __init__(self, predictor: Predictor) -> None:
        self._decoder = predictor.decoder
        self._probe = Probe(predictor.decoder, 1)
        self._notes: list[tuple[int, Tensor, Tensor, Tensor]] = []

    def note(self, position: int, output: Tensor) -> None:
        """Every rank calls this after a pass. The token was the first rank's of its group."""
        probe, group = self._probe, self._decoder.token_group
        states, slots = (group.all_gather(noted[0]).wait()[0] for noted in (probe.states, probe.choices))
        selection = probe.selections[0, 0, 0].clone()
        self._notes.append((position, torch.cat([states, output[None]]), slots[0].clone(), selection))

    def drafted(self, page_size: int) -> Drafted:
        """The request's pages must be in order, from page 1."""
        positions, states, slots, selections = zip(*self._notes, strict=True)
        experts = torch.stack(slots) % self._decoder.spec.moe.experts  # this layer's are always in order
        return Drafted(list(positions), torch.stack(states), experts, torch.stack(selections) - page_size)


@dataclass(frozen=True)
class _MtpReference(Reference):
    def joined(self, final_states: Tensor, following: Tensor) -> Tensor:
        name = f"model.layers.{len(self.spec.layers)}"
        embedded = self._norm(self.embedding(following), f"{name}.enorm")
        previous = self._norm(self._norm(final_states, "model.norm"), f"{name}.hnorm")
        return self._linear(torch.cat([embedded, previous], -1), f"{name}.eh_proj", self.spec.hidden_size)

    def normed(self, state: Tensor) -> Tensor:
        return self._norm(state, f"model.layers.{len(self.spec.layers)}.shared_head.norm")


def judge_mtp(model: Reference, recording: Recording, drafted: Drafted, groups: Groups) -> list[Finding]:
    """Every rank calls this with its group's request, and rank 0 gets the findings."""
    final_states, following, states, choices, *selections = (
        groups.world.all_gather(each[None].contiguous()).wait()[:: groups.layout.attn_tp_size]
        for each in (recording.states[:-1, -1], recording.token_ids[1:], *drafted[1:])
        if each.numel()
    )
    if groups.world.rank:
        return []
    spec, layer, at, states = model.spec, len(model.spec.layers), drafted.positions, states.float()
    own = torch.arange(following.shape[1], device=following.device)
    reference = _MtpReference(**vars(replace(model, positions=own, visible=own <= own[:, None])))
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
