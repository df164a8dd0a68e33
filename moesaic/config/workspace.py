"""The terms in which a layer states the working memory that it needs."""

from typing import NamedTuple

from moesaic.arithmetic import ceil_div
from moesaic.config.layout import Layout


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
