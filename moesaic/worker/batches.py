"""Turning a step's plan into the tensors that the forward pass reads."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div, round_up
from moesaic.attention.builder import MetadataBuilder, PrefillRoom
from moesaic.attention.compressed import CompressedAttention
from moesaic.attention.compressed_builder import CompressedMetadataBuilder
from moesaic.attention.context_chunks import tiles_for
from moesaic.attention.kv_cache import KV
from moesaic.attention.metadata import Integers
from moesaic.attention.runs import Runs
from moesaic.attention.slabs import SlabPlanner
from moesaic.attention.sparse import SparseMla
from moesaic.models.decoder import Decoder
from moesaic.models.layer import ForwardBatch
from moesaic.moe.block import MoeMetadata
from moesaic.moe.dispatch import Dispatcher, Dispatchers
from moesaic.protocol.steps import GroupPlan, StepHeader, unpack
from moesaic.worker.limits import Limits
from moesaic.worker.staging import upload
from moesaic.worker.state import DeviceState


def runs_of(plan: GroupPlan) -> Runs:
    return Runs(unpack(plan.rows), unpack(plan.starts), unpack(plan.counts))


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
    piecewise: bool  # see `Job.piecewise_graphs`
    drafts: bool = False  # whether its batches are a drafter's, whose bits change no result

    @cached_property
    def attention(self) -> MetadataBuilder:
        state, first = self.state, self.decoder.layers[0].attention
        kv_cache = state.kv_cache.layer(0)[KV]
        builder = MetadataBuilder(
            attention=first,
            kv_cache=kv_cache,
            page_table=state.page_table,
            page_size=state.page_size,
            prompt_lengths=state.prompt_lengths,
            context_chunk_tokens=self.limits.context_chunk_tokens,
            stretch=self.limits.stretch,
            speculates=self.limits.speculates,
            sparse=SlabPlanner(first, kv_cache, state.token_table.shape[1]) if isinstance(first, SparseMla) else None,
        )
        if isinstance(first, CompressedAttention):
            spec, limits = self.decoder.spec, self.limits
            tokens = max(limits.step_tokens, limits.rows * spec.draft_block)
            entries = state.page_table.shape[1] * state.page_size // spec.ratios[0]
            most = max(first.groups * round_up(tokens, self.decoder.token_group.size), entries)
            return CompressedMetadataBuilder(
                **vars(builder),
                ratios=spec.ratios,
                groups=first.groups,
                numbers=torch.arange(most, dtype=torch.int32, device=kv_cache.device),
                shared_lengths=state.shared_lengths,
            )
        return builder

    def build(self, header: StepHeader, runs: Runs, scored: list[int], graph_inputs: Tensor | None) -> StepInput:
        """Of the runs in `scored` every token's final state is read, and of the others the last token's.

        `graph_inputs` has a row for each micro-batch.
        """
        group, parts, firsts = self.decoder.token_group, 1 + header.split, runs.firsts
        read = np.full(runs.tokens, self.decoder.finishes_every_token)
        read[firsts + runs.counts - 1] = True
        for run in scored:
            read[firsts[run] :][: runs.counts[run]] = True

        # An even cost can leave one micro-batch with most of the tokens, so only a graph's are held to a half.
        group_tokens = unpack(header.group_tokens)
        fixed_size = round_up(ceil_div(header.graph_bucket, parts), group.size)
        most_tokens = fixed_size or round_up(int(group_tokens.max()), group.size)
        in_graph = fixed_size > 0 and not (header.mixed and self.piecewise)  # of the routed experts
        dispatcher = self.dispatchers.choose(most_tokens // group.size, fixed_shapes=in_graph)
        job_tokens = fixed_size * len(group_tokens) if in_graph else ceil_div(int(group_tokens.sum()), parts)
        cuts = (0, runs.middle(most_tokens), runs.tokens) if header.split else (0, runs.tokens)
        room = self._prefill_room(fixed_size) if header.mixed else None

        batches, places, before = [], [], 0
        for index, (first, end) in enumerate(pairwise(cuts)):
            size = fixed_size or round_up(end - first, group.size)
            into = None if graph_inputs is None else graph_inputs[index]
            own_runs = runs.between(first, end) if header.split else runs
            host = self.attention.plan(own_runs, size, graph=into is not None, room=room, exact=not self.drafts)
            wanted = np.zeros(size, bool)
            wanted[host.places] = read[first:end]
            own_share = slice(size // group.size * group.rank, size // group.size * (group.rank + 1))
            masks = [(np.arange(size) < end - first)[own_share], wanted[own_share]]
            # A graph's prompts are too short to repay a second list of tiles.
            read_tiles = [tiles_for(wanted, tiles) for _, tiles in host.chunks] if room is None else []
            arrays = [*masks, *host.arrays(), *read_tiles]
            uploaded = iter(upload(arrays, self.decoder.kernels.device, into))
            moe, own_read = MoeMetadata(dispatcher, next(uploaded), job_tokens), next(uploaded)
            attention = self.attention.bind(host, uploaded)
            read_chunks = [chunk._replace(tiles=next(uploaded, chunk.tiles)) for chunk in attention.chunks]
            batches.append(ForwardBatch(attention, moe, own_read, read_chunks, index))
            places.append(host.places + before)
            before += size
        return StepInput(batches, dispatcher, np.concatenate(places))

    def _prefill_room(self, tokens: int) -> PrefillRoom:
        graph = next(each for each in self.limits.mixed_graphs if each.tokens == tokens)
        return PrefillRoom(graph.paged, graph.query_tiles, graph.context_tiles)
