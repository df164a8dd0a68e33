"""The builder of `AttentionMetadata`. It plans on the host, so that a micro-batch is uploaded in one copy."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from moesaic.attention.base import Attention
from moesaic.attention.context_chunks import ChunkLists, cut_context_chunks
from moesaic.attention.kv_splits import SplitLists, bind_kv_splits, cut_fixed_kv_splits, cut_kv_splits, fixed_coarseness
from moesaic.attention.metadata import PAGED_RUN_TOKENS, AttentionMetadata, Integers
from moesaic.attention.runs import Runs
from moesaic.attention.slabs import SlabPlanner, Slabs
from moesaic.kernels.operands import PREFILL_TILE, ContextChunk, Tokens


class PrefillRoom(NamedTuple):
    """What a CUDA graph that holds prefill keeps room for."""

    paged: int
    query_tiles: int
    context_tiles: int


class HostMetadata(NamedTuple):
    places: Integers  # where each of the runs' tokens stands in the micro-batch
    rows: Integers
    positions: Integers
    paged: int
    kv_splits: SplitLists
    roomy: bool
    chunks: list[list[Integers]]
    carried: bool
    slabs: Slabs | None
    of_runs: tuple[Integers, ...] = ()  # with compressed attention; see `RunMetadata`
    context: int = 0

    def arrays(self) -> list[Integers]:
        """What to upload. `MetadataBuilder.bind` takes the tensors in this order."""
        lists = [self.kv_splits, *self.chunks, *(self.slabs.kv_splits if self.slabs else ())]
        return [self.rows, self.positions, *(array for arrays in lists for array in arrays), *self.of_runs]


@dataclass(frozen=True)
class MetadataBuilder:
    """All layers read the same metadata. Its work is shared out as suits `attention`, and is right for any layer."""

    attention: Attention
    kv_cache: Tensor  # that layer's
    page_table: Tensor
    page_size: int
    prompt_lengths: Integers  # by row. The last row is for padding
    context_chunk_tokens: int
    stretch: int  # see `cut_context_chunks`
    speculates: bool  # so positions may turn out larger on the device
    sparse: SlabPlanner | None

    def plan(self, runs: Runs, size: int, *, graph: bool, room: PrefillRoom | None, exact: bool) -> HostMetadata:
        """Lay `runs` out as `size` tokens: short runs, long runs, padding.

        In a `graph`, all runs count as short unless it has `room` for prefill. `exact` is False for a drafter's runs,
        whose bits change no result.
        """
        kernels, heads = self.attention.kernels, self.attention.heads
        short = (runs.counts <= PAGED_RUN_TOKENS) | (graph and room is None)
        if kernels.invariant and exact:
            runs, short = self._divide_at_prompt_ends(runs)
        if self.sparse:
            runs, short = self.sparse.divide(runs, short, masks=room is None)
        real, short_tokens = runs.tokens, int(runs.counts[short].sum())
        places = np.empty(real, np.intp)
        places[np.argsort(np.repeat(~short, runs.counts), kind="stable")] = np.arange(real)
        rows, positions = np.full(size, self._padding_row), np.zeros(size, np.int32)
        rows[places] = np.repeat(runs.rows, runs.counts)
        positions[places] = runs.positions

        # Padding attends to nothing, and so comes out as zeros, unless long runs stand between.
        paged = room.paged if room else size if short_tokens == real else short_tokens
        workers = kernels.paged_workers(paged, heads, self.attention.query_size, self.kv_cache, self.page_size)
        dense = slice(0 if self.sparse else short_tokens)
        attending = rows[dense], positions[dense], paged, workers
        if kernels.invariant:
            kv_splits = cut_fixed_kv_splits(*attending, graph or self.speculates, self._coarseness)
        else:
            kv_splits = cut_kv_splits(*attending)

        limit = room.context_tiles * PREFILL_TILE if room else self.context_chunk_tokens
        chunks = (
            cut_context_chunks(*runs.take(~short), short_tokens, limit, self.stretch) if short_tokens < real else []
        )
        if room:
            (chunk,) = chunks or [ChunkLists([], [])]  # only another DP group has a prompt
            chunk_arrays = [chunk.padded_arrays(room.context_tiles, room.query_tiles)]
        else:
            chunk_arrays = [chunk.arrays() for chunk in chunks]
        carried = any(tile.resumes for chunk in chunks for tile in chunk.tiles)
        slabs = self.sparse.cut(positions[: short_tokens if room else real], paged, graph) if self.sparse else None
        return HostMetadata(places, rows, positions, paged, kv_splits, room is not None, chunk_arrays, carried, slabs)

    def bind(self, host: HostMetadata, uploaded: Iterator[Tensor]) -> AttentionMetadata:
        tokens = Tokens(next(uploaded), next(uploaded), self.page_table, self.page_size)
        kv_splits = bind_kv_splits(uploaded, self._coarseness, host.roomy)
        chunks = [ContextChunk(*islice(uploaded, len(arrays))) for arrays in host.chunks]
        topk_indices = self.sparse.bind(host.slabs, uploaded) if self.sparse and host.slabs else None
        return AttentionMetadata(tokens, host.paged, kv_splits, chunks, host.carried, topk_indices)

    @property
    def _padding_row(self) -> int:
        return len(self.prompt_lengths) - 1

    @property
    def _coarseness(self) -> int:
        return fixed_coarseness(self.attention.heads) if self.attention.kernels.invariant else 1

    def _divide_at_prompt_ends(self, runs: Runs) -> tuple[Runs, np.ndarray]:
        """In deterministic inference, the way that a token attends depends on that token alone.

        A prompt's tokens copy their context out of the KV cache, however short their run. Output tokens attend straight
        from it, also when they are recomputed after a preemption or a recovery.
        """
        prompted = np.clip(self.prompt_lengths[runs.rows] - runs.starts, 0, runs.counts)
        # The warm-up's runs belong to no request, and must meet both ways.
        prompted = np.where((runs.rows == self._padding_row) & (runs.counts > PAGED_RUN_TOKENS), runs.counts, prompted)
        return runs.divide(prompted) if prompted.any() else (runs, np.ones(len(runs.rows), bool))
