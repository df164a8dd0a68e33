"""The released names of DeepSeek-V4's attention, and which heads a rank takes."""

from dataclasses import dataclass

import torch

from moesaic.attention.compressed import CompressedAttention, Compressor, EntryIndexer
from moesaic.attention.heads import shard_heads
from moesaic.config.model import CompressedSpec, ModelSpec
from moesaic.kernels.operands import FP8, Norm, Rotary
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.compressed import EntryFormat, Pooling
from moesaic.parallel.groups import Group
from moesaic.weights.source import Piece
from moesaic.weights.store import VectorPiece, WeightStore


def _times(span: range, size: int) -> range:
    return range(span.start * size, span.stop * size)


def _halves(spec: CompressedSpec) -> int:
    """Groups overlap where there is an indexer, and a token then has values for each of its two."""
    return 1 if spec.indexer is None else 2


@dataclass(frozen=True)
class CompressedBuilder:
    model: ModelSpec
    group: Group
    kernels: Kernels
    weights: WeightStore
    kv_dtype: torch.dtype

    @property
    def _packs(self) -> bool:
        """The cache is in FP8, as DeepSeek's is, if that is asked for or if an FP8 checkpoint runs in bfloat16."""
        return self.kv_dtype == FP8 or (self.model.fp8 is not None and self.kernels.dtype == torch.bfloat16)

    def build(self, block: str, spec: CompressedSpec, rotary: Rotary) -> CompressedAttention:
        hidden, size, weights = self.model.hidden_size, spec.head_dim, self.weights
        heads, groups = shard_heads(spec.heads, spec.groups, self.group)
        per_group, lowered = spec.heads // spec.groups, spec.groups * spec.o_rank
        # With more ranks than groups, a rank has some columns of one group's `wo_a`, and its result is a term.
        first = heads.start % per_group
        columns = _times(range(first, first + min(len(heads), per_group)), size)
        rows = [_times(range(group, group + 1), spec.o_rank) for group in groups]
        format = self._format(size, spec.rope.dim)
        return CompressedAttention(
            kernels=self.kernels,
            rotary=rotary,
            heads=len(heads),
            kv_dtype=FP8 if self._packs else self.kernels.dtype,
            spec=spec,
            format=format,
            wq_a_wkv=weights.matrix_in_any_formats(
                Piece.of(f"{block}.wq_a", spec.q_rank, hidden), Piece.of(f"{block}.wkv", size, hidden)
            ),
            norms=(self._norm(f"{block}.q_norm", spec.q_rank), self._norm(f"{block}.kv_norm", size)),
            wq_b=weights.matrix(Piece.of(f"{block}.wq_b", spec.heads * size, spec.q_rank, _times(heads, size))),
            sinks=weights.joined_vector(VectorPiece(f"{block}.attn_sink", spec.heads, heads), dtype=torch.float32),
            wo_a=weights.stack(*(Piece.of(f"{block}.wo_a", lowered, per_group * size, own, columns) for own in rows)),
            o_proj=weights.matrix(Piece.of(f"{block}.wo_b", hidden, lowered, columns=_times(groups, spec.o_rank))),
            side_proj=self.weights.dequantized_matrix(*self._side_pieces(block, spec)) if spec.ratio else None,
            compressor=self._compressor(f"{block}.compressor", "entries", spec, format) if spec.ratio else None,
            indexer=self._indexer(f"{block}.indexer", spec),
        )

    def _format(self, size: int, exact: int) -> EntryFormat:
        return EntryFormat(size, exact, torch.uint8 if self._packs else self.kernels.dtype)

    def _norm(self, module: str, size: int) -> Norm:
        return Norm(self.weights.vector(f"{module}.weight", size, torch.float32), self.model.norm_eps)

    def _side_pieces(self, block: str, spec: CompressedSpec) -> list[Piece]:
        heights = {f"compressor.{module}": _halves(spec) * spec.head_dim for module in ("wkv", "wgate")}
        if (index := spec.indexer) is not None:
            heights |= {f"indexer.{module}": _halves(spec) * index.head_dim for module in heights}
            heights["indexer.weights_proj"] = index.heads
        return [Piece.of(f"{block}.{module}", height, self.model.hidden_size) for module, height in heights.items()]

    def _compressor(self, block: str, name: str, spec: CompressedSpec, format: EntryFormat) -> Compressor:
        position_bias = self.weights.table(f"{block}.ape", (spec.ratio, _halves(spec) * format.size), torch.float32)
        pooling = Pooling(position_bias, self._norm(f"{block}.norm", format.size))
        return Compressor(self.kernels, name, spec.ratio, format, pooling)

    def _indexer(self, block: str, spec: CompressedSpec) -> EntryIndexer | None:
        if (index := spec.indexer) is None:
            return None
        return EntryIndexer(
            index,
            self._compressor(f"{block}.compressor", "index keys", spec, self._format(index.head_dim, 0)),
            self.weights.matrix(Piece.of(f"{block}.wq_b", index.heads * index.head_dim, spec.q_rank)),
        )
