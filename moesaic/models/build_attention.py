"""Attention's checkpoint names, and which heads a rank takes."""

from dataclasses import dataclass, replace

import torch

from moesaic.attention.heads import shard_heads
from moesaic.attention.layers import Gqa, Mla
from moesaic.attention.sparse import Indexer, SparseMla
from moesaic.config.model import GqaSpec, IndexerSpec, MlaSpec, ModelSpec
from moesaic.kernels.operands import Norm, Rotary, Weight
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.gemm import expanded
from moesaic.parallel.groups import Groups
from moesaic.weights.shards import Piece, ShardReader

INDEX_KEY_EPS = 1e-6  # whatever rms_norm_eps is


def _times(span: range, size: int) -> range:
    return range(span.start * size, span.stop * size)


@dataclass(frozen=True)
class AttentionBuilder:
    spec: ModelSpec
    groups: Groups
    kernels: Kernels
    reader: ShardReader
    rotary: Rotary

    def build(self, index: int) -> Mla | Gqa:
        block, attention = f"model.layers.{index}.self_attn", self.spec.attention
        if not isinstance(attention, MlaSpec):
            return self._gqa(block, attention)
        mla, sparse = self._mla(block, attention), attention.indexer
        if sparse is None:
            return mla
        assert attention.q_rank is not None
        own = index not in sparse.shared_layers
        indexer = self._indexer(f"{block}.indexer", index, sparse, attention.q_rank) if own else None
        return SparseMla(**vars(mla), indexer=indexer)

    def _norm(self, module: str, size: int) -> Norm:
        return Norm(self.reader.vector(f"{module}.weight", size), self.spec.norm_eps)

    def _mla(self, block: str, mla: MlaSpec) -> Mla:
        hidden, matrix = self.spec.hidden_size, self.reader.matrix
        heads = shard_heads(mla, self.groups.attention).queries

        def by_head(module: str, size: int, inputs: int) -> Piece:
            return Piece.of(f"{block}.{module}", mla.heads * size, inputs, _times(heads, size))

        query_size, rank = mla.nope_dim + mla.rope.dim, mla.q_rank
        query = Piece.of(f"{block}.q_a_proj", rank, hidden) if rank else by_head("q_proj", query_size, hidden)
        return Mla(
            kernels=self.kernels,
            rotary=self.rotary,
            heads=len(heads),
            project=matrix(query, Piece.of(f"{block}.kv_a_proj_with_mqa", mla.kv_rank + mla.rope.dim, hidden)),
            output=matrix(Piece.of(f"{block}.o_proj", hidden, mla.heads * mla.v_dim, columns=_times(heads, mla.v_dim))),
            spec=mla,
            query_norm=self._norm(f"{block}.q_a_layernorm", rank) if rank else None,
            q_b_proj=matrix(by_head("q_b_proj", query_size, rank)) if rank else None,
            latent_norm=self._norm(f"{block}.kv_a_layernorm", mla.kv_rank),
            up=matrix(by_head("kv_b_proj", mla.nope_dim + mla.v_dim, mla.kv_rank)),
        )

    def _indexer(self, block: str, layer: int, spec: IndexerSpec, query_rank: int) -> Indexer:
        hidden, size, reader = self.spec.hidden_size, spec.head_dim, self.reader
        # Releases have the key's projection in FP8 and the heads' weights not. Expanding it makes them one product.
        project = reader.allocate((size + spec.heads, hidden), reader.dtype)
        passing = replace(reader, progress=lambda nbytes: None)
        for module, rows in zip(("wk", "weights_proj"), project.split([size, spec.heads]), strict=True):
            stored = passing.matrix(Piece.of(f"{block}.{module}", len(rows), hidden))
            if reader.device.type != "meta":
                rows.copy_(expanded(stored, rows.dtype))
        return Indexer(
            kernels=self.kernels,
            spec=spec,
            layer=layer,
            rotary=self.rotary._replace(interleaved=spec.interleaved),
            project=Weight(project),
            key_norm=Norm(reader.vector(f"{block}.k_norm.weight", size, dtype=torch.float32), INDEX_KEY_EPS),
            key_bias=reader.vector(f"{block}.k_norm.bias", size, dtype=torch.float32),
            q_b_proj=reader.matrix(Piece.of(f"{block}.wq_b", spec.heads * size, query_rank)),
        )

    def _gqa(self, block: str, gqa: GqaSpec) -> Gqa:
        hidden, size, reader = self.spec.hidden_size, gqa.head_dim, self.reader
        shard = shard_heads(gqa, self.groups.attention)
        pieces = [
            Piece.of(f"{block}.q_proj", gqa.heads * size, hidden, _times(shard.queries, size)),
            Piece.of(f"{block}.k_proj", gqa.kv_heads * size, hidden, _times(shard.keys, size)),
            Piece.of(f"{block}.v_proj", gqa.kv_heads * size, hidden, _times(shard.keys, size)),
        ]
        project_bias = output_bias = norms = None
        if gqa.qkv_bias:
            project_bias = torch.cat(
                [reader.vector(f"{each.module}.bias", each.shape[0], each.rows) for each in pieces]
            )
        if gqa.output_bias:
            output_bias = reader.vector(f"{block}.o_proj.bias", hidden)
        if gqa.qk_norm:
            norms = self._norm(f"{block}.q_norm", size), self._norm(f"{block}.k_norm", size)
        return Gqa(
            kernels=self.kernels,
            rotary=self.rotary,
            heads=len(shard.queries),
            project=reader.matrix(*pieces),
            output=reader.matrix(Piece.of(f"{block}.o_proj", hidden, gqa.heads * size, columns=pieces[0].rows)),
            spec=gqa,
            project_bias=project_bias,
            output_bias=output_bias if self.groups.attention.rank == 0 else None,
            norms=norms,
        )
