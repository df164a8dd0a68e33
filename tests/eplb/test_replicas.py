"""Choosing among an expert's replicas."""

from collections import Counter

import numpy as np
import pytest

from moesaic.eplb.placement import Cluster
from moesaic.eplb.replicas import replica_turns


def random_cases():
    rng = np.random.default_rng(0)
    for _ in range(60):
        nodes, per_node, per_rank = rng.integers(1, 5, 3)
        slots = nodes * per_node * per_rank
        experts = rng.integers(1, slots + 1)
        row = rng.permutation(np.append(np.arange(experts), rng.integers(experts, size=slots - experts)))
        yield row, Cluster(nodes * per_node, nodes)


def test_replicas_share_equally_whether_or_not_near_ones_are_favoured():
    for row, cluster in random_cases():
        tables = [replica_turns(row, cluster, rank) for rank in range(cluster.ranks)]
        for starts, slots in tables:
            assert (row[slots] == np.repeat(np.arange(len(starts) - 1), np.diff(starts))).all()
            assert sorted(slots[0]) == list(range(len(row)))
        assert (np.bincount(np.concatenate([slots[1] for _, slots in tables])) == cluster.ranks).all()


def test_no_even_share_keeps_more_tokens_on_their_rank_or_node():
    for row, cluster in random_cases():
        homes, copies = np.arange(len(row)) // (len(row) // cluster.ranks), np.bincount(row)
        chosen = [homes[replica_turns(row, cluster, rank).slots[1]] for rank in range(cluster.ranks)]
        for reach in (1, cluster.ranks_per_node):
            kept = sum((each // reach == rank // reach).sum() for rank, each in enumerate(chosen))
            # What stays is at most what those ranks send, and at most the fair share of the replicas that they hold.
            held = Counter(zip(row, homes // reach, strict=True))
            assert kept == sum(min(reach * copies[e], count * cluster.ranks) for (e, _), count in held.items())


@pytest.mark.parametrize("near", [0, 1])
def test_steps_of_one_token_a_rank_are_shared_too(near):
    row, cluster = np.array([0, 1, 0, 2, 3, 4, 5, 6]), Cluster(4)
    assert sorted(replica_turns(row, cluster, rank).slots[near, 0] for rank in range(4)) == [0, 0, 2, 2]
