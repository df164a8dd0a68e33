"""Which of an expert's replicas a rank sends each token to."""

from typing import NamedTuple

import numpy as np

from moesaic.eplb.placement import Cluster, copy_numbers


class Turns(NamedTuple):
    """One rank's table for one layer. Expert e's tokens take entries `starts[e]` to `starts[e + 1] - 1` in turn."""

    starts: np.ndarray  # [experts + 1]
    # [2, slots]. The first row names every replica once. The second favours near ones, and is even over all ranks
    # together, provided that they have as many tokens each.
    slots: np.ndarray


def replica_turns(row: np.ndarray, cluster: Cluster, rank: int) -> Turns:
    """`row` is the expert in each slot of a layer."""
    copies, even = np.bincount(row), np.argsort(row, kind="stable")
    starts, experts = np.append(0, copies.cumsum()), row[even]
    near, replicated = even.copy(), copies[experts] > 1
    near[replicated] = _nearest(row, even[replicated], cluster)[rank]
    # Each rank begins at another entry, or steps of a single token would all go to the first.
    rotated = starts[experts] + (np.arange(len(row)) + rank) % copies[experts]
    return Turns(starts, np.stack([even[rotated], near[rotated]]))


def _nearest(row: np.ndarray, slots: np.ndarray, cluster: Cluster) -> np.ndarray:
    """[ranks, entries]: deals out each of `slots` as often as there are ranks, to its own rank and node first."""
    ranks = cluster.ranks
    offers, askers = np.tile(slots, ranks), np.arange(ranks).repeat(len(slots))
    experts, homes = row[offers], offers // (len(row) // ranks)
    dealt = np.empty_like(offers)
    asking = offered = np.arange(len(offers))
    for reach in (1, cluster.ranks_per_node, ranks):
        keys = (experts[left] * ranks + at[left] // reach for left, at in ((asking, askers), (offered, homes)))
        wanted, given = (key * len(offers) + copy_numbers(key[None])[0] for key in keys)
        _, asks, gifts = np.intersect1d(wanted, given, assume_unique=True, return_indices=True)
        dealt[asking[asks]] = offers[offered[gifts]]
        asking, offered = np.delete(asking, asks), np.delete(offered, gifts)
    return dealt.reshape(ranks, -1)
