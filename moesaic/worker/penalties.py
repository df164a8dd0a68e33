"""Changes to the logits that a request asks for. They read the token table, so the host need not know the tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moesaic.protocol.steps import Admission
from moesaic.worker.staging import upload


def adjusts_logits(request: Admission) -> bool:
    return _penalizes(request) or bool(request.sampling.logit_bias or request.sampling.min_tokens)


def _penalizes(request: Admission) -> bool:
    asked = request.sampling
    return asked.repetition_penalty != 1 or asked.presence_penalty != 0 or asked.frequency_penalty != 0


def adjust_logits(logits: Tensor, draws: Sequence[tuple[int, Admission, int]], token_table: Tensor) -> None:
    """In place. Each draw is a row of `logits`, its request, and how many tokens that request has so far."""
    if penalized := [draw for draw in draws if _penalizes(draw[1])]:
        _penalize(logits, penalized, token_table)
    places: list[tuple[int, int]] = []
    shifts: list[float] = []
    for index, request, length in draws:
        bias = dict(request.sampling.logit_bias or {})
        if length - request.prompt_length < request.sampling.min_tokens:
            bias.update(dict.fromkeys(request.stop_token_ids, -np.inf))
        places += [(index, token) for token in bias if token < logits.shape[1]]
        shifts += [float(shift) for token, shift in bias.items() if token < logits.shape[1]]
    if places:
        where, amounts = upload([np.array(places), np.array(shifts)], logits.device)
        logits[where[:, 0], where[:, 1]] += amounts


def _penalize(logits: Tensor, draws: Sequence[tuple[int, Admission, int]], token_table: Tensor) -> None:
    asked = [request.sampling for _, request, _ in draws]
    integers, floats = upload(
        [
            np.array([(index, request.row, request.prompt_length, length) for index, request, length in draws]),
            np.array(
                [(each.repetition_penalty, each.presence_penalty, each.frequency_penalty) for each in asked], float
            ),
        ],
        logits.device,
    )
    indices, rows = integers[:, 0], integers[:, 1]
    repetition, presence, frequency = floats[..., None].unbind(1)
    longest = max(length for _, _, length in draws)
    positions, tokens = torch.arange(longest, device=logits.device), token_table[rows, :longest].long()
    held, values = positions < integers[:, 3:], logits[indices]

    def occurrences(where: Tensor) -> Tensor:
        return torch.zeros_like(values).scatter_add_(1, tokens, where.float())

    repeated = torch.where(values > 0, values / repetition, values * repetition)
    produced = occurrences(held & (positions >= integers[:, 2:3]))
    logits[indices] = repeated.where(occurrences(held) > 0, values) - frequency * produced - presence * (produced > 0)
