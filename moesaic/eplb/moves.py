"""From two placements to the copies that turn one into the other."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from moesaic.eplb.placement import Cluster, Placement


class Move(NamedTuple):
    """Copy an expert between two slots of a layer. `source` is read as it was before any of the layer's moves."""

    source: int
    target: int


def layer_moves(old: Placement, new: Placement, layer: int, cluster: Cluster) -> list[Move]:
    """One move for each slot that changes, from the nearest replica, and among those from the least busy sender."""
    before, after = old.table[layer], new.table[layer]
    per_rank, per_node = old.slots // cluster.ranks, old.slots // cluster.nodes
    sent: Counter[int] = Counter()
    moves = []
    for target in np.flatnonzero(before != after).tolist():
        _, remote, _, source = min(
            (
                slot // per_node != target // per_node,
                slot // per_rank != target // per_rank,
                sent[slot // per_rank],
                slot,
            )
            for slot in np.flatnonzero(before == after[target]).tolist()
        )
        sent[source // per_rank] += remote
        moves.append(Move(source, target))
    return moves
