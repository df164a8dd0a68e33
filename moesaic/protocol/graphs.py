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


def choose_graph(
    capacity: Capacity, group_tokens: Sequence[int], chunks: Sequence[Chunk], may_mix: bool = True
) -> tuple[int, bool]:
    """The bucket, or 0, and whether it is a mixed graph's. All groups take the same."""
    long = [chunk for chunk in chunks if chunk.tokens > capacity.graph_row_tokens]
    by_group = Counter[int]()
    for job_row, start, count in long:
        by_group[job_row // capacity.rows] += count * start + count * (count + 1) // 2
    buckets, tokens, read = capacity.graph_buckets, max(group_tokens), max(by_group.values(), default=0)
    fits = 0 < tokens <= max(buckets, default=0) and read <= capacity.graph_context_tokens
    mixes = may_mix and long and (read > CHEAP_CONTEXT_TOKENS or not fits)
    if mixes and (bucket := mixed_bucket(capacity, group_tokens, long)):
        return bucket, True
    return buckets[bisect_left(buckets, tokens)] if fits else 0, False


def mixed_bucket(capacity: Capacity, group_tokens: Sequence[int], long: Sequence[Chunk]) -> int:
    """The smallest mixed graph that holds each group's tokens, among which are these runs, or 0."""
    paged, queries, context = list(group_tokens), Counter[int](), Counter[int]()
    for job_row, start, count in long:
        group = job_row // capacity.rows
        paged[group] -= count
        queries[group] += ceil_div(count, capacity.tile_tokens)
        context[group] += ceil_div(start + count, capacity.tile_tokens)
    tokens, most_paged, most_queries = max(group_tokens), max(paged), max(queries.values())
    for graph in capacity.mixed_graphs:
        if tokens <= graph.tokens and most_paged <= graph.paged and most_queries <= graph.query_tiles:
            return graph.tokens if max(context.values()) <= graph.context_tiles else 0
    return 0
