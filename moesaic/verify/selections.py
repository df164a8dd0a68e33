"""Checking sparse attention's selections. As with routing, rounding may swap near ties, and the reference follows."""

from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from moesaic.config.model import GqaSpec, IndexerSpec, LayerSpec, ModelSpec
from moesaic.kernels.operands import Tokens, mask_place
from moesaic.verify.script import Script

CHECKED_TOP_K = 32  # the script's contexts must be longer than the top-k, or nothing would be selected
CHECKED_ENTRIES = 8  # likewise, of compressed entries


def any_indexer(layer: LayerSpec) -> IndexerSpec | None:
    """Of tokens, or of compressed entries."""
    return None if isinstance(layer.attention, GqaSpec) else layer.attention.indexer


def with_checked_top_k(model: ModelSpec) -> ModelSpec:
    def checked(layer: LayerSpec) -> LayerSpec:
        if (indexer := any_indexer(layer)) is None:
            return layer
        indexer = replace(indexer, top_k=min(indexer.top_k, CHECKED_ENTRIES if model.ratios else CHECKED_TOP_K))
        return replace(layer, attention=replace(layer.attention, indexer=indexer))

    return replace(
        model, layers=tuple(map(checked, model.layers)), mtp_layer=model.mtp_layer and checked(model.mtp_layer)
    )


def masked_slots(mask: Tensor, tokens: Tokens, room: int) -> Tensor:
    """The first `room` cache slots that each token's row of a mask lets it see, and then -1."""
    context = torch.arange(int(tokens.positions.max()) + 1, device=mask.device)
    word, bit = mask_place(context)
    seen = mask[:, word] >> bit & 1 == 1
    pages = tokens.page_table[tokens.rows[:, None], context // tokens.page_size]
    slots = (pages * tokens.page_size + context % tokens.page_size).where(seen, -1)
    return functional.pad(slots, (0, room), value=-1).topk(room).values


def selected_tokens(slots: Tensor, script: Script, page_size: int) -> Tensor:
    """[tokens, layers, tokens]: whether each of the script's tokens attended to each other one."""
    rows, positions, _ = script.tokens(slots.device)
    pages = torch.tensor(script.pages, device=slots.device)
    homes = pages[rows, positions // page_size] * page_size + positions % page_size
    selected = torch.stack([(layer[..., None] == homes).any(1) for layer in slots.unbind(1)], 1)
    return torch.where((slots < 0).all(2, keepdim=True), script.visible(slots.device)[:, None], selected)


def selected_entries(numbers: Tensor, positions: Tensor, visible: Tensor, model: ModelSpec) -> Tensor:
    """As `selected_tokens`, from the numbers of compressed entries. An entry stands as the last token of its group."""
    ratios = numbers.new_tensor([getattr(layer.attention, "ratio", 0) for layer in model.layers])
    ends = (numbers + 1) * ratios[:, None] - 1
    return (ends[..., None] == positions).any(2) & visible[:, None]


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
