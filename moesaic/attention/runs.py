"""A group's runs of tokens in one step, and how two-batch overlap cuts them in two."""

from typing import NamedTuple

import numpy as np

from moesaic.attention.metadata import PAGED_RUN_TOKENS, Integers

# The context at which attention costs a token as much as all its GEMMs, by DeepSeek-V3's arithmetic.
PAGED_BREAK_EVEN, PREFILL_BREAK_EVEN = 2048, 8192


class Runs(NamedTuple):
    """A run is consecutive tokens of one request. These are in the plan's order, and their tokens are numbered so."""

    rows: Integers
    starts: Integers
    counts: Integers

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def firsts(self) -> Integers:
        """The number of each run's first token."""
        return np.cumsum(self.counts) - self.counts

    @property
    def positions(self) -> Integers:
        return np.arange(self.tokens) + np.repeat(self.starts - self.firsts, self.counts)

    def take(self, which: np.ndarray) -> "Runs":
        return Runs(self.rows[which], self.starts[which], self.counts[which])

    def between(self, first: int, end: int) -> "Runs":
        """The runs of tokens `first` to `end - 1`."""
        firsts = self.firsts
        begins, ends = np.maximum(firsts, first), np.minimum(firsts + self.counts, end)
        return Runs(self.rows, self.starts + begins - firsts, ends - begins).take(ends > begins)

    def divide(self, leading: Integers) -> tuple["Runs", np.ndarray]:
        """The same tokens with each run cut after so many. Also returns which of the new runs follow a cut."""
        starts = np.stack([self.starts, self.starts + leading], 1).ravel()
        counts = np.stack([leading, self.counts - leading], 1).ravel()
        return Runs(np.repeat(self.rows, 2), starts, counts).take(counts > 0), np.flatnonzero(counts) % 2 == 1

    def middle(self, room: int) -> int:
        """The token that starts the second of two micro-batches of equal cost, each with at most `room` tokens.

        The order stays, since a run may read pages that an earlier one fills.
        """
        if not self.tokens:
            return 0
        break_even = np.where(self.counts <= PAGED_RUN_TOKENS, PAGED_BREAK_EVEN, PREFILL_BREAK_EVEN)
        costs = 1 + self.positions / np.repeat(break_even, self.counts)
        centres = np.cumsum(costs) - costs / 2
        return min(max(int(np.searchsorted(centres, costs.sum() / 2, side="right")), self.tokens - room), room)
