"""Ranks of two slots, as in wide decode deployments.

The best table pairs the n-th heaviest replica with the n-th lightest, so what is left to choose is the replicas.
Single changes get stuck here, because relieving one rank nearly always overloads another.
"""

import numpy as np

from moesaic.eplb.placement import replica_counts

STEPS = 24
TRIALS = 16
SHARPNESS = 200


def split_for_pairs(loads: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Better replica `counts` [rows, experts], with the same totals.

    A heavy replica needs a light partner, and halving a light expert makes two. So each step tries handing one
    of the least needed replicas to one of the heaviest or lightest experts, and keeps the best trial.
    """
    if (counts == 1).all():
        return counts
    rows, trial = np.arange(len(loads))[:, None], np.arange(TRIALS)
    by_load = np.argsort(loads, axis=1, kind="stable")
    random = np.random.RandomState(0)  # this generator's stream is the same in every numpy release
    for _ in range(STEPS):
        by_need = np.argsort(np.where(counts > 1, loads / np.maximum(counts - 1, 1), np.inf), axis=1, kind="stable")
        givers = by_need[rows, (random.geometric(0.5, TRIALS) - 1) % (counts > 1).sum(1, keepdims=True)]
        depth = random.geometric(0.1, TRIALS)
        takers = by_load[:, np.where(trial % 2, depth - 1, -depth) % loads.shape[1]]
        takers[:, 0] = givers[:, 0]  # the first trial changes nothing
        trials = counts[:, None].repeat(TRIALS, axis=1)
        trials[rows, trial, givers] -= 1
        trials[rows, trial, takers] += 1
        counts = trials[rows[:, 0], _heaviest_pair(loads[:, None], trials).argmin(1)]
    return counts


def _heaviest_pair(loads: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A smooth maximum over the pairs, so that relieving any heavy one counts."""
    replicas = (loads / counts).astype(np.float32).repeat(counts.ravel()).reshape(*counts.shape[:-1], -1)
    light, heavy = np.split(np.sort(replicas), 2, axis=-1)
    pairs = light + heavy[..., ::-1]
    largest = pairs.max(-1, keepdims=True) + np.finfo(np.float32).tiny
    return np.log(largest[..., 0]) + np.log1p(np.exp(SHARPNESS * (pairs / largest - 1)).sum(-1)) / SHARPNESS


def repair_pairs(loads: np.ndarray, table: np.ndarray, prices: np.ndarray, nodes: int, slack: float) -> np.ndarray:
    """Change few pairs, inside each node, until no rank is more than `slack` above the best that pairing can do.

    Heavier replicas choose first. Whatever partner suits one also suits the lighter ones, so no choice is a dead end.
    """
    table, rows, slots = table.copy(), np.arange(len(table))[:, None], np.arange(table.shape[1])
    each = loads / replica_counts(table, loads.shape[1])
    ordered = np.sort(each[rows, table].reshape(len(table), nodes, -1))
    limit = (ordered + ordered[..., ::-1]).max((1, 2))[:, None] * (1 + slack + 1e-9)
    move = prices.max(where=np.isfinite(prices), initial=0) + 1e-12
    settled = np.zeros(table.shape, bool)
    for _ in range(table.shape[1] // 2):
        weight = each[rows, table]
        partner = weight[:, slots ^ 1]
        over = weight + partner > limit
        if not over.any():
            break
        heavy = np.where(over, weight, -1).argmax(1)[:, None]
        settled |= (np.maximum(weight, partner) > weight[rows, heavy]) | (slots // 2 == heavy // 2)
        leaving, paid = table[rows, heavy ^ 1], prices[rows, slots // 2, table]
        cost = prices[rows, heavy // 2, table] + prices[rows, slots // 2, leaving] - paid
        # A rank that the trade overloads will need a move of its own, and the more so the heavier it gets.
        after = (partner + weight[rows, heavy ^ 1]) / limit
        cost += move * (np.where(after > 1, after, -0.1 * after) - over)
        cost[settled | (weight + weight[rows, heavy] > limit)] = np.inf
        chosen = np.where(over.any(1), cost.argmin(1), heavy[:, 0] ^ 1)[:, None]
        table[rows, heavy ^ 1], table[rows, chosen] = table[rows, chosen], leaving
    return table
