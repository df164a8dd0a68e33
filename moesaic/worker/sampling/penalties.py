"""Changes to the logits that a request asks for. They read the token table, so the host need not know the tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moesaic.config.speculation import MOST_DRAFTS
from moesaic.protocol.steps import Admission
from moesaic.worker.staging import upload


def adjusts_logits(request: Admission) -> bool:
    return _penalizes(request) or bool(request.sampling.logit_bias or request.sampling.min_tokens)


def _penalizes(request: Admission) -> bool:
    asked = request.sampling
    return asked.repetition_penalty != 1 or asked.presence_penalty != 0 or asked.frequency_penalty != 0


def adjust_logits(
    logits: Tensor, draws: Sequence[tuple[int, Admission, int]], token_table: Tensor, lengths: Tensor
) -> None:
    """In place. Each draw is a row of `logits`, its request, and how many tokens that request has at least.

    `lengths` has the true number for each row of `logits`. Drafts that the host has yet to hear of make it larger.
    """
    if penalized := [draw for draw in draws if _penalizes(draw[1])]:
        _penalize(logits, penalized, token_table, lengths)
    places: list[tuple[int, int, int]] = []  # row, token, and the length below which it is barred
    shifts: list[float] = []
    for index, request, length in draws:
        bias = request.sampling.logit_bias or {}
        shortest = min(request.prompt_length + request.sampling.min_tokens, token_table.shape[1])
        barred = request.stop_token_ids if length < shortest else []
        tokens = [token for token in {*bias, *barred} if token < logits.shape[1]]
        places += [(index, token, shortest * (token in barred)) for token in tokens]
        shifts += [float(bias.get(token, 0)) for token in tokens]
    if places:
        where, amounts = upload([np.array(places), np.array(shifts)], logits.device)
        indices, token_ids, barred_below = where.unbind(1)
        logits[indices, token_ids] += amounts.masked_fill(lengths[indices] < barred_below, -torch.inf)


def _penalize(
    logits: Tensor, draws: Sequence[tuple[int, Admission, int]], token_table: Tensor, lengths: Tensor
) -> None:
    asked = [request.sampling for _, request, _ in draws]
    integers, floats = upload(
        [
            np.array([(index, request.row, request.prompt_length) for index, request, _ in draws]),
            np.array(
                [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in asked], float
            ),
        ],
        logits.device,
    )
    indices, rows, prompt_lengths = integers.unbind(1)
    repetition, presence, frequency = floats[..., None].unbind(1)
    longest = max(length for _, _, length in draws) + MOST_DRAFTS
    tokens = token_table[rows, :longest].long().clamp_(min=0)  # a place without a draft holds a negative number
    positions = torch.arange(tokens.shape[1], device=logits.device)
    held, values = positions < lengths[indices, None], logits[indices]

    def occurrences(where: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(1, tokens, where.float())

    repeated = torch.where(values > 0, values / repetition, values * repetition)
    produced = occurrences(held & (positions >= prompt_lengths[:, None]))
    logits[indices] = repeated.where(occurrences(held) > 0, values) - frequency * produced - presence * (produced > 0)
