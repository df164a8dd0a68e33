"""Sparse attention's work lists.

Tokens are scored and attend a slab at a time, so memory does not grow with context.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from moesaic.arithmetic import ceil_div, round_up
from moesaic.attention.kv_splits import SplitLists, bind_kv_splits, cut_kv_splits, whole_contexts
from moesaic.attention.metadata import Integers, TopKIndices
from moesaic.attention.mla import Mla
from moesaic.attention.runs import Runs
from moesaic.config.model import IndexerSpec
from moesaic.kernels.operands import PREFILL_TILE

SLAB_TOKENS = 1024
SLAB_SCORES = 1 << 26
UNIT = 16  # of slabs and of rows of scores, which keeps them aligned
POSITION_SLACK = 64  # by how much a position on the device may exceed the host's
MOST_MASKED = 1 << 15  # positions; bounds the masks' memory


def _columns(positions: int) -> int:
    return round_up(positions + POSITION_SLACK, UNIT)


def _slab_units(columns: int) -> int:
    return max(min(SLAB_SCORES // columns, SLAB_TOKENS) // UNIT, 1)


def cut_slabs(first: int, end: int, columns: int) -> list[slice]:
    units = ceil_div(end - first, UNIT)
    count = ceil_div(units, _slab_units(columns))
    edges = [*(first + units * slab // count * UNIT for slab in range(count)), end]
    return [slice(*pair) for pair in pairwise(edges)]


def topk_bytes(indexer: IndexerSpec, tokens: int, context: int) -> int:
    """Every token's slots, mask and index queries, and one slab's scores with as many candidates."""
    scores = min(_slab_units(_columns(context)) * UNIT, tokens) * _columns(context)
    return tokens * (8 * indexer.top_k + MOST_MASKED // 4 + 4 * indexer.heads * indexer.head_dim) + 8 * scores


class Slabs(NamedTuple):
    """`TopKIndices` on the host."""

    paged: list[slice]
    kv_splits: list[SplitLists]  # of each paged slab
    masked: list[slice]
    columns: int


class SlabPlanner:
    def __init__(self, mla: Mla, kv_cache: Tensor, positions: int) -> None:
        """`positions` is as many as a request can have."""
        spec = mla.spec
        assert spec.indexer is not None
        self._mla, self._kv_cache, self._positions = mla, kv_cache, positions
        self.top_k = spec.indexer.top_k
        cost = mla.kernels.selected_cost(mla.heads, (spec.nope_dim, spec.v_dim), kv_cache)
        cost *= (2 * spec.kv_rank + spec.rope.dim) / (spec.nope_dim + spec.rope.dim + spec.v_dim)
        # Up to here, prefill's expanded heads attend to a whole context faster than absorbed ones to the top-k.
        # Masks cost every token before it something, so a short stretch is not worth them.
        self.reach = max(min(int(self.top_k * cost), MOST_MASKED), self.top_k) if cost > 1.25 else self.top_k

    def divide(self, runs: Runs, paged: np.ndarray, masks: bool) -> tuple[Runs, np.ndarray]:
        """The same tokens in the same order, with those from `reach` on paged however long their run.

        A graph has no `masks`, so there prefill takes only the tokens that see their whole context.
        """
        reach = self.reach if masks else self.top_k
        return runs.divide(np.where(paged, 0, np.clip(reach - runs.starts, 0, runs.counts)))

    def cut(self, positions: Integers, paged: int, fixed_shapes: bool) -> Slabs:
        """`positions` are those of the real tokens, so padding may fill up the `paged` ones."""
        mla, kernels = self._mla, self._mla.kernels
        columns = _columns(self._positions if fixed_shapes else int(positions.max(initial=0)) + 1)
        workers = kernels.selected_workers(paged, mla.heads, mla.query_size, self._kv_cache)
        cut = whole_contexts if kernels.invariant else cut_kv_splits
        slabs, kv_splits = cut_slabs(0, paged, columns), []
        for slab in slabs:
            last_entries = np.minimum(positions[slab], self.top_k - 1)
            kv_splits.append(cut(np.arange(len(last_entries)), last_entries, slab.stop - slab.start, workers))
        masks = positions[paged:].max(initial=0) >= self.top_k
        return Slabs(slabs, kv_splits, cut_slabs(paged, len(positions), columns) if masks else [], columns)

    def bind(self, slabs: Slabs, uploaded: Iterator[Tensor]) -> TopKIndices:
        paged = [(slab, bind_kv_splits(uploaded)) for slab in slabs.paged]
        return TopKIndices(paged, slabs.masked, slabs.columns, mask_words=round_up(self.reach, PREFILL_TILE) // 32)
