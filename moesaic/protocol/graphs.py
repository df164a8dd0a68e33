"""Which CUDA graph replays a step, if any."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from moesaic.arithmetic import ceil_div
from moesaic.protocol.steps import Capacity

# Prompts that read up to this much, token by token, cost a layer less than the extra kernels of a mixed graph.
CHEAP_CONTEXT_TOKENS = 1 << 16


class Chunk(NamedTuple):
    """A run of prompt tokens."""

    job_row: int  # group * rows + row
    start: int
    tokens: int


def choose_graph(capacity: Capacity, tokens: int, chunks: Sequence[Chunk]) -> tuple[int, bool]:
    """The bucket, or 0, and whether it is a mixed graph's. `tokens` are the busiest group's."""
    long = [chunk for chunk in chunks if chunk.tokens > capacity.graph_row_tokens]
    by_group = Counter[int]()
    for job_row, start, count in long:
        by_group[job_row // capacity.rows] += count * start + count * (count + 1) // 2
    buckets, read = capacity.graph_buckets, max(by_group.values(), default=0)
    fits = 0 < tokens <= max(buckets, default=0) and read <= capacity.graph_context_tokens
    if long and (read > CHEAP_CONTEXT_TOKENS or not fits) and (bucket := mixed_bucket(capacity, tokens, long)):
        return bucket, True
    return buckets[bisect_left(buckets, tokens)] if fits else 0, False


def mixed_bucket(capacity: Capacity, tokens: int, long: Sequence[Chunk]) -> int:
    """The smallest mixed graph that holds these runs among `tokens`, or 0. Only a job of one DP group has any."""
    paged = tokens - sum(chunk.tokens for chunk in long)
    queries = sum(ceil_div(chunk.tokens, capacity.tile_tokens) for chunk in long)
    context = sum(ceil_div(chunk.start + chunk.tokens, capacity.tile_tokens) for chunk in long)
    for graph in capacity.mixed_graphs:
        if tokens <= graph.tokens and paged <= graph.paged and queries <= graph.query_tiles:
            return graph.tokens if context <= graph.context_tiles else 0
    return 0
