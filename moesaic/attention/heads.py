"""Which heads a rank holds, where they come in groups: those of GQA's KV heads, or of a grouped output projection."""

from typing import NamedTuple

from moesaic.config.layout import share
from moesaic.parallel.groups import Group


class HeadShard(NamedTuple):
    queries: range
    keys: range


def shard_heads(heads: int, kv_heads: int, group: Group) -> HeadShard:
    """With more ranks than KV heads, several ranks hold a copy of one and share out its query heads."""
    per_key = heads // kv_heads
    if group.size <= kv_heads:
        keys = share(kv_heads, group.size, group.rank)
        return HeadShard(range(keys.start * per_key, keys.stop * per_key), keys)
    copies = group.size // kv_heads
    key, copy = divmod(group.rank, copies)
    within = share(per_key, copies, copy)
    return HeadShard(range(key * per_key + within.start, key * per_key + within.stop), range(key, key + 1))
