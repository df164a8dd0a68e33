"""Which attention heads a rank holds, and what that makes a KV cache slot."""

from typing import NamedTuple

from moesaic.config.layout import share
from moesaic.config.model import GqaSpec, MlaSpec
from moesaic.parallel.groups import Group


class HeadShard(NamedTuple):
    queries: range
    keys: range  # GQA's key-value heads; MLA's one latent is on every rank
    query_size: int  # of a query as it meets the KV cache
    cache_width: int


def shard_heads(spec: MlaSpec | GqaSpec, group: Group) -> HeadShard:
    if isinstance(spec, MlaSpec):
        width = spec.kv_rank + spec.rope.dim
        return HeadShard(share(spec.heads, group.size, group.rank), range(1), width, width)
    per_key = spec.heads // spec.kv_heads
    if group.size <= spec.kv_heads:
        keys = share(spec.kv_heads, group.size, group.rank)
        queries = range(keys.start * per_key, keys.stop * per_key)
    else:
        copies = group.size // spec.kv_heads
        key, copy = divmod(group.rank, copies)
        within = share(per_key, copies, copy)
        keys, queries = range(key, key + 1), range(key * per_key + within.start, key * per_key + within.stop)
    return HeadShard(queries, keys, spec.head_dim, 2 * len(keys) * spec.head_dim)
