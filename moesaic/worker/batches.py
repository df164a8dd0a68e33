"""Turning a step's plan into the tensors that the forward pass reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from moesaic.arithmetic import ceil_div, round_up
from moesaic.attention.heads import shard_heads
from moesaic.attention.metadata import (
    PAGED_RUN_TOKENS,
    AttentionMetadata,
    Integers,
    cut_context_chunks,
    cut_fixed_kv_splits,
    cut_kv_splits,
    fixed_coarseness,
    pad_context_chunk,
)
from moesaic.kernels.operands import PREFILL_TILE, ContextChunk, KvSplits, Tokens
from moesaic.models.decoder import Decoder, ForwardBatch
from moesaic.moe.block import MoeWork
from moesaic.moe.dispatch import Dispatcher, Dispatchers
from moesaic.protocol.steps import MixedGraph, StepHeader, unpack
from moesaic.worker.invariant_runs import divide_runs
from moesaic.worker.runs import Runs
from moesaic.worker.selections import SelectionPlanner
from moesaic.worker.staging import upload
from moesaic.worker.startup.capacity import Limits
from moesaic.worker.state import DeviceState


class StepInput(NamedTuple):
    batches: list[ForwardBatch]  # two where the step is split
    dispatcher: Dispatcher
    places: Integers  # where each of the runs' tokens stands, with the batches laid end to end


@dataclass(frozen=True)
class BatchBuilder:
    decoder: Decoder
    state: DeviceState
    limits: Limits
    dispatchers: Dispatchers
    drafts: bool = False  # whether its batches are a drafter's, whose bits change no result

    @cached_property
    def selections(self) -> SelectionPlanner | None:
        return SelectionPlanner(self.decoder, self.state) if self.decoder.spec.indexer else None

    def build(self, header: StepHeader, runs: Runs, scored: list[int], graph_inputs: Tensor | None) -> StepInput:
        """Of the runs in `scored` every token's final state is read, and of the others the last token's.

        `graph_inputs` has a row for each micro-batch.
        """
        layout, parts, firsts = self.decoder.groups.layout, 1 + header.split, runs.firsts
        read = np.full(runs.tokens, self.decoder.mtp is not None)  # the MTP layer reads them all
        read[firsts + runs.counts - 1] = True
        for run in scored:
            read[firsts[run] :][: runs.counts[run]] = True

        def padded(tokens: int) -> int:
            return round_up(tokens, layout.attn_tp_size)

        # An even cost can leave one micro-batch with most of the tokens, so only a graph's are held to a half.
        group_tokens, fixed_size = unpack(header.group_tokens), padded(ceil_div(header.graph_bucket, parts))
        room = fixed_size or padded(int(group_tokens.max()))
        dispatcher = self.dispatchers.choose(room // layout.attn_tp_size, fixed_shapes=fixed_size > 0)
        job_tokens = fixed_size * layout.attn_dp_size or ceil_div(int(group_tokens.sum()), parts)
        cuts = (0, runs.middle(room), runs.tokens) if header.split else (0, runs.tokens)
        mixed = next(each for each in self.limits.mixed_graphs if each.tokens == fixed_size) if header.mixed else None
        batches, places, before = [], [], 0
        for part, (first, end) in enumerate(pairwise(cuts)):
            size, into = fixed_size or padded(end - first), None if graph_inputs is None else graph_inputs[part]
            own_runs = runs.between(first, end) if header.split else runs
            attention, present, wanted, own_places = self._micro_batch(own_runs, read[first:end], size, into, mixed)
            batches.append(ForwardBatch(attention, MoeWork(dispatcher, present, job_tokens), wanted))
            places.append(own_places + before)
            before += size
        return StepInput(batches, dispatcher, np.concatenate(places))

    def _micro_batch(
        self, runs: Runs, read: np.ndarray, size: int, into: Tensor | None, mixed: MixedGraph | None
    ) -> tuple[AttentionMetadata, Tensor, Tensor, Integers]:
        """Returns attention's work, this rank's part of the masks of real and of read tokens, and their places."""
        kernels, group, state = self.decoder.kernels, self.decoder.groups.attention, self.state
        short = (runs.counts <= PAGED_RUN_TOKENS) | (into is not None and mixed is None)
        if kernels.invariant and not self.drafts:
            runs, short = divide_runs(runs, state)
        if sparse := self.selections:
            runs, short = sparse.divide(runs, short)
        real, short_tokens = runs.tokens, int(runs.counts[short].sum())
        places = np.empty(real, np.intp)
        places[np.argsort(np.repeat(~short, runs.counts), kind="stable")] = np.arange(real)
        token_rows, positions, wanted = np.full(size, state.padding_row), np.zeros(size, np.int32), np.zeros(size, bool)
        token_rows[places], positions[places], wanted[places] = np.repeat(runs.rows, runs.counts), runs.positions, read

        # Padding attends to nothing, and so comes out as zeros, unless long runs stand between.
        paged = mixed.paged if mixed else size if short_tokens == real else short_tokens
        shard = shard_heads(self.decoder.spec.attention, group)
        workers = kernels.paged_workers(paged, len(shard.queries), shard.query_size, state.kv_cache[0], state.page_size)
        slabs = sparse.cut(positions[:real], paged, into is not None) if sparse else None
        dense = 0 if sparse else short_tokens
        attending, coarseness = (token_rows[:dense], positions[:dense], paged, workers), 1
        if kernels.invariant:
            coarseness = fixed_coarseness(len(shard.queries))
            kv_splits = cut_fixed_kv_splits(*attending, into is not None or self.limits.speculates, coarseness)
        else:
            kv_splits = cut_kv_splits(*attending)
        chunks: Sequence[tuple[Integers, ...]] = ()
        if short_tokens < real:
            limit = mixed.context_tiles * PREFILL_TILE if mixed else self.limits.context_chunk_tokens
            chunks = cut_context_chunks(*runs.take(~short), short_tokens, limit, self.limits.stretch)
        if mixed:
            ((blocks, tiles),) = chunks
            chunks = [pad_context_chunk(blocks, tiles, mixed.context_tiles, mixed.query_tiles)]
        masks = [mask.reshape(group.size, size // group.size)[group.rank] for mask in (np.arange(size) < real, wanted)]

        arrays = [token_rows, positions, *masks, *kv_splits, *(array for each in chunks for array in each)]
        placed = upload(arrays + slabs.arrays if slabs else arrays, kernels.device, into)
        of_chunks = iter(placed[7:])
        attention = AttentionMetadata(
            Tokens(placed[0], placed[1], state.page_table, state.page_size),
            paged,
            KvSplits(placed[4], placed[5], placed[6], {}, coarseness, roomy=mixed is not None),
            [ContextChunk(*islice(of_chunks, len(each))) for each in chunks],
            carried=any(each[1][:, 5].any() for each in chunks),
            topk_indices=sparse.place(slabs, placed[len(arrays) :]) if sparse and slabs else None,
        )
        return attention, placed[2], placed[3], places
