"""Prefill's work lists. A long run's context is copied out of the KV cache a chunk at a time, in bounded memory."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from moesaic.arithmetic import ceil_div
from moesaic.attention.metadata import Integers
from moesaic.kernels.operands import PREFILL_TILE, ContextBlock, QueryTile


class ChunkLists(NamedTuple):
    """A `ContextChunk` on the host."""

    blocks: list[ContextBlock]
    tiles: list[QueryTile]

    def arrays(self) -> list[Integers]:
        return [np.array(self.blocks), np.array(self.tiles)]

    def padded_arrays(self, most_blocks: int, most_tiles: int) -> list[Integers]:
        """In shapes that a CUDA graph can hold."""
        blocks = np.zeros((most_blocks, len(ContextBlock._fields)), np.int32)
        tiles = np.zeros((most_tiles, len(QueryTile._fields)), np.int32)
        if self.blocks:
            blocks[: len(self.blocks)] = self.blocks
            tiles[: len(self.tiles)] = self.tiles
        return [blocks, tiles, np.array([len(self.blocks) * PREFILL_TILE])]


def tiles_for(wanted: np.ndarray, tiles: Integers) -> Integers:
    """A tile without a `wanted` token keeps one key, so that it takes no time and yet leaves finite results."""
    firsts, queries, keys = (QueryTile._fields.index(name) for name in ("first_query", "queries", "keys"))
    before, tiles = np.concatenate([[0], wanted.cumsum()]), tiles.copy()
    tiles[before[tiles[:, firsts] + tiles[:, queries]] == before[tiles[:, firsts]], keys] = 1
    return tiles


def cut_context_chunks(
    rows: Integers, starts: Integers, counts: Integers, first_token: int, limit: int, stretch: int = 0
) -> list[ChunkLists]:
    """A chunk holds at most `limit` tokens of context.

    The softmax state is rounded between chunks. With a `stretch`, a multiple of the tile, a query's is carried at each
    multiple of that up to its own position and nowhere else, wherever its run begins and ends.
    """
    chunks: list[ChunkLists] = []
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
            if not chunks or begin > 0 or len(chunks[-1].blocks) + len(firsts) > most_blocks:
                chunks.append(ChunkLists([], []))
            blocks, tiles = chunks[-1]
            first_key = len(blocks) * PREFILL_TILE
            blocks.extend(ContextBlock(row, first, min(stop - first, PREFILL_TILE)) for first in firsts)
            tiles.extend(
                QueryTile(
                    first_query=first_token + position - start,
                    queries=tile_end - position,
                    lead=position - begin,
                    first_key=first_key,
                    keys=min(stop, tile_end) - begin,
                    resumes=begin > 0,
                    ends=tile_end <= stop,
                    key_position=begin,
                )
                for position, tile_end in queries
                if tile_end > begin
            )
        first_token += count
    for chunk in chunks:  # the longest tiles go first, so that the GPU ends on short ones
        chunk.tiles.sort(key=lambda tile: -tile.keys)
    return chunks
