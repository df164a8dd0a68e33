"""The terms in which a layer states the working memory that it needs."""

from typing import NamedTuple

from moesaic.arithmetic import ceil_div
from moesaic.config.layout import Layout

EXPERT_SKEW = 2  # a rank has room for this many times its fair share of the largest step's pairs


def most_pairs(layout: Layout, step_tokens: int, choices: int) -> int:
    """The (token, expert) pairs that a rank takes at once. A dispatch that would bring it more is made in slabs."""
    pairs = step_tokens * layout.attn_dp_size * choices
    return max(min(pairs, pairs * EXPERT_SKEW // layout.ep_size), layout.world_size * choices)  # a token from each


class StepBounds(NamedTuple):
    """The most that one DP group's step can hold, in tokens."""

    layout: Layout
    plain_tp: bool
    tokens: int
    paged_tokens: int  # that attend straight from the KV cache
    context_chunk_tokens: int
    context_length: int
    graph_tokens: int  # of the largest decode graph
    eager_output_tokens: int  # generated tokens in a step without a graph

    @property
    def own_tokens(self) -> int:
        """Of one rank, between attentions."""
        return self.tokens if self.plain_tp else ceil_div(self.tokens, self.layout.attn_tp_size)


class Workspace(NamedTuple):
    """In bytes."""

    scratch: int  # free again once the block returns, so that all blocks can share it
    held: int = 0  # stays taken while other blocks run
