"""Which drafts stand, and where each row has got to. Only the device knows either while a step is in flight.

A run draws a token after each of its positions, exactly as plain decoding would there, and a draft stands if it is the
token drawn. The noise of a draw depends on seed, position and token alone, so drafts never change the output.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.metadata import AttentionMetadata, Integers
from moesaic.attention.runs import Runs
from moesaic.config.checks import INT32_MAX
from moesaic.kernels.operands import SamplingMetadata
from moesaic.kernels.reference import Kernels
from moesaic.worker.staging import download, upload


class AcceptResult(NamedTuple):
    """For each run that draws. The tensors are on their way to the host."""

    rows: Integers
    firsts: Integers  # its first draw
    counts: Integers  # its draws
    lasts: Tensor  # its last draw that stands
    drafts: Tensor  # [draws] the token that each draw replaced

    def standing(self) -> np.ndarray:
        """A mask of the draws."""
        return np.arange(len(self.drafts)) <= np.repeat(self.lasts.numpy(), self.counts)

    def drafted(self) -> Integers:
        """The last draw of a run replaces no draft, and nor does one where the drafter found nothing to propose."""
        real = self.drafts.numpy() >= 0
        real[self.firsts + self.counts - 1] = False
        return np.add.reduceat(real, self.firsts, dtype=np.int32)


class DraftVerifier:
    def __init__(self, kernels: Kernels, token_table: Tensor, state_size: int) -> None:
        self._kernels, self._token_table = kernels, token_table
        self._cursors = token_table.new_zeros(len(token_table))  # by row: the position of its newest token
        self.shifts = torch.zeros_like(self._cursors)  # by row: how far this step's run lies beyond its plan
        # By row: the final state from which its newest token was drawn. It has no columns unless the drafter needs it.
        self.states = token_table.new_zeros(len(token_table), state_size, dtype=kernels.dtype)

    def begin(self, decodes: Runs) -> None:
        floors = np.full(len(self._cursors), INT32_MAX)
        floors[decodes.rows] = decodes.starts
        (placed,) = upload([floors], self._cursors.device)
        torch.sub(self._cursors, placed, out=self.shifts).clamp_(min=0)

    def shift(self, metadata: AttentionMetadata) -> None:
        """Move tokens to their true positions."""
        self._kernels.shift_tokens(metadata.tokens, metadata.kv_splits, self.shifts)

    def locate(self, draws: SamplingMetadata) -> Tensor:
        """Give the draws their true positions, in place. Returns what the token table holds there."""
        rows, positions = draws.rows, draws.positions
        positions.add_(self.shifts.index_select(0, rows))
        return self._token_table[rows, positions]

    def drafts_of(self, runs: Runs) -> Tensor:
        """[runs, drafts], for runs of equal length."""
        (rows,) = upload([runs.rows], self._cursors.device)
        steps = torch.arange(1, int(runs.counts[0]), device=rows.device)
        return self._token_table[rows[:, None], self._cursors[rows, None] + steps]

    def judge(
        self, rows: Integers, counts: Integers, draws: SamplingMetadata, states: Tensor, drafts: Tensor, tokens: Tensor
    ) -> AcceptResult:
        """`rows` and `counts` are by run, and the others by draw."""
        firsts = np.cumsum(counts) - counts
        runs, placed_rows = upload([np.stack([firsts, counts], 1), rows], tokens.device)
        lasts = self._kernels.accept_drafts(tokens, drafts, runs, draws, self._cursors)
        if self.states.numel():
            self.states[placed_rows] = states.index_select(0, lasts)
        return AcceptResult(rows, firsts, counts, download(lasts), download(drafts))
