"""From loads to a placement: from scratch, or by changing as little of the current one as pays."""

import numpy as np

from moesaic.eplb.pairs import repair_pairs, split_for_pairs
from moesaic.eplb.placement import Cluster, Placement, copy_numbers, replica_counts
from moesaic.eplb.search import improve

MIN_GAIN = 0.07  # moving a share of a layer's slots must lower its largest load by this much of that share
FAR = 1.5  # what a move between nodes costs, against one inside a node
EMPTY = -1


def plan(loads: np.ndarray, cluster: Cluster, slots: int) -> Placement:
    """Place experts with `loads` [layers, experts] in `slots` slots a layer."""
    layers, experts = loads.shape
    cluster.check(experts, slots)
    loads = _normalised(loads)
    allowed = np.ones((layers, 1, experts), bool)
    if cluster.groups:
        by_group = loads.reshape(layers, cluster.groups, -1).sum(2)
        order = plan(by_group, Cluster(cluster.nodes), cluster.groups).table
        allowed = _experts_of_nodes(order, cluster.nodes, experts)
    table = _starting_table(loads, np.full((layers, slots), EMPTY), allowed, cluster.ranks)
    prices = np.where(allowed, 0, np.inf).repeat(cluster.ranks // allowed.shape[1], axis=1)
    return Placement(improve(loads, table, prices), experts)


def replan(
    loads: np.ndarray, cluster: Cluster, old: Placement, min_gain: float = MIN_GAIN, sampled: bool = False
) -> Placement:
    """The successor of `old` for new `loads`. Idle layers, and experts that stay on a rank, keep their slots.

    `sampled` loads are counts of tokens, and a layer stays as it is unless it gains more than their noise.
    """
    layers, experts = loads.shape
    cluster.check(experts, old.slots)
    # By chance alone, the busiest of equally loaded ranks is about this much above the mean.
    noise = np.sqrt(2 * np.log(cluster.ranks) * cluster.ranks / loads.sum(1).clip(1)) * sampled
    idle, loads = ~loads.any(1), _normalised(loads)
    on_node = old.held(cluster.nodes)
    allowed = np.ones((layers, 1, experts), bool)
    if cluster.groups:
        by_group = loads.reshape(layers, cluster.groups, -1).sum(2)
        present = (on_node > 0).reshape(layers, cluster.nodes, cluster.groups, -1).mean(3)
        order = improve(by_group, _current_groups(present), (1 - present) * FAR * min_gain / cluster.groups)
        allowed = _experts_of_nodes(order, cluster.nodes, experts)
    distance = np.where(on_node > 0, 1, FAR).repeat(cluster.ranks_per_node, axis=1) * (old.held(cluster.ranks) == 0)
    prices = np.where(
        allowed.repeat(cluster.ranks // allowed.shape[1], axis=1), distance * min_gain / old.slots, np.inf
    )
    table = _starting_table(loads, old.table, allowed, cluster.ranks)
    if old.slots == 2 * cluster.ranks:
        new = Placement(repair_pairs(loads, table, prices, allowed.shape[1], slack=min_gain / 8), experts)
    else:
        new = Placement(improve(loads, table, prices), experts)

    gain = np.log(old.rank_loads(loads, cluster.ranks).max(1) / new.rank_loads(loads, cluster.ranks).max(1))
    stay = gain <= np.maximum(min_gain * new.moved_from(old, cluster.ranks), np.log1p(noise)) + 1e-9
    if cluster.groups:
        stay &= ((present > 0).sum(2) == cluster.groups // cluster.nodes).all(1)  # else gather groups at any cost
    table = np.where((stay | idle)[:, None], old.table, new.table)
    return Placement(_keep_slots(old.table, table, cluster.ranks), experts, old.version + 1)


def _normalised(loads: np.ndarray) -> np.ndarray:
    """Each layer's largest load becomes one. A layer without load counts as even."""
    loads = np.where(loads.any(1, keepdims=True), loads, 1.0)
    return loads / loads.max(1, keepdims=True)


def _experts_of_nodes(group_order: np.ndarray, nodes: int, experts: int) -> np.ndarray:
    """[layers, nodes, experts]: whether the expert's group lives on the node."""
    groups = group_order.shape[1]
    return Placement(group_order, groups).held(nodes).repeat(experts // groups, axis=2) > 0


def _current_groups(present: np.ndarray) -> np.ndarray:
    """[layers, groups] in node order: each group goes to the node that has most of it and still has room."""
    layers, nodes, groups = present.shape
    present, rows = present.copy(), np.arange(layers)
    home, room = np.empty((layers, groups), int), np.full((layers, nodes), groups // nodes)
    for _ in range(groups):
        node, group = np.divmod(np.where(room[:, :, None], present, -1).reshape(layers, -1).argmax(1), groups)
        home[rows, group], present[rows, :, group] = node, -1
        room[rows, node] -= 1
    return np.argsort(home, axis=1, kind="stable")


def _starting_table(loads: np.ndarray, old: np.ndarray, allowed: np.ndarray, ranks: int) -> np.ndarray:
    """A table in which each node holds just the experts `allowed` there, keeping what it can of `old`."""
    layers, nodes, experts = allowed.shape
    # From here on a row is one node's part of a layer, and experts are numbered within it.
    allowed = allowed.reshape(-1, experts)
    members = np.nonzero(allowed)[1].reshape(len(allowed), -1)
    rows = np.arange(len(allowed))[:, None]
    loads = loads[rows // nodes, members]
    old = old.reshape(len(allowed), -1)
    table = np.where(allowed[rows, old] & (old != EMPTY), allowed.cumsum(1)[rows, old] - 1, EMPTY)
    slots, copy = table.shape[1], copy_numbers(table)
    if slots * nodes == 2 * ranks:
        counts = split_for_pairs(loads, _split_heaviest(loads, np.ones(loads.shape, int), slots))
        table[copy >= counts[rows, table]] = EMPTY
    else:
        spare = (table != EMPTY) & (copy > 0)
        table[spare & (spare.cumsum(1) > slots - members.shape[1])] = EMPTY
        counts = _split_heaviest(loads, np.maximum(_held(table, members.shape[1]), 1), slots)
    return members[rows, _fill(loads, counts, table, ranks // nodes)].reshape(layers, -1)


def _split_heaviest(loads: np.ndarray, counts: np.ndarray, slots: int) -> np.ndarray:
    """Add to `counts` [rows, experts] until they fill `slots`, keeping the heaviest replica as light as can be."""
    counts, rows = counts.copy(), np.arange(len(counts))
    while (spare := counts.sum(1) < slots).any():
        counts[rows, (loads / counts).argmax(1)] += spare
    return counts


def _held(table: np.ndarray, experts: int) -> np.ndarray:
    return replica_counts(table - EMPTY, experts + 1)[:, 1:]


def _fill(loads: np.ndarray, counts: np.ndarray, table: np.ndarray, ranks: int) -> np.ndarray:
    """Put the replicas that `table` lacks in its empty slots, heaviest first, each on the lightest rank with room."""
    rows, each = np.arange(len(table)), loads / counts
    waiting = counts - _held(table, loads.shape[1])
    by_rank = table.reshape(len(table), ranks, -1).copy()
    rank_loads = (each[rows[:, None, None], by_rank] * (by_rank != EMPTY)).sum(2)
    rank_loads[(by_rank != EMPTY).all(2)] = np.inf
    queue = np.where(waiting, each, -1)
    for _ in range(waiting.sum(1).max()):
        expert, rank = queue.argmax(1), rank_loads.argmin(1)
        row = np.flatnonzero(waiting[rows, expert])
        expert, rank = expert[row], rank[row]
        empty = by_rank[row, rank] == EMPTY
        by_rank[row, rank, empty.argmax(1)] = expert
        rank_loads[row, rank] += np.where(empty.sum(1) > 1, each[row, expert], np.inf)
        waiting[row, expert] -= 1
        queue[row, expert] = np.where(waiting[row, expert], each[row, expert], -1)
    return by_rank.reshape(table.shape)


def _keep_slots(old: np.ndarray, new: np.ndarray, ranks: int) -> np.ndarray:
    """Reorder each rank's slots in `new`, so that the experts it already had are where they were."""

    def identities(table: np.ndarray) -> np.ndarray:
        by_rank = table.reshape(len(table) * ranks, -1)
        replica = by_rank * by_rank.shape[1] + copy_numbers(by_rank)
        return (replica * len(by_rank) + np.arange(len(by_rank))[:, None]).reshape(table.shape)

    before, after = identities(old), identities(new)
    result = old.copy()
    result[~np.isin(before, after)] = new[~np.isin(after, before)]
    return result
