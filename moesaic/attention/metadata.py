"""Attention's work lists for one step, made once on the host and read by every layer."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
from torch import Tensor

from moesaic.kernels.operands import (
    Activations,
    Buckets,
    ContextChunk,
    KvSplits,
    Tokens,
)
from moesaic.kernels.reference.compressed import RunTokens

Integers: TypeAlias = npt.NDArray[np.integer]

# A run of at most this many tokens attends token by token, straight from the KV cache. For a longer one it pays to
# copy the context out (and, with MLA, to expand it) once.
PAGED_RUN_TOKENS = 16


@dataclass
class TopKIndices:
    """Sparse attention's work for one micro-batch, and what its layers hand on."""

    slabs: list[tuple[slice, KvSplits]]  # of the paged tokens
    masked: list[slice]  # slabs of the long runs' tokens, unless all of those see their whole context
    columns: int  # of a token's scores; more than any position
    mask_words: int
    asking: tuple[Activations, Tensor] | None = None  # the query latents and head weights, from `store` to `attend`
    # The latest indexer's choice.
    slots: Tensor | None = None  # [paged tokens, top-k]
    mask: Tensor | None = None  # see `PrefillHeads`


@dataclass
class RunMetadata:
    """Compressed attention's work for one micro-batch."""

    runs: RunTokens
    leads: dict[int, Tensor]  # by ratio; see `Kernels.compress`
    context: int  # more than any position
    numbers: Tensor  # from 0 up, for every entry and for every row of `by_group`
    counts: Tensor  # the step's number of tokens, once for each group of heads
    # From the latest layer's `store` to its `attend`:
    keys: Tensor | None = None
    chosen: Tensor | None = None  # [tokens, any number] the entries to attend to, of which some may not be finished

    def most_entries(self, ratio: int) -> int:
        return self.context // ratio

    def by_group(self, groups: int) -> Buckets:
        """See `Kernels.linear_by_group`."""
        rows = self.numbers.narrow(0, 0, groups * len(self.runs.before))
        return Buckets(self.counts[:groups], rows.view(groups, -1), rows[:, None])


class AttentionMetadata(NamedTuple):
    """The step's tokens are those of short runs, then those of long runs, then padding."""

    tokens: Tokens
    paged: int  # leading tokens that attend straight from the KV cache, if they have splits
    kv_splits: KvSplits
    chunks: list[ContextChunk]
    carried: bool  # whether a context spans chunks
    topk_indices: TopKIndices | None = None  # with sparse attention, in place of `kv_splits`
    runs: RunMetadata | None = None  # with compressed attention, in place of all but `tokens`
