"""Ends reasoning that has used up its budget, by leaving the closing tag's tokens as the only choice.

All is decided on the device from the token table, so it holds for drafts and after a preemption, and the host never
waits. A request costs something only during the few steps around its budget.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from moesaic.config.speculation import MOST_DRAFTS
from moesaic.protocol.sampling import ThinkingBudget
from moesaic.protocol.steps import Admission
from moesaic.worker.staging import upload

_LEAD = 2  # tokens of white space that may precede the opening tag
_GRACE = 4  # a grammar bars the closing tag until a split character is whole


def _span(budget: ThinkingBudget) -> int:
    """The output tokens within which the reasoning has been closed, one way or the other."""
    return _LEAD + len(budget.opener) + budget.tokens + _GRACE + len(budget.closer)


class ThinkingBudgets:
    def __init__(self, token_table: Tensor) -> None:
        self._token_table = token_table
        self._rows: dict[int, tuple[ThinkingBudget, int]] = {}  # with the prompt's length

    def admit(self, request: Admission) -> None:
        self._rows.pop(request.row, None)
        if (budget := request.sampling.thinking_budget) is not None:
            self._rows[request.row] = budget, request.prompt_length

    def due(self, rows: np.ndarray, lengths: np.ndarray) -> dict[ThinkingBudget, list[tuple[int, int, int]]]:
        """The draws that may have to be forced, as (index, row, prompt length). `lengths` are lower bounds."""
        draws = defaultdict(list)
        for index, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=True) if self._rows else ()):
            if row in self._rows:
                budget, prompt_length = self._rows[row]
                if budget.tokens - MOST_DRAFTS <= length - prompt_length < _span(budget):
                    draws[budget].append((index, row, prompt_length))
        return draws

    def force(self, logits: Tensor, rows: np.ndarray, least_lengths: np.ndarray, lengths: Tensor) -> None:
        """In place. For each row of `logits`: its request's row, and its length as the host knows it and as it is."""
        for budget, draws in self.due(rows, least_lengths).items():
            placed, closer = upload([np.array(draws), np.array(budget.closer)], logits.device)
            index, row, prompt_length = placed.long().unbind(1)
            made = lengths[index] - prompt_length
            offsets = torch.arange(_span(budget), device=logits.device)
            positions = (prompt_length[:, None] + offsets).clamp_(max=self._token_table.shape[1] - 1)
            output = self._token_table[row[:, None], positions].masked_fill_(offsets >= made[:, None], -1)

            spent = made >= budget.tokens
            if budget.opener:
                opened = _starts(output, budget.opener)[:, : _LEAD + 1]
                spent = opened.any(1) & (made >= opened.int().argmax(1) + len(budget.opener) + budget.tokens)
            for ending in (budget.closer, *budget.call_openers):
                spent &= ~_starts(output, ending).any(1)

            written = torch.zeros_like(made)  # how many of the tag's tokens stand at the end already
            for count in range(1, len(budget.closer)):
                at_end = _starts(output, budget.closer[:count]) & (offsets == made[:, None] - count)
                written.masked_fill_(at_end.any(1), count)
            token, values = closer.long()[written][:, None], logits[index]
            forced = spent[:, None] & values.gather(1, token).isfinite()
            logits[index] = torch.full_like(values, -torch.inf).scatter_(1, token, 0.0).where(forced, values)


def _starts(output: Tensor, tag: Sequence[int]) -> Tensor:
    """Where `tag` begins in `output`, [draws, tokens]."""
    padded = torch.nn.functional.pad(output, (0, len(tag)), value=-1)
    return torch.stack([padded[:, at : at + output.shape[1]] == token for at, token in enumerate(tag)]).all(0)
