"""DeepSeek-V4's attention. All heads share one vector that is both key and value.

A token sees a sliding window, which its request's row holds, and entries in the paged cache that each stand for a group
of tokens: all of them, or an indexer's top k.
"""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.attention.base import Attention, LayerKv, Projection
from moesaic.attention.kv_cache import KV, CacheSpec, RingSpec
from moesaic.attention.metadata import AttentionMetadata, RunMetadata
from moesaic.config.model import CompressedSpec, IndexerSpec
from moesaic.config.workspace import StepBounds, Workspace
from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant, Rotary, Settled, Weight
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.compressed import (
    SCORED_TOKENS,
    SLAB_VALUES,
    Compression,
    Entries,
    EntryFormat,
    Heads,
    Pooling,
    Recent,
    Span,
)

SLAB_COPIES = 4  # as stored, in fp32, and the scores with their order


@dataclass(frozen=True)
class Compressor:
    kernels: Kernels
    name: str  # of its entries in the KV cache
    ratio: int
    format: EntryFormat
    pooling: Pooling

    @property
    def width(self) -> int:
        """Of a token's projection: its values, then their logits."""
        return 2 * self.pooling.position_bias.shape[1]

    @property
    def _ring(self) -> str:
        return f"{self.name}' open groups"

    def cache_spec(self) -> CacheSpec:
        return CacheSpec(self.name, self.format.width, self.format.dtype, self.ratio)

    def ring_spec(self) -> RingSpec:
        """A page ends with a group, so a snapshot needs nothing unless the next group overlaps that one."""
        overlap = self.ratio if self.width > 2 * self.format.size else 0
        return RingSpec(self._ring, self.width, torch.float32, reach=self.ratio + overlap, kept=overlap)

    def entries(self, kv: LayerKv) -> Entries:
        return Entries(kv[self.name], self.ratio, self.format)

    def compression(self, fresh: Tensor, kv: LayerKv) -> Compression:
        return Compression(Recent(kv[self._ring], fresh), self.pooling, self.entries(kv))


@dataclass(frozen=True)
class EntryIndexer:
    """Whole on each rank of a group, so that all of them choose the same entries."""

    spec: IndexerSpec
    compressor: Compressor
    wq_b: Weight

    def select(self, weights: Tensor, latent: Activations, rotary: Rotary, step: RunMetadata, kv: LayerKv) -> Tensor:
        """The model scales all scores alike, which changes no choice."""
        kernels, tokens, keys = self.compressor.kernels, step.runs.tokens, self.compressor.entries(kv)
        queries = kernels.linear(Settled(*latent), self.wq_b).unflatten(1, (self.spec.heads, -1))
        queries = kernels.turn_queries(queries, rotary, tokens.positions)
        return kernels.select_entries(queries, weights, keys, tokens, step.most_entries(keys.ratio), self.spec.top_k)


@dataclass(frozen=True)
class CompressedAttention(Attention):
    """`o_proj` is `wo_b`."""

    spec: CompressedSpec
    format: EntryFormat
    wq_a_wkv: Weight
    norms: tuple[Norm, Norm]  # of the queries' latent, and of the key
    wq_b: Weight
    sinks: Tensor  # [heads] fp32
    wo_a: Weight  # a matrix for each group of heads of which this rank has any
    side_proj: Weight | None  # each compressor's `wkv` and `wgate`, and then the indexer's `weights_proj`
    compressor: Compressor | None
    indexer: EntryIndexer | None

    @property
    def input_quant(self) -> Quant | None:
        return self.wq_a_wkv.format.input_quant if self.compressor is None else None

    @property
    def query_size(self) -> int:
        return self.spec.head_dim

    @property
    def groups(self) -> int:
        return self.wo_a.shape[0]

    @property
    def _compressors(self) -> list[Compressor]:
        return [each for each in (self.compressor, self.indexer and self.indexer.compressor) if each]

    def cache_specs(self) -> list[CacheSpec]:
        return [compressor.cache_spec() for compressor in self._compressors]

    def ring_specs(self) -> list[RingSpec]:
        kept = self.spec.window if self.spec.block else self.spec.window - 1
        window = RingSpec(KV, self.format.width, self.format.dtype, reach=kept + 1, kept=kept)
        return [window, *(compressor.ring_spec() for compressor in self._compressors)]

    def workspace(self, step: StepBounds) -> Workspace:
        spec, index = self.spec, self.spec.indexer
        entries = ceil_div(step.context_length, spec.ratio) if spec.ratio else 0
        queries = max(self.heads * spec.head_dim, index.heads * index.head_dim if index else 0)
        projected, itemsize = self.side_proj.shape[0] if self.side_proj else 0, self.kernels.dtype.itemsize
        held = step.tokens * (self.heads * spec.head_dim * itemsize + (4 * index.top_k if index else 0))
        if self.kernels.quantizes:  # a GPU's kernels gather nothing
            scores = 8 * max(SLAB_VALUES, SCORED_TOKENS * entries) if index else 0
            return Workspace(step.tokens * (2 * queries * itemsize + 4 * projected) + scores, held)
        one_token = entries * (index.head_dim + index.heads if index else spec.head_dim + self.heads)
        gathered = step.tokens + min(step.tokens, step.paged_tokens) * spec.ratio // 16  # whole groups, for each run
        return Workspace(
            4 * SLAB_COPIES * max(SLAB_VALUES, one_token, step.tokens * queries, 2 * gathered * projected), held
        )

    def store(self, x: Activations, metadata: AttentionMetadata, kv: LayerKv) -> Tensor:
        """The queries are [tokens, heads, size]. The keys enter the window's ring only after attention has read it."""
        step = _step(metadata)
        latent, keys = self._project(x, metadata.tokens.positions)
        head_weights = self._compress(Settled(*x), step, kv)
        step.keys, step.chosen = keys, None if head_weights is None else self._choose(head_weights, latent, step, kv)
        latent = latent if self.side_proj is None else Settled(*latent)
        return self.kernels.linear(latent, self.wq_b).unflatten(1, (self.heads, -1))

    def store_only(self, x: Activations, metadata: AttentionMetadata, kv: LayerKv) -> None:
        step = _step(metadata)
        self._compress(x, step, kv)
        self.kernels.write_ring(Recent(kv[KV], self._project(x, metadata.tokens.positions)[1]), step.runs)

    def attend(self, queries: Tensor, metadata: AttentionMetadata, kv: LayerKv) -> Projection:
        kernels, step = self.kernels, _step(metadata)
        assert step.keys is not None
        window, entries = Recent(kv[KV], step.keys), self.compressor.entries(kv) if self.compressor else None
        span = Span(self.spec.window + self.spec.block, to_run_end=self.spec.block > 0)
        heads = Heads(self.norms[0].eps, self.sinks, self.groups, self.wo_a.format.input_quant)
        results = kernels.attend_compressed(
            queries, heads, window, span, self.format, step.runs, self.rotary, entries, step.chosen
        )
        if not self.spec.block:  # a block is a guess, and no later token sees it
            kernels.write_ring(window, step.runs)
        lowered = kernels.linear_by_group(
            results, self.wo_a, step.by_group(self.groups), self.o_proj.format.input_quant
        )
        return Projection(lowered, self.o_proj)

    def _project(self, x: Activations, positions: Tensor) -> tuple[Activations, Tensor]:
        parts, quant = self.kernels.linear_split_k(x, self.wq_a_wkv), self.wq_b.format.input_quant
        if self.indexer is not None and self.indexer.wq_b.format.input_quant != quant:
            quant = None  # each GEMM then makes its own form
        return self.kernels.latent_and_key(parts, self.norms, self.rotary, positions, self.format, quant)

    def _compress(self, x: Activations, step: RunMetadata, kv: LayerKv) -> Tensor | None:
        """Returns the rest of the projection: the weights of the indexer's heads, if there is one."""
        if self.side_proj is None:
            return None
        parts = self.kernels.linear_split_k(x, self.side_proj, torch.float32)
        widths = [compressor.width for compressor in self._compressors]
        *projections, rest = self.kernels.reduce(PartialSum(parts), torch.float32).tensor_split(
            [*accumulate(widths)], 1
        )
        compressions = [each.compression(fresh, kv) for each, fresh in zip(self._compressors, projections, strict=True)]
        self.kernels.compress(compressions, step.runs, step.leads[self.spec.ratio], self.rotary)
        return rest

    def _choose(self, head_weights: Tensor, latent: Activations, step: RunMetadata, kv: LayerKv) -> Tensor:
        columns = step.most_entries(self.spec.ratio)
        if self.indexer is not None and columns > self.indexer.spec.top_k:
            return self.indexer.select(head_weights, latent, self.rotary, step, kv)
        return step.numbers[:columns].expand(len(latent.data), -1)


def _step(metadata: AttentionMetadata) -> RunMetadata:
    assert metadata.runs is not None
    return metadata.runs
