"""Sparse attention's part of a micro-batch, as the host plans it, and the memory that it takes."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from moesaic.arithmetic import ceil_div, round_up
from moesaic.attention.heads import shard_heads
from moesaic.attention.metadata import Integers, TopKIndices, cut_kv_splits
from moesaic.config.model import IndexerSpec, MlaSpec
from moesaic.kernels.operands import PREFILL_TILE, KvSplits
from moesaic.models.decoder import Decoder
from moesaic.worker.runs import Runs
from moesaic.worker.state import DeviceState

# Tokens are scored and attend a slab at a time, so that memory does not grow with the context.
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


def _uncut(rows: Integers, positions: Integers, tokens: int, workers: int) -> tuple[Integers, Integers, Integers]:
    """As `cut_kv_splits`, but each token is one split, so its bits do not depend on the others."""
    spans = np.zeros((tokens, 4), np.int32)
    spans[: len(rows)] = np.stack([rows, rows, 0 * rows, positions + 1], 1)
    middles = 2 * np.cumsum(positions + 1) - (positions + 1)
    of_worker = np.searchsorted(middles * workers, 2 * (positions + 1).sum() * np.arange(workers + 1))
    return spans, of_worker, np.minimum(np.arange(tokens + 1), len(rows))


class Slabs(NamedTuple):
    paged: list[slice]
    arrays: list[Integers]  # those of each paged slab's `KvSplits`
    masked: list[slice]
    columns: int


class SelectionPlanner:
    def __init__(self, decoder: Decoder, state: DeviceState) -> None:
        mla = decoder.spec.attention
        assert isinstance(mla, MlaSpec) and mla.indexer is not None
        self._kernels, self._state, self.top_k = decoder.kernels, state, mla.indexer.top_k
        self._shard = shard_heads(mla, decoder.groups.attention)
        cost = self._kernels.selected_cost(len(self._shard.queries), (mla.nope_dim, mla.v_dim), state.kv_cache[0])
        cost *= (2 * mla.kv_rank + mla.rope.dim) / (mla.nope_dim + mla.rope.dim + mla.v_dim)
        # Up to here, prefill's expanded heads attend to a whole context faster than absorbed ones to the top-k.
        # Masks cost every token before it something, so a short stretch is not worth them.
        self.reach = max(min(int(self.top_k * cost), MOST_MASKED), self.top_k) if cost > 1.25 else self.top_k

    def divide(self, runs: Runs, paged: np.ndarray) -> tuple[Runs, np.ndarray]:
        """The same tokens in the same order, with those from `reach` on paged however long their run."""
        below = np.where(paged, 0, np.clip(self.reach - runs.starts, 0, runs.counts))
        counts = np.stack([below, runs.counts - below], 1).ravel()
        halves = Runs(np.repeat(runs.rows, 2), np.stack([runs.starts, runs.starts + below], 1).ravel(), counts)
        return halves.take(counts > 0), np.flatnonzero(counts) % 2 == 1

    def cut(self, positions: Integers, paged: int, fixed_shapes: bool) -> Slabs:
        """`positions` are those of the real tokens, so padding may fill up the `paged` ones."""
        kernels, state, shard = self._kernels, self._state, self._shard
        columns = _columns(state.token_table.shape[1] if fixed_shapes else int(positions.max(initial=0)) + 1)
        workers = kernels.selected_workers(paged, len(shard.queries), shard.query_size, state.kv_cache[0])
        slabs, cut = cut_slabs(0, paged, columns), _uncut if kernels.invariant else cut_kv_splits
        arrays: list[Integers] = []
        for slab in slabs:
            last_entries = np.minimum(positions[slab], self.top_k - 1)
            arrays += cut(np.arange(len(last_entries)), last_entries, slab.stop - slab.start, workers)
        masks = positions[paged:].max(initial=0) >= self.top_k
        return Slabs(slabs, arrays, cut_slabs(paged, len(positions), columns) if masks else [], columns)

    def place(self, slabs: Slabs, uploaded: list[Tensor]) -> TopKIndices:
        kv_splits = (
            KvSplits(uploaded[at], uploaded[at + 1], uploaded[at + 2], {}) for at in range(0, len(uploaded), 3)
        )
        paged = list(zip(slabs.paged, kv_splits, strict=True))
        words = round_up(self.reach, PREFILL_TILE) // 32
        return TopKIndices(self._state.index_keys, paged, slabs.masked, slabs.columns, words)


def selection_bytes(indexer: IndexerSpec, step_tokens: int, context: int) -> int:
    """Every token's slots, mask and index queries, and one slab's scores with as many candidates."""
    scores = min(_slab_units(_columns(context)) * UNIT, step_tokens) * _columns(context)
    return step_tokens * (8 * indexer.top_k + MOST_MASKED // 4 + 4 * indexer.heads * indexer.head_dim) + 8 * scores
