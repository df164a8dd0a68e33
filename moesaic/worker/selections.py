"""Sparse attention's part of a micro-batch, as the host plans it, and the memory that it takes."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from moesaic.attention.work import Integers, Selection, cut_segments
from moesaic.config.model import IndexerSpec
from moesaic.kernels.operands import Segments
from moesaic.worker.runs import Runs
from moesaic.worker.state import DeviceState

# Tokens are scored and attend a slab at a time, so that memory does not grow with the context.
SLAB_TOKENS = 1024
SLAB_SCORES = 1 << 26
UNIT = 16  # of slabs and of rows of scores, which keeps them aligned
POSITION_SLACK = 64  # by how much a position on the device may exceed the host's


def divide_at_top_k(runs: Runs, paged: np.ndarray, top_k: int) -> tuple[Runs, np.ndarray]:
    """Tokens from position `top_k` on must select, so they are paged however long their run. The order stays."""
    below = np.where(paged, 0, np.clip(top_k - runs.starts, 0, runs.counts))
    starts, counts = (
        np.stack(pair, 1).ravel() for pair in ((runs.starts, runs.starts + below), (below, runs.counts - below))
    )
    return Runs(np.repeat(runs.rows, 2), starts, counts).take(counts > 0), np.tile([False, True], len(below))[
        counts > 0
    ]


def _columns(positions: int) -> int:
    return -(-(positions + POSITION_SLACK) // UNIT) * UNIT


def _slab_units(columns: int) -> int:
    return max(min(SLAB_SCORES // columns, SLAB_TOKENS) // UNIT, 1)


def _uncut(rows: Integers, positions: Integers, tokens: int, workers: int) -> tuple[Integers, Integers, Integers]:
    """As `cut_segments`, but each token is one segment, so its bits do not depend on the others."""
    spans = np.zeros((tokens, 4), np.int32)
    spans[: len(rows)] = np.stack([rows, rows, 0 * rows, positions + 1], 1)
    middles = 2 * np.cumsum(positions + 1) - (positions + 1)
    of_worker = np.searchsorted(middles * workers, 2 * (positions + 1).sum() * np.arange(workers + 1))
    return spans, of_worker, np.minimum(np.arange(tokens + 1), len(rows))


class Slabs(NamedTuple):
    edges: list[int]
    columns: int
    arrays: list[Integers]  # those of each slab's `Segments`

    @staticmethod
    def cut(positions: Integers, tokens: int, reach: int, workers: int, top_k: int, invariant: bool) -> "Slabs":
        """Tokens past `positions` are padding. Shapes depend on the other arguments alone, as a CUDA graph needs."""
        columns, units = _columns(reach), -(-tokens // UNIT)
        count = -(-units // _slab_units(columns))
        edges = [*(units * slab // count * UNIT for slab in range(count)), tokens]
        arrays: list[Integers] = []
        for first, end in pairwise(edges):
            last_entries = np.minimum(positions[first:end], top_k - 1)
            arrays += (_uncut if invariant else cut_segments)(
                np.arange(len(last_entries)), last_entries, end - first, workers
            )
        return Slabs(edges, columns, arrays)

    def placed(self, uploaded: list[Tensor], state: DeviceState) -> Selection:
        segments = (Segments(uploaded[at], uploaded[at + 1], uploaded[at + 2], {}) for at in range(0, len(uploaded), 3))
        slabs = (slice(*edges) for edges in pairwise(self.edges))
        return Selection(state.index_keys, list(zip(slabs, segments, strict=True)), self.columns)


def selection_bytes(indexer: IndexerSpec, step_tokens: int, context: int) -> int:
    """Every token's selection and index queries, and one slab's scores with as many candidates."""
    scores = min(_slab_units(_columns(context)) * UNIT, step_tokens) * _columns(context)
    return 4 * step_tokens * (2 * indexer.top_k + indexer.heads * indexer.head_dim) + 8 * scores
