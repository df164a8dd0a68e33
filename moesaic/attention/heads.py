"""Which of GQA's heads a rank holds."""

from typing import NamedTuple

from moesaic.config.layout import share
from moesaic.config.model import GqaSpec
from moesaic.parallel.groups import Group


class HeadShard(NamedTuple):
    queries: range
    keys: range


def shard_heads(spec: GqaSpec, group: Group) -> HeadShard:
    """With more ranks than KV heads, several ranks hold a copy of one and share out its query heads."""
    per_key = spec.heads // spec.kv_heads
    if group.size <= spec.kv_heads:
        keys = share(spec.kv_heads, group.size, group.rank)
        return HeadShard(range(keys.start * per_key, keys.stop * per_key), keys)
    copies = group.size // spec.kv_heads
    key, copy = divmod(group.rank, copies)
    within = share(per_key, copies, copy)
    return HeadShard(range(key * per_key + within.start, key * per_key + within.stop), range(key, key + 1))
