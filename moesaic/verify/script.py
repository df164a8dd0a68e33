"""The steps that a DP group is put through: prefill in chunks, a prefix hit, decode, and decode after a rebalance."""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div, round_up
from moesaic.config.errors import ConfigError
from moesaic.protocol.steps import Capacity

PHASES = ("prefill", "a later chunk", "a prefix hit", "decode", "the rebalance", "speculation")
PREFILL, LATER_CHUNK, PREFIX_HIT, DECODE, REBALANCED, SPECULATION = range(6)

SHARED_TOKENS = 128  # at least; the prefix ends on a page
OWN_TOKENS = 24  # of each prompt, after the prefix
CHUNK = 88
DECODE_STEPS = 8


class Run(NamedTuple):
    row: int
    start: int
    tokens: int
    phase: int


@dataclass(frozen=True)
class Script:
    """Two requests, in rows 0 and 1. The second finds its first `shared` tokens in the pages of the first."""

    shared: int
    steps: list[list[Run]]
    pages: tuple[list[int], list[int]]
    snapshots: bool  # whether the second also needs a snapshot of the first's row

    @classmethod
    def for_capacity(cls, capacity: Capacity, rebalances: bool) -> Self:
        page_size, chunk = capacity.page_size, min(CHUNK, capacity.step_tokens - 1)
        shared = round_up(SHARED_TOKENS, page_size)
        prompt = shared + OWN_TOKENS
        if capacity.rows < 2 or chunk < 1:
            raise ConfigError(
                "verify runs two requests in each DP group. Raise --max-running-requests and --chunked-prefill-size."
            )
        edges = sorted({*range(0, prompt, chunk), prompt, shared if capacity.snapshots else 0})
        steps = [[Run(0, start, end - start, LATER_CHUNK if start else PREFILL)] for start, end in pairwise(edges)]
        second = [Run(1, start, min(chunk, prompt - start), PREFIX_HIT) for start in range(shared, prompt, chunk)]
        phases = [DECODE] * DECODE_STEPS + [REBALANCED] * DECODE_STEPS * rebalances
        second += [Run(1, prompt + done, 1, phase) for done, phase in enumerate(phases)]
        steps += [[Run(0, prompt + done, 1, max(run.phase, DECODE)), run] for done, run in enumerate(second)]

        length = prompt + len(second) + 1
        first_pages = list(range(1, ceil_div(length, page_size) + 1))
        common = shared // page_size
        own_pages = [page + len(first_pages) - common for page in first_pages[common:]]
        if length > capacity.context_length or own_pages[-1] > capacity.pages:
            raise ConfigError(
                f"verify needs a context of {length} tokens and a cache of {own_pages[-1] * page_size}. "
                "Raise --context-length or --max-total-tokens."
            )
        return cls(shared, steps, (first_pages, first_pages[:common] + own_pages), capacity.snapshots > 0)

    @property
    def prompt_length(self) -> int:
        return self.shared + OWN_TOKENS

    @property
    def rebalance_step(self) -> int | None:
        """The experts move before this step."""
        return next((index for index, runs in enumerate(self.steps) if runs[0].phase == REBALANCED), None)

    def tokens(self, device: torch.device) -> Tensor:
        """The row, position and phase, [3, tokens], of every token that is computed, in the order of the steps."""
        runs = [run for step in self.steps for run in step]
        return torch.tensor([(r.row, r.start + n, r.phase) for r in runs for n in range(r.tokens)], device=device).T

    def visible(self, device: torch.device) -> Tensor:
        rows, positions, _ = self.tokens(device)
        return ((rows == rows[:, None]) | (positions < self.shared)) & (positions <= positions[:, None])
