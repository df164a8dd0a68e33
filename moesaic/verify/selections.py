"""Checking sparse attention's selections. As with routing, rounding may swap near ties, and the reference follows."""

from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from moesaic.config.model import ModelSpec
from moesaic.kernels.operands import Tokens, mask_place
from moesaic.verify.script import Script
from moesaic.worker.batches import StepInput

CHECKED_TOP_K = 32  # the script's contexts must be longer than the top-k, or nothing would be selected


def with_checked_top_k(model: ModelSpec) -> ModelSpec:
    if model.indexer is None:
        return model
    indexer = replace(model.indexer, top_k=min(model.indexer.top_k, CHECKED_TOP_K))
    return replace(model, attention=replace(model.attention, indexer=indexer))


def masked_slots(mask: Tensor, tokens: Tokens, room: int) -> Tensor:
    """The first `room` cache slots that each token's row of a mask lets it see, and then -1."""
    context = torch.arange(int(tokens.positions.max()) + 1, device=mask.device)
    word, bit = mask_place(context)
    seen = mask[:, word] >> bit & 1 == 1
    pages = tokens.page_table[tokens.rows[:, None], context // tokens.page_size]
    slots = (pages * tokens.page_size + context % tokens.page_size).where(seen, -1)
    return functional.pad(slots, (0, room), value=-1).topk(room).values


def selected_slots(noted: Tensor, step: StepInput) -> Tensor:
    """From [micro-batches, tokens, layers, room] to the step's tokens. One that made no selection has only -1."""
    parts = [own[: len(batch.attention.tokens.rows)] for own, batch in zip(noted, step.batches, strict=False)]
    return torch.cat(parts)[step.places.tolist()]


def selected_tokens(slots: Tensor, script: Script, page_size: int) -> Tensor:
    """[tokens, layers, tokens]: whether each of the script's tokens attended to each other one."""
    rows, positions, _ = script.tokens(slots.device)
    pages = torch.tensor(script.pages, device=slots.device)
    homes = pages[rows, positions // page_size] * page_size + positions % page_size
    selected = torch.stack([(layer[..., None] == homes).any(1) for layer in slots.unbind(1)], 1)
    return torch.where((slots < 0).all(2, keepdim=True), script.visible(slots.device)[:, None], selected)


class Verdict(NamedTuple):
    """Each is [DP groups, tokens]."""

    tied: Tensor
    wrong: Tensor


def judge_selections(
    scores: Tensor, selected: Tensor, visible: Tensor, top_k: int, margin: float, floor: float
) -> Verdict:
    """`scores` is the reference's pair, exact and rounded. Gaps within `margin` times their difference are ties."""
    exact, rounded = scores.where(visible, 0)
    slack = margin * (rounded - exact).abs().amax(-1) + floor * exact.abs().amax(-1)
    weakest, best_unchosen = (
        exact.where(selected, torch.inf).amin(-1),
        exact.where(visible & ~selected, -torch.inf).amax(-1),
    )
    whole = (selected.sum(-1) == visible.sum(-1).clamp(max=top_k)) & ~(selected & ~visible).any(-1)
    wrong = ~whole | (weakest < best_unchosen - slack)
    return Verdict(~wrong & (weakest < best_unchosen), wrong)
