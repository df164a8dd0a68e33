"""Holding each stage of a recording against the reference.

The reference starts every stage from the engine's own input to it. Errors therefore do not add up, a fault shows only
where it is, and the ranks can share the stages out.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.config.model import DenseSpec, ModelSpec, MoeSpec
from moesaic.parallel.groups import Groups
from moesaic.verify.recording import Recording
from moesaic.verify.reference import Reference
from moesaic.verify.selections import any_indexer, judge_selections

# How many times the error of the reference's own rounding is still not a fault.
PHASE_MARGIN = 3  # over all tokens of a phase
TOKEN_MARGIN = 8  # for one token
TIE_MARGIN = 4  # for a gap between biased scores
FLOOR = 5e-4  # of what a stage adds. It covers fp32's own rounding, which reaches 2e-5 in Granite's sharpest attention


class Finding(NamedTuple):
    """Errors are root mean squares: of the residual, as a share of what the stage adds, and of log-probabilities."""

    stage: int  # the embedding, then each layer's attention and feed-forward half, then the head
    error: float
    rounding: float
    excess: float  # the worst error over what rounding allows; above 1 is a fault
    phase: int  # the first with a fault, if any
    ties: int = 0  # tokens whose experts or selection differ from the reference's by a gap that rounding explains
    misrouted: int = 0

    @property
    def is_fault(self) -> bool:
        return self.excess > 1


def compare(stage: int, engine: Tensor, reference: Tensor, size: Tensor, floor: Tensor, phases: Tensor) -> Finding:
    """`size` and `floor` are [groups, tokens]: what errors are measured against, and how much is always allowed."""
    error = ((engine - reference[0]).norm(dim=-1) / size).nan_to_num(torch.inf)
    rounding = ((reference[1] - reference[0]).norm(dim=-1) / size).nan_to_num(0)
    floor = floor / size

    def rms(values: Tensor) -> Tensor:
        return values.square().mean().sqrt()

    excesses, present = [], phases.unique().tolist()
    for phase in present:
        errors, roundings, floors = (each[:, phases == phase] for each in (error, rounding, floor))
        usual = torch.maximum(rms(roundings), rms(rounding))
        overall = rms(errors) / (PHASE_MARGIN * usual + rms(floors))
        worst = (errors / (TOKEN_MARGIN * (roundings.clamp(min=usual) + floors))).max()
        excesses.append(float(torch.maximum(overall, worst).nan_to_num(torch.inf)))
    first = next((phase for phase, excess in zip(present, excesses, strict=True) if excess > 1), 0)
    return Finding(stage, float(rms(error)), float(rms(rounding)), max(excesses), first)


def could_be_chosen(moe: MoeSpec, biased_scores: Tensor, chosen: Tensor, slack: Tensor) -> Tensor:
    """Whether each token's choice is the best one, once biased scores that differ by at most `slack` count as equal."""
    unchosen, allowed = ~chosen, chosen.sum(-1) == moe.top_k
    if moe.top_groups < moe.groups:
        by_group = biased_scores.unflatten(-1, (moe.groups, -1))
        best = by_group.topk(min(2 if moe.scoring == "sigmoid" else 1, by_group.shape[-1])).values.sum(-1)
        ranked, used = best.sort(descending=True).values, chosen.unflatten(-1, (moe.groups, -1)).any(-1)
        may_be_in = best >= ranked[..., moe.top_groups - 1, None] - 2 * slack[..., None]
        must_be_in = best > ranked[..., moe.top_groups, None] + 2 * slack[..., None]
        allowed &= (may_be_in | ~used).all(-1) & ((used | must_be_in).sum(-1) <= moe.top_groups)
        unchosen &= (used | must_be_in).repeat_interleave(by_group.shape[-1], -1)
    weakest, best_unchosen = (
        biased_scores.where(chosen, torch.inf).amin(-1),
        biased_scores.where(unchosen, -torch.inf).amax(-1),
    )
    return allowed & (weakest >= best_unchosen - slack)


def judge_layer(
    reference: Reference, stage: int, states: Tensor, choices: Tensor, phases: Tensor, token_ids: Tensor | None = None
) -> Finding:
    moe, (layer, is_mlp) = reference.spec.moe, divmod(stage - 1, 2)
    spec = reference.spec.all_layers[layer]
    before, after = states.float().unbind(2)
    both, misrouted, ties = torch.stack([before, before]), torch.zeros_like(before[..., 0], dtype=torch.bool), 0
    if not is_mlp and (indexer := any_indexer(spec)):
        if not indexer.reuses_topk:
            scores = reference.index_scores(layer, both)
            tied, misrouted = judge_selections(
                scores, choices, reference.selectable(layer), indexer.top_k, TIE_MARGIN, FLOOR
            )
            ties = int(tied.sum())
        expected = reference.after_attention(layer, both, choices)
    elif not is_mlp:
        expected = reference.after_attention(layer, both)
    elif isinstance(spec.mlp, DenseSpec):
        expected = reference.after_mlp(layer, both)
    else:
        scores, (biased_scores, rounded) = reference.route(layer, both, token_ids)
        chosen = (choices[..., None] == torch.arange(moe.experts, device=choices.device)).any(-2)
        slack = TIE_MARGIN * (rounded - biased_scores).abs().amax(-1) + FLOOR * scores[0].amax(-1)
        misrouted = ~could_be_chosen(moe, biased_scores, chosen, slack)
        ties = int((~misrouted & ~could_be_chosen(moe, biased_scores, chosen, 0 * slack)).sum())
        expected = reference.after_experts(layer, both, scores, chosen)
    # fp32 cannot hold a change much below a millionth of the residual.
    unseen = 1e-6 * before.norm(dim=-1) + 1e-30
    added = (expected[0] - before).norm(dim=-1).clamp(min=unseen)
    finding = compare(stage, after, expected, added, FLOOR * added + unseen, phases)._replace(ties=ties)
    if misrouted.any():
        phase = int(phases[misrouted.any(0)].min())
        return finding._replace(excess=torch.inf, phase=phase, misrouted=int(misrouted.sum()))
    return finding


def _judge_embedding(reference: Reference, token_ids: Tensor, state: Tensor, phases: Tensor) -> Finding:
    expected = reference.embedding(token_ids)
    size = expected[0].norm(dim=-1) + 1e-30
    return compare(0, state.float(), expected, size, FLOOR * size, phases)


def _judge_head(reference: Reference, state: Tensor, top_ids: Tensor, logprobs: Tensor, phases: Tensor) -> Finding:
    expected = reference.logprobs(torch.stack([state.float()] * 2), top_ids)
    size = torch.full_like(logprobs[..., 0], logprobs.shape[-1] ** 0.5)
    return compare(2 * len(reference.spec.layers) + 1, logprobs, expected, size, FLOOR * size, phases)


def _selecting_layer(model: ModelSpec, layer: int) -> int:
    """The one whose indexer chooses what this layer attends to."""
    owners = (index for index in range(layer + 1) if (own := any_indexer(model.layers[index])) and not own.reuses_topk)
    return max(owners, default=layer)


def judge(reference: Reference, recording: Recording, groups: Groups, phases: Tensor) -> list[Finding]:
    """Every rank calls this with its own group's recording, and gets the findings for all groups and stages."""
    world, head = groups.world, 2 * len(reference.spec.layers) + 1

    def of_all_groups(*tensors: Tensor) -> list[Tensor]:
        step = groups.layout.attn_tp_size
        return [world.all_gather(tensor[None].contiguous()).wait()[::step].clone() for tensor in tensors]

    own = {}
    for stage in range(head + 1):
        if stage == 0:
            parts = of_all_groups(recording.token_ids, recording.states[:, 0])
        elif stage == head:
            parts = of_all_groups(recording.states[:, -1], recording.top_ids, recording.top_logprobs)
        else:
            layer, is_mlp = divmod(stage - 1, 2)
            choices = recording.choices[:, layer]
            if not is_mlp and recording.selected is not None:
                choices = recording.selected[:, _selecting_layer(reference.spec, layer)]
            parts = of_all_groups(recording.states[:, stage - 1 : stage + 1], choices, recording.token_ids)
        if (stage + 1) // 2 % world.size == world.rank:
            own[stage] = parts

    table = torch.zeros(head + 1, len(Finding._fields), dtype=torch.float64, device=phases.device)
    for stage, parts in own.items():
        if stage == 0:
            finding = _judge_embedding(reference, parts[0], parts[1], phases)
        elif stage == head:
            finding = _judge_head(reference, parts[0], parts[1], parts[2], phases)
        else:
            finding = judge_layer(reference, stage, parts[0], parts[1], phases, parts[2])
        table[stage] = table.new_tensor(finding)
    rows = world.all_gather(table[None]).wait().sum(0).tolist()
    return [Finding(int(s), e, r, x, int(phase), int(ties), int(bad)) for s, e, r, x, phase, ties, bad in rows]
