"""Split-KV decoding's work lists: contexts are cut so that every SM gets an equal share, whatever their lengths."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.attention.metadata import Integers
from moesaic.kernels.operands import (
    KV_SPLIT_UNIT,
    MAX_FIXED_KV_SPLITS,
    SPAN_BEGIN,
    SPAN_END,
    SPAN_ROW,
    SPAN_TOKEN,
    KvSplits,
)

WHOLE_CONTEXT_SLACK = 1.05  # cutting contexts and merging them costs about this much of an even share
START_UP_UNITS = 2  # starting on a split takes about as long as this many units of it
_DOUBLING_UNITS = tuple(4**power for power in range(1, MAX_FIXED_KV_SPLITS.bit_length()))


class SplitLists(NamedTuple):
    """`KvSplits` on the host."""

    spans: Integers
    of_worker: Integers
    of_token: Integers


def bind_kv_splits(uploaded: Iterator[Tensor], coarseness: int = 1, roomy: bool = False) -> KvSplits:
    """From the next tensors, which are those of a `SplitLists`."""
    return KvSplits(next(uploaded), next(uploaded), next(uploaded), {}, coarseness, roomy)


def _cut_evenly(rows: Integers, positions: Integers, counts: Integers, tokens: int, spans: Integers) -> Integers:
    """Writes so many splits of each context to `spans`, and returns `of_token`."""
    of_token = np.zeros(tokens + 1, np.int32)
    of_token[1 : len(rows) + 1] = counts
    of_token = np.cumsum(of_token)
    owners = np.repeat(np.arange(len(rows)), counts)
    index, counts, positions = np.arange(len(owners)) - of_token[owners], counts[owners], positions[owners]
    units, used = positions // KV_SPLIT_UNIT + 1, spans[: len(owners)]
    used[:, SPAN_TOKEN] = owners
    used[:, SPAN_ROW] = rows[owners]
    used[:, SPAN_BEGIN] = index * units // counts * KV_SPLIT_UNIT
    used[:, SPAN_END] = np.minimum((index + 1) * units // counts * KV_SPLIT_UNIT, positions + 1)
    return of_token


def cut_kv_splits(rows: Integers, positions: Integers, tokens: int, workers: int) -> SplitLists:
    """The shapes depend on `tokens` and `workers` alone, as a CUDA graph needs."""
    spans = np.zeros((tokens + workers, 4), np.int32)
    if not len(rows):
        return SplitLists(spans, np.zeros(workers + 1, np.int32), np.zeros(tokens + 1, np.int32))
    units = positions // KV_SPLIT_UNIT + 1
    all_units = int(units.sum())
    total = all_units + START_UP_UNITS * len(rows)
    even_share = ceil_div(total, workers)
    # With one split for each worker there is less to merge, so that is best if no share is the longer for it.
    if len(rows) <= workers:
        for share in range(ceil_div(all_units, workers), even_share + 1):
            counts = ceil_div(units, share)
            if (splits := counts.sum()) <= workers:
                of_token = _cut_evenly(rows, positions, counts, tokens, spans)
                return SplitLists(spans, np.minimum(np.arange(workers + 1), splits), of_token)
    # Or else lay the contexts end to end, in units, each after a gap that stands for the cost of starting on it.
    # Then cut at the ends of contexts, and where one worker's share gives way to the next.
    ends = np.cumsum(units + START_UP_UNITS)
    starts = ends - units
    worker_starts = np.minimum(np.arange(workers + 1) * even_share, total)
    # Contexts of much the same length can be dealt out whole, which leaves nothing to merge.
    dealt = np.append(0, ends)[np.minimum(np.arange(workers + 1) * ceil_div(len(rows), workers), len(rows))]
    if np.diff(dealt).max() <= WHOLE_CONTEXT_SLACK * total / workers:
        worker_starts = dealt
    cuts = np.union1d(ends, worker_starts)
    owners = np.searchsorted(ends, cuts[:-1], side="right")
    kept = cuts[1:] > starts[owners]
    begins, stops, owners = cuts[:-1][kept], cuts[1:][kept], owners[kept]
    used = spans[: len(owners)]
    used[:, SPAN_TOKEN] = owners
    used[:, SPAN_ROW] = rows[owners]
    used[:, SPAN_BEGIN] = np.maximum(begins - starts[owners], 0) * KV_SPLIT_UNIT
    used[:, SPAN_END] = np.minimum((stops - starts[owners]) * KV_SPLIT_UNIT, positions[owners] + 1)
    return SplitLists(spans, np.searchsorted(begins, worker_starts), np.searchsorted(owners, np.arange(tokens + 1)))


def fixed_coarseness(heads: int) -> int:
    """A split's result grows with the heads, and an MLA context does not. Past 64 it outweighs a unit of context."""
    return 2 if heads > 64 else 1


def cut_fixed_kv_splits(
    rows: Integers, positions: Integers, tokens: int, workers: int, padded: bool = False, coarseness: int = 1
) -> SplitLists:
    """As `cut_kv_splits`, but a token's cuts depend on its position alone. `padded` leaves room for any position.

    Short splits let a few tokens fill the GPU, and long ones save many tokens the cost of starting and merging.
    About as many splits as each has units is the best compromise, and a power of two of them shares out evenly.
    """
    units = positions // KV_SPLIT_UNIT + 1
    counts = 1 << np.searchsorted(_DOUBLING_UNITS, units // coarseness, side="right")
    spans = np.zeros((max(tokens * MAX_FIXED_KV_SPLITS if padded else counts.sum(), 1), 4), np.int32)
    of_token = _cut_evenly(rows, positions, counts, tokens, spans)
    # A split goes whole to the worker in whose share its middle lies.
    used = spans[: of_token[-1]]
    costs = ceil_div(used[:, SPAN_END] - used[:, SPAN_BEGIN], KV_SPLIT_UNIT) + START_UP_UNITS
    middles = 2 * np.cumsum(costs) - costs
    return SplitLists(spans, np.searchsorted(middles * workers, 2 * costs.sum() * np.arange(workers + 1)), of_token)


def whole_contexts(rows: Integers, positions: Integers, tokens: int, workers: int) -> SplitLists:
    """As `cut_kv_splits` where token n has row n, but each is one split, so its bits do not depend on the others."""
    spans = np.zeros((tokens, 4), np.int32)
    spans[: len(rows)] = np.stack([rows, rows, 0 * rows, positions + 1], 1)
    middles = 2 * np.cumsum(positions + 1) - (positions + 1)
    of_worker = np.searchsorted(middles * workers, 2 * (positions + 1).sum() * np.arange(workers + 1))
    return SplitLists(spans, of_worker, np.minimum(np.arange(tokens + 1), len(rows)))
