import itertools

import numpy as np
import pytest

from moesaic.eplb.moves import Move, layer_moves
from moesaic.eplb.placement import Cluster, Placement
from moesaic.eplb.planner import plan, replan

pytestmark = pytest.mark.filterwarnings("error")  # an overflow or a NaN would quietly spoil the search


def random_loads(random, layers, experts):
    kinds = [
        lambda: random.lognormal(0, 0.8, experts),
        lambda: random.lognormal(0, 8, experts),
        lambda: random.integers(0, 3, experts),
        lambda: np.ones(experts),
        lambda: np.zeros(experts),
        lambda: np.eye(experts)[random.integers(experts)] * 1e15,
    ]
    return np.array([kinds[kind]() for kind in random.integers(len(kinds), size=layers)], float)


def random_case(seed):
    random = np.random.default_rng(seed)
    nodes, per_node, groups_per_node, per_group = random.integers(1, [4, 6, 4, 4]).tolist()
    cluster = Cluster(nodes * per_node, nodes, nodes * groups_per_node if seed % 2 else None)
    experts = nodes * groups_per_node * per_group
    slots = (-(-experts // cluster.ranks) + int(random.integers(3))) * cluster.ranks
    return random, cluster, experts, slots


def random_placement(random, layers, experts, slots):
    rows = [np.concatenate([np.arange(experts), random.integers(experts, size=slots - experts)]) for _ in range(layers)]
    return Placement(random.permuted(rows, axis=1), experts)


def largest_load(row, loads, ranks):
    """Worked out apart from Placement's arithmetic."""
    row, size = list(row), len(row) // ranks
    return max(sum(loads[e] / row.count(e) for e in row[start : start + size]) for start in range(0, len(row), size))


def assert_valid(row, cluster, experts, slots):
    assert len(row) == slots and set(row) == set(range(experts))
    if cluster.groups:
        groups = [set(node // (experts // cluster.groups)) for node in np.split(row, cluster.nodes)]
        assert [len(on_node) for on_node in groups] == [cluster.groups // cluster.nodes] * cluster.nodes


@pytest.mark.parametrize("seed", range(120))
def test_plans_are_valid_and_their_moves_turn_the_old_table_into_the_new(seed):
    random, cluster, experts, slots = random_case(seed)
    first, second = random_loads(random, 8, experts), random_loads(random, 8, experts)
    planned = plan(first, cluster, slots)
    assert np.array_equal(planned.table, plan(first, cluster, slots).table)
    for row in planned.table:
        assert_valid(row, cluster, experts, slots)

    for old in (planned, random_placement(random, 8, experts, slots)):
        new = replan(second, cluster, old, min_gain=random.choice([0, 0.07, 1]))
        assert new.version == old.version + 1
        for layer, (before, after, loads) in enumerate(zip(old.table, new.table, second, strict=True)):
            moves, row = layer_moves(old, new, layer, cluster), before.copy()
            for source, target in moves:
                row[target] = before[source]
            assert np.array_equal(row, after) and len(moves) == (before != after).sum()
            if not loads.any():
                assert not moves
                continue
            assert_valid(after, cluster, experts, slots)
            if moves and (old is planned or not cluster.groups):
                assert largest_load(after, loads, cluster.ranks) < largest_load(before, loads, cluster.ranks)
            for had, has in zip(np.split(before, cluster.ranks), np.split(after, cluster.ranks), strict=True):
                assert not set(had[had != has]) & set(has[had != has]), "an expert changed slots inside its rank"


@pytest.mark.parametrize(("experts", "slots", "ranks"), [(5, 6, 2), (5, 6, 3), (4, 6, 3), (4, 6, 6), (6, 6, 2)])
def test_small_plans_are_close_to_the_best_of_all_tables(experts, slots, ranks):
    loads = np.random.default_rng(0).lognormal(0, 0.8, (20, experts))
    rows = [row for row in itertools.product(range(experts), repeat=slots) if len(set(row)) == experts]
    every = Placement(rows, experts)
    best = np.array([every.rank_loads(layer[None], ranks).max(1).min() for layer in loads])
    planned = plan(loads, Cluster(ranks), slots).table
    ours = np.array([largest_load(row, layer, ranks) for row, layer in zip(planned, loads, strict=True)])
    assert (ours >= best - 1e-9).all() and (best / ours).mean() > 0.98


@pytest.mark.parametrize("cluster", [Cluster(32, 4, 8), Cluster(32, 4), Cluster(72, 9), Cluster(144, 18)], ids=str)
def test_a_warm_start_nearly_matches_a_new_plan_with_few_moves(cluster):
    random, ranks = np.random.default_rng(0), cluster.ranks
    first = random.lognormal(0, 0.7, (12, 256))
    second = first * random.lognormal(0, 0.2, first.shape)
    old = plan(first, cluster, 288)
    new, fresh = replan(second, cluster, old), plan(second, cluster, 288)
    assert old.balance(second, ranks) + 0.03 < new.balance(second, ranks)
    assert new.balance(second, ranks) > fresh.balance(second, ranks) - 0.025
    assert new.moved_from(old, ranks).mean() < 0.25 < fresh.moved_from(old, ranks).mean()
    assert replan(first, cluster, old).moved_from(old, ranks).max() == 0
    assert replan(second, cluster, old, min_gain=50).moved_from(old, ranks).max() == 0


def test_a_warm_start_prefers_moves_inside_a_node():
    # Ranks 1 and 2 have the same room, but only rank 3's neighbour, rank 2, is on its node.
    loads = np.array([[2, 2, 2, 1, 1, 2, 1, 1, 2, 3, 3, 2]], float)
    old = Placement.in_order(1, 12, 12)
    new = replan(loads, Cluster(4, nodes=2), old)
    assert new.rank_loads(loads, 4).tolist() == [[6, 4, 6, 6]]
    assert new.moved_from(old, 2) == 0


def test_moves_come_from_the_nearest_replica_and_then_the_least_busy_rank():
    cluster = Cluster(4, nodes=2)
    old = Placement([[0, 1, 0, 2, 3, 1, 3, 2]], 4)

    def moves(row):
        return layer_moves(old, Placement([row], 4), 0, cluster)

    assert moves([0, 1, 0, 0, 3, 1, 3, 2]) == [Move(2, 3)]
    assert moves([0, 1, 0, 2, 3, 1, 3, 1]) == [Move(5, 7)]
    assert moves([0, 1, 0, 2, 3, 0, 3, 0]) == [Move(0, 5), Move(2, 7)]


def test_balance_and_moved_on_a_worked_example():
    loads = np.array([[0, 0, 0], [6, 3, 1]], float)
    placement = Placement([[0, 1, 2, 0], [0, 1, 2, 0]], 3)
    assert placement.rank_loads(loads, 2).tolist() == [[0, 0], [6, 4]]
    assert placement.balance(loads, 2) == pytest.approx(5 / 6)
    assert Placement([[1, 0, 0, 2], [0, 0, 2, 1]], 3).moved_from(placement, 2).tolist() == [0, 0.25]
    with pytest.raises(ValueError, match="read-only"):
        placement.table[0, 0] = 1
