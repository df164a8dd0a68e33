"""Local search for a table whose busiest rank is light, run on all layers at once.

The largest rank load is a poor guide, since most useful changes leave it alone. The search lowers a smooth stand-in:
the *pressure*, the sum over ranks of exp(sharpness * load / largest load). A rank's term is a product over its slots,
so the effect of every candidate change comes out of one small matrix product.
"""

import numpy as np

from moesaic.eplb.placement import replica_counts, sum_by_expert

# The blunt round evens out all heavy ranks; the sharp one sees only the heaviest. One change can at most treble a
# rank's load, and exp(3 * 200) still fits a float64.
SHARPNESS = (40, 200)
LEAST_STEP = 1e-3  # of the log pressure; smaller gains are not worth the time


def improve(loads: np.ndarray, table: np.ndarray, prices: np.ndarray) -> np.ndarray:
    """Change `table` [layers, slots] for as long as a change gains more than it costs.

    `prices` [layers, ranks, experts] is the cost of holding an expert on a rank, as a share of the largest load;
    infinity forbids it. Every row of `loads` [layers, experts] must have some load.
    """
    table = table.copy()
    for sharpness in SHARPNESS:
        layers = np.arange(len(table))
        while len(layers):
            step = _Step(loads[layers], table[layers], prices, layers, sharpness)
            candidates = np.stack([step.table, step.best_swap(), step.best_new_replica(), step.best_replacement()])
            scores = np.stack([step.score(candidate) for candidate in candidates])
            scores[0] -= LEAST_STEP
            best = scores.argmin(0)
            table[layers] = candidates[best, np.arange(len(layers))]
            layers = layers[best > 0]
    return table


class _Step:
    """The changes that could relieve the heaviest rank of each layer."""

    def __init__(
        self, loads: np.ndarray, table: np.ndarray, prices: np.ndarray, layers: np.ndarray, sharpness: float
    ) -> None:
        _, self.ranks, self.experts = prices.shape
        self.table, self.prices, self.layers, self.sharpness = table, prices, layers[:, None], sharpness
        self.rows = rows = np.arange(len(table))[:, None]
        per_rank = table.shape[1] // self.ranks
        self.slot_rank = np.arange(table.shape[1]) // per_rank
        self.counts = counts = replica_counts(table, self.experts)
        rank_loads = self._by_rank((loads / counts)[rows, table])
        self.heavy = rank_loads.argmax(1)[:, None]
        self.heavy_slots = self.heavy * per_rank + np.arange(per_rank)

        # Loads are exponents from here on, and the pressure is scaled to one.
        scale = sharpness / rank_loads.max(1, keepdims=True)
        self.loads = loads = loads * scale
        terms = np.exp(rank_loads * scale)
        self.term = (terms / terms.sum(1, keepdims=True))[:, self.slot_rank]  # of each slot's rank
        self.factor = np.exp(loads / counts)[rows, table]  # by which each slot multiplies that term
        self.paid = prices[self.layers, self.slot_rank, table] * sharpness

        # What a replica more or less does to the ranks that hold the others. These estimates leave out that two
        # affected slots may share a rank, so `score` has the last word.
        holders = sum_by_expert(table, self.experts, self.term)
        self.new_factor = np.exp(loads / (counts + 1))
        self.after_adding = holders * np.expm1(-loads / (counts * (counts + 1)))
        growth = np.expm1(loads / np.maximum(counts * (counts - 1), 1) * (counts > 1))[rows, table]
        after_removing = (holders[rows, table] - self.term) * growth - self.term - self.paid
        self.after_removing = np.where(counts[rows, table] > 1, after_removing, np.inf)

    def _by_rank(self, by_slot: np.ndarray) -> np.ndarray:
        return np.einsum("lrs->lr", by_slot.reshape(len(by_slot), self.ranks, -1))

    def _price_elsewhere(self) -> np.ndarray:
        """[layers, the heavy rank's slots, slots]: of holding each of its experts in each slot."""
        held = self.table[self.rows, self.heavy_slots]
        prices = self.prices[self.layers, :, held] * self.sharpness
        prices[self.rows, :, self.heavy] = np.inf
        return prices.repeat(held.shape[1], axis=2)

    def score(self, table: np.ndarray) -> np.ndarray:
        """The exact log pressure of a table, plus its price."""
        counts = replica_counts(table, self.experts)
        exponents = self._by_rank((self.loads / np.maximum(counts, 1))[self.rows, table])
        price = self.prices[self.layers, self.slot_rank, table].sum(1) * self.sharpness
        return np.where(counts.all(1), np.log(np.exp(exponents).sum(1)) + price, np.inf)

    def best_swap(self) -> np.ndarray:
        """Trade one of the heavy rank's experts for another rank's."""
        rows, table, mine = self.rows, self.table, self.heavy_slots
        rest, alone = self.term / self.factor, -self.term - self.paid
        change = np.stack([rest[rows, mine], self.factor[rows, mine]], 2) @ np.stack([self.factor, rest], 1)
        change += self._price_elsewhere()
        price_here = self.prices[self.layers, self.heavy, table] * self.sharpness
        own, other = _lowest(change, alone[rows, mine], alone + price_here)
        own = mine[rows, own]
        result = table.copy()
        result[rows, own], result[rows, other] = table[rows, other], table[rows, own]
        return result

    def best_new_replica(self) -> np.ndarray:
        """Give one of the heavy rank's experts another replica, in a slot whose expert can spare it."""
        rows = self.rows
        held = self.table[rows, self.heavy_slots]
        change = self.new_factor[rows, held][:, :, None] * (self.term / self.factor)[:, None]
        change += self._price_elsewhere()
        own, slot = _lowest(change, self.after_adding[rows, held], self.after_removing)
        result = self.table.copy()
        result[rows, slot] = held[rows, own]
        return result

    def best_replacement(self) -> np.ndarray:
        """Fill one of the heavy rank's slots with a new replica of a lighter expert."""
        rows, mine = self.rows, self.heavy_slots
        change = (self.term / self.factor)[rows, mine][:, :, None] * self.new_factor[:, None]
        adding = self.after_adding + self.prices[self.layers, self.heavy][:, 0] * self.sharpness
        adding[rows, self.table[rows, mine]] = np.inf
        own, expert = _lowest(change, self.after_removing[rows, mine], adding)
        result = self.table.copy()
        result[rows, mine[rows, own]] = expert
        return result


def _lowest(pairs: np.ndarray, by_row: np.ndarray, by_column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's row and column, as [layers, 1], where the three add up to the least. Overwrites `pairs`."""
    pairs += by_row[:, :, None]
    pairs += by_column[:, None]
    return np.divmod(pairs.reshape(len(pairs), -1).argmin(1)[:, None], pairs.shape[2])
