"""Attention's checkpoint names, and which heads a rank takes."""

from dataclasses import dataclass

import torch

from moesaic.attention.heads import shard_heads
from moesaic.attention.layers import Gqa, Mla
from moesaic.config.model import GqaSpec, MlaSpec, ModelSpec
from moesaic.kernels.operands import Norm, Rotary
from moesaic.kernels.twins import Kernels
from moesaic.models.shards import Piece, ShardReader
from moesaic.parallel.groups import Groups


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
        return self._mla(block, attention) if isinstance(attention, MlaSpec) else self._gqa(block, attention)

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
            query_up=matrix(by_head("q_b_proj", query_size, rank)) if rank else None,
            latent_norm=self._norm(f"{block}.kv_a_layernorm", mla.kv_rank),
            up=matrix(by_head("kv_b_proj", mla.nope_dim + mla.v_dim, mla.kv_rank)),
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
