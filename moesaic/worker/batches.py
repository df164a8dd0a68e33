"""Turning a step's plan into the tensors that the forward pass reads."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from torch import Tensor

from moesaic.attention.heads import shard_heads
from moesaic.attention.work import PAGED_RUN_TOKENS, AttentionWork, Integers, cut_passes, cut_segments
from moesaic.kernels.operands import ContextPass, Segments, Tokens
from moesaic.models.decoder import Batch, Decoder
from moesaic.moe.block import MoeWork
from moesaic.moe.dispatch import choose_dispatcher
from moesaic.protocol.steps import GroupPlan, StepHeader, unpack
from moesaic.worker.capacity import Limits
from moesaic.worker.staging import upload
from moesaic.worker.state import DeviceState


class Runs(NamedTuple):
    """A group's runs, in the plan's order."""

    rows: Integers
    starts: Integers
    counts: Integers
    order: Integers  # short runs come first in the batch
    firsts: Integers  # where each run's first token is in the batch

    @staticmethod
    def of(plan: GroupPlan) -> "Runs":
        counts = unpack(plan.counts)
        order = np.argsort(counts > PAGED_RUN_TOKENS, kind="stable")
        firsts = np.empty_like(counts)
        firsts[order] = np.cumsum(counts[order]) - counts[order]
        return Runs(unpack(plan.rows), unpack(plan.starts), counts, order, firsts)


@dataclass(frozen=True)
class BatchBuilder:
    decoder: Decoder
    state: DeviceState
    limits: Limits

    def build(self, header: StepHeader, runs: Runs, scored: list[int], graph_inputs: Tensor | None) -> Batch:
        """Of the runs in `scored` every token's final state is read, and of the others the last token's."""
        kernels, groups, state = self.decoder.kernels, self.decoder.groups, self.state
        group, bucket = groups.attention, header.graph_bucket
        rows, starts, counts, firsts = (each[runs.order] for each in (runs.rows, runs.starts, runs.counts, runs.firsts))
        real = int(counts.sum())
        size = bucket or -(-real // group.size) * group.size
        token_rows, positions = np.full(size, state.padding_row), np.zeros(size, np.int32)
        token_rows[:real] = np.repeat(rows, counts)
        positions[:real] = np.arange(real) + np.repeat(starts - firsts, counts)

        short = int((counts <= PAGED_RUN_TOKENS).sum())
        short_tokens = int(counts[:short].sum())
        # Padding attends to nothing, and so comes out as zeros, unless long runs stand between.
        paged = size if short == len(counts) else short_tokens
        shard = shard_heads(self.decoder.spec.attention, group)
        workers = kernels.paged_workers(paged, len(shard.queries), shard.query_size, state.cache[0], state.page_size)
        segments = cut_segments(token_rows[:short_tokens], positions[:short_tokens], paged, workers)
        passes = cut_passes(rows[short:], starts[short:], counts[short:], short_tokens, self.limits.pass_tokens)
        present, read = np.arange(size) < real, np.zeros(size, bool)
        read[firsts + counts - 1] = True
        for run in scored:
            read[runs.firsts[run] :][: runs.counts[run]] = True
        masks = [mask.reshape(group.size, size // group.size)[group.rank] for mask in (present, read)]

        arrays = [token_rows, positions, *masks, *segments, *(array for each in passes for array in each)]
        placed = upload(arrays, kernels.device, graph_inputs)
        attention = AttentionWork(
            Tokens(placed[0], placed[1], state.page_table, state.page_size),
            paged,
            Segments(placed[4], placed[5], placed[6], {}),
            [ContextPass(*placed[at : at + 2]) for at in range(7, len(placed), 2)],
            carried=any(tiles[:, 5].any() for _, tiles in passes),
        )
        dispatcher = choose_dispatcher(kernels, groups, self.decoder.expert_slots, fixed_shapes=bucket > 0)
        job_tokens = bucket * groups.layout.attn_dp_size or int(unpack(header.group_tokens).sum())
        return Batch(attention, MoeWork(dispatcher, placed[2], job_tokens), placed[3])
