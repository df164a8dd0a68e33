"""Attention's work lists for one step, made once on the host and read by every layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.operands import (
    KV_SPLIT_UNIT,
    MAX_FIXED_KV_SPLITS,
    PREFILL_TILE,
    Activations,
    ContextChunk,
    KvSplits,
    Tokens,
)

Integers: TypeAlias = npt.NDArray[np.integer]

# A run of at most this many tokens attends token by token, straight from the KV cache. For a longer one it pays to
# copy the context out (and, with MLA, to expand it) once.
PAGED_RUN_TOKENS = 16
WHOLE_CONTEXT_SLACK = 1.05  # cutting contexts and merging them costs about this much of an even share
START_UP_UNITS = 1  # starting on a split takes about as long as this many units of it
_DOUBLING_UNITS = tuple(4**power for power in range(1, MAX_FIXED_KV_SPLITS.bit_length()))


@dataclass
class TopKIndices:
    """Sparse attention's work for one micro-batch, and what its layers hand on."""

    keys: Mapping[int, Activations]  # the indexers' caches, by layer
    slabs: list[tuple[slice, KvSplits]]  # of the paged tokens
    masked: list[slice]  # slabs of the long runs' tokens, unless all of those see their whole context
    columns: int  # of a token's scores; more than any position
    mask_words: int
    asking: tuple[Activations, Tensor] | None = None  # the query latents and head weights, from `store` to `attend`
    # The latest indexer's choice.
    slots: Tensor | None = None  # [paged tokens, top-k]
    mask: Tensor | None = None  # see `PrefillHeads`


class AttentionMetadata(NamedTuple):
    """The step's tokens are those of short runs, then those of long runs, then padding."""

    tokens: Tokens
    paged: int  # leading tokens that attend straight from the KV cache, if they have splits
    kv_splits: KvSplits
    chunks: list[ContextChunk]
    carried: bool  # whether a context spans chunks
    topk_indices: TopKIndices | None = None  # with sparse attention, in place of `kv_splits`


def cut_kv_splits(
    rows: Integers, positions: Integers, tokens: int, workers: int
) -> tuple[Integers, Integers, Integers]:
    """The arrays of `KvSplits`. Their shapes depend on `tokens` and `workers` alone, as a CUDA graph needs."""
    spans = np.zeros((tokens + workers, 4), np.int32)
    if not len(rows):
        return spans, np.zeros(workers + 1, np.int32), np.zeros(tokens + 1, np.int32)
    # Lay the contexts end to end, in units, each after a gap that stands for the cost of starting on it.
    # Then cut at the ends of contexts, and where one worker's share gives way to the next.
    units = positions // KV_SPLIT_UNIT + 1
    ends = np.cumsum(units + START_UP_UNITS)
    starts, total = ends - units, int(ends[-1])
    worker_starts = np.minimum(np.arange(workers + 1) * ceil_div(total, workers), total)
    # Contexts of much the same length can be dealt out whole, which leaves nothing to merge.
    dealt = np.append(0, ends)[np.minimum(np.arange(workers + 1) * ceil_div(len(rows), workers), len(rows))]
    if np.diff(dealt).max() <= WHOLE_CONTEXT_SLACK * total / workers:
        worker_starts = dealt
    cuts = np.union1d(ends, worker_starts)
    owners = np.searchsorted(ends, cuts[:-1], side="right")
    kept = cuts[1:] > starts[owners]
    begins, stops, owners = cuts[:-1][kept], cuts[1:][kept], owners[kept]
    used = spans[: len(owners)]
    used[:, 0] = owners
    used[:, 1] = rows[owners]
    used[:, 2] = np.maximum(begins - starts[owners], 0) * KV_SPLIT_UNIT
    used[:, 3] = np.minimum((stops - starts[owners]) * KV_SPLIT_UNIT, positions[owners] + 1)
    return spans, np.searchsorted(begins, worker_starts), np.searchsorted(owners, np.arange(tokens + 1))


def fixed_coarseness(heads: int) -> int:
    """A split's result grows with the heads, and an MLA context does not. Past 64 it outweighs a unit of context."""
    return 2 if heads > 64 else 1


def cut_fixed_kv_splits(
    rows: Integers, positions: Integers, tokens: int, workers: int, padded: bool = False, coarseness: int = 1
) -> tuple[Integers, Integers, Integers]:
    """As `cut_kv_splits`, but a token's cuts depend on its position alone. `padded` leaves room for any position.

    Short splits let a few tokens fill the GPU, and long ones save many tokens the cost of starting and merging.
    About as many splits as each has units is the best compromise, and a power of two of them shares out evenly.
    """
    units = positions // KV_SPLIT_UNIT + 1
    counts = 1 << np.searchsorted(_DOUBLING_UNITS, units // coarseness, side="right")
    of_token = np.zeros(tokens + 1, np.int32)
    of_token[1 : len(rows) + 1] = counts
    of_token = np.cumsum(of_token)
    owners = np.repeat(np.arange(len(rows)), counts)
    index, units, counts = np.arange(len(owners)) - of_token[owners], units[owners], counts[owners]
    begins, stops = index * units // counts, (index + 1) * units // counts
    spans = np.zeros((max(tokens * MAX_FIXED_KV_SPLITS if padded else len(owners), 1), 4), np.int32)
    ends = np.minimum(stops * KV_SPLIT_UNIT, positions[owners] + 1)
    spans[: len(owners)] = np.stack([owners, rows[owners], begins * KV_SPLIT_UNIT, ends], 1)
    # A split goes whole to the worker in whose share its middle lies.
    costs = stops - begins + START_UP_UNITS
    middles = 2 * np.cumsum(costs) - costs
    return spans, np.searchsorted(middles * workers, 2 * costs.sum() * np.arange(workers + 1)), of_token


def pad_context_chunk(blocks: Integers, tiles: Integers, most_blocks: int, most_tiles: int) -> tuple[Integers, ...]:
    """The arrays of a `ContextChunk` in shapes that a CUDA graph can hold."""
    padded = np.zeros((most_blocks, 4), np.int32), np.zeros((most_tiles, 8), np.int32)
    padded[0][: len(blocks)], padded[1][: len(tiles)] = blocks, tiles
    return *padded, np.array([len(blocks) * PREFILL_TILE])


def cut_context_chunks(
    rows: Integers, starts: Integers, counts: Integers, first_token: int, limit: int, stretch: int = 0
) -> list[tuple[Integers, Integers]]:
    """The arrays of each `ContextChunk` for long runs. A chunk holds at most `limit` tokens of context.

    The state is rounded between chunks. With a `stretch`, a multiple of the tile, a query's is carried at each multiple
    of that up to its own position and nowhere else, wherever its run begins and ends.
    """
    chunks: list[tuple[list[tuple[int, ...]], list[tuple[int, ...]]]] = []
    most_blocks = ceil_div(limit, PREFILL_TILE)
    length = stretch or most_blocks * PREFILL_TILE
    for row, start, count in zip(rows.tolist(), starts.tolist(), counts.tolist(), strict=True):
        end = start + count
        edges = [start, *(range(start // stretch * stretch + stretch, end, stretch) if stretch else ()), end]
        queries = [
            (position, min(position + PREFILL_TILE, edge))
            for first, edge in pairwise(edges)
            for position in range(first, edge, PREFILL_TILE)
        ]
        for begin in range(0, end, length):
            stop = min(begin + length, end)
            firsts = range(begin, stop, PREFILL_TILE)
            if not chunks or begin > 0 or len(chunks[-1][0]) + len(firsts) > most_blocks:
                chunks.append(([], []))
            blocks, tiles = chunks[-1]
            first_key = len(blocks) * PREFILL_TILE
            blocks.extend((row, first, min(stop - first, PREFILL_TILE), 0) for first in firsts)
            for position, tile_end in queries:
                if tile_end > begin:
                    own = (first_token + position - start, tile_end - position, position - begin)
                    tiles.append((*own, first_key, min(stop, tile_end) - begin, begin > 0, tile_end <= stop, begin))
        first_token += count
    # The longest tiles go first, so that the GPU ends on short ones.
    return [(np.array(blocks), np.array(sorted(tiles, key=lambda tile: -tile[4]))) for blocks, tiles in chunks]
