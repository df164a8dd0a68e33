"""The metadata of compressed attention, where a run of any length attends in the same way."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from moesaic.attention.builder import HostMetadata, MetadataBuilder, PrefillRoom
from moesaic.attention.kv_splits import cut_kv_splits
from moesaic.attention.metadata import AttentionMetadata, Integers, RunMetadata
from moesaic.attention.runs import Runs
from moesaic.attention.slabs import POSITION_SLACK
from moesaic.kernels.reference.compressed import RunTokens


@dataclass(frozen=True)
class CompressedMetadataBuilder(MetadataBuilder):
    ratios: tuple[int, ...]  # of all layers
    groups: int  # of this rank's heads
    numbers: Tensor  # see `RunMetadata`
    shared_lengths: Integers  # by row; see `RunTokens.shared`

    def plan(self, runs: Runs, size: int, *, graph: bool, room: PrefillRoom | None, exact: bool) -> HostMetadata:
        """The runs keep their order. Each token of padding is a run of its own."""
        real, padding = runs.tokens, (0, size - runs.tokens)
        rows = np.pad(np.repeat(runs.rows, runs.counts), padding, constant_values=self._padding_row)
        positions = np.pad(runs.positions, padding)
        before = np.pad(np.arange(real) - np.repeat(runs.firsts, runs.counts), padding)
        after = np.pad(np.repeat(runs.counts - 1, runs.counts), padding) - before
        leads = [np.flatnonzero(before % ratio == 0) for ratio in self.ratios]
        context = int(positions.max(initial=0)) + 1 + POSITION_SLACK * self.speculates
        if graph:  # a repeated lead writes the same entry again
            leads, context = [np.resize(each, size) for each in leads], self.page_table.shape[1] * self.page_size
        no_splits = cut_kv_splits(rows[:0], positions[:0], 0, 1)
        host = HostMetadata(np.arange(real), rows, positions, 0, no_splits, False, [], False, None)
        of_runs = before, after, self.shared_lengths[rows], np.full(self.groups, size), *leads
        return host._replace(of_runs=of_runs, context=context)

    def bind(self, host: HostMetadata, uploaded: Iterator[Tensor]) -> AttentionMetadata:
        metadata = super().bind(host, uploaded)
        runs = RunTokens(metadata.tokens, next(uploaded), next(uploaded), next(uploaded))
        counts, leads = next(uploaded), {ratio: next(uploaded) for ratio in self.ratios}
        return metadata._replace(runs=RunMetadata(runs, leads, host.context, self.numbers, counts))
