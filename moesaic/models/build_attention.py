"""Attention's checkpoint names, and which heads a rank takes."""

import torch

from moesaic.attention.base import Attention
from moesaic.attention.gqa import Gqa
from moesaic.attention.heads import shard_heads
from moesaic.attention.mla import Mla
from moesaic.attention.rope import fill_rotary_table
from moesaic.attention.sparse import Indexer, SparseMla, index_key_width
from moesaic.attention.wide_norm_gqa import WideNormGqa
from moesaic.config.layout import share
from moesaic.config.model import AttentionSpec, CompressedSpec, GqaSpec, IndexerSpec, MlaSpec, ModelSpec, Rope
from moesaic.kernels.operands import FP8, Norm, Quant, Rotary
from moesaic.kernels.reference import Kernels
from moesaic.models.build_compressed import CompressedBuilder
from moesaic.parallel.groups import Group
from moesaic.weights.four_bit import FourBit
from moesaic.weights.source import Piece
from moesaic.weights.store import VectorPiece, WeightStore

INDEX_KEY_EPS = 1e-6  # whatever rms_norm_eps is


def _times(span: range, size: int) -> range:
    return range(span.start * size, span.stop * size)


class AttentionBuilder:
    def __init__(
        self,
        model: ModelSpec,
        group: Group,
        kernels: Kernels,
        weights: WeightStore,
        kv_dtype: torch.dtype,
        context: int,
    ) -> None:
        self._model, self._group, self._kernels, self._weights = model, group, kernels, weights
        self._kv_dtype = kv_dtype
        self._rotaries = {rope: self._rotary(rope, context) for rope in {spec.rope for spec in model.attention_specs}}

    def build(self, block: str, spec: AttentionSpec) -> Attention:
        if isinstance(spec, CompressedSpec):
            builder = CompressedBuilder(self._model, self._group, self._kernels, self._weights, self._kv_dtype)
            return builder.build(block, spec, self._rotaries[spec.rope])
        if isinstance(spec, GqaSpec):
            return self._gqa(block, spec)
        mla = self._mla(block, spec)
        if spec.indexer is None:
            return mla
        indexer = None if spec.indexer.reuses_topk else self._indexer(f"{block}.indexer", spec.indexer, mla)
        return SparseMla(**vars(mla), indexer=indexer)

    def _rotary(self, rope: Rope, context: int) -> Rotary:
        table = self._weights.buffer((context + 1, rope.dim), torch.float32)
        if not table.is_meta:
            fill_rotary_table(table, rope)
        return Rotary(table, rope.interleaved)

    def _norm(self, module: str, size: int) -> Norm:
        return Norm(self._weights.vector(f"{module}.weight", size), self._model.norm_eps)

    def _mla(self, block: str, spec: MlaSpec) -> Mla:
        hidden, matrix = self._model.hidden_size, self._weights.matrix
        heads = share(spec.heads, self._group.size, self._group.rank)

        def by_head(module: str, size: int, inputs: int) -> Piece:
            return Piece.of(f"{block}.{module}", spec.heads * size, inputs, _times(heads, size))

        query_size, rank = spec.nope_dim + spec.rope.dim, spec.q_rank
        query = Piece.of(f"{block}.q_a_proj", rank, hidden) if rank else by_head("q_proj", query_size, hidden)
        kv_a = Piece.of(f"{block}.kv_a_proj_with_mqa", spec.kv_rank + spec.rope.dim, hidden)
        kv_b = by_head("kv_b_proj", spec.nope_dim + spec.v_dim, spec.kv_rank)
        absorbable = not isinstance(self._weights.format_of(kv_b), FourBit)  # decode reads it along both of its axes
        return Mla(
            kernels=self._kernels,
            rotary=self._rotaries[spec.rope],
            heads=len(heads),
            kv_dtype=self._kv_dtype,
            spec=spec,
            qkv_a_proj=self._weights.matrix_in_any_formats(query, kv_a),  # AWQ releases leave kv_a unquantised
            q_a_layernorm=self._norm(f"{block}.q_a_layernorm", rank) if rank else None,
            q_b_proj=matrix(by_head("q_b_proj", query_size, rank)) if rank else None,
            kv_a_layernorm=self._norm(f"{block}.kv_a_layernorm", spec.kv_rank),
            kv_b_proj=matrix(kv_b) if absorbable else self._weights.dequantized_matrix(kv_b),
            o_proj=matrix(
                Piece.of(f"{block}.o_proj", hidden, spec.heads * spec.v_dim, columns=_times(heads, spec.v_dim))
            ),
        )

    def _indexer(self, block: str, spec: IndexerSpec, mla: Mla) -> Indexer:
        hidden, size, weights, fp8 = self._model.hidden_size, spec.head_dim, self._weights, self._model.fp8
        assert mla.spec.q_rank is not None
        # Keys are cached in FP8, as DeepSeek's are, if the KV cache is, or if an FP8 checkpoint runs in bfloat16.
        fp8_keys = self._kv_dtype == FP8 or (fp8 is not None and self._kernels.dtype == torch.bfloat16)
        return Indexer(
            kernels=self._kernels,
            spec=spec,
            rotary=mla.rotary._replace(interleaved=spec.interleaved),
            key_quant=Quant(index_key_width(spec), fp8 is not None and fp8.power_of_two_scales) if fp8_keys else None,
            # Releases have the key's projection in FP8 and the heads' weights not. Dequantised, they are one GEMM.
            wk_weights_proj=weights.dequantized_matrix(
                Piece.of(f"{block}.wk", size, hidden), Piece.of(f"{block}.weights_proj", spec.heads, hidden)
            ),
            k_norm=Norm(weights.vector(f"{block}.k_norm.weight", size, torch.float32), INDEX_KEY_EPS),
            k_bias=weights.vector(f"{block}.k_norm.bias", size, torch.float32),
            wq_b=weights.matrix(Piece.of(f"{block}.wq_b", spec.heads * size, mla.spec.q_rank)),
        )

    def _gqa(self, block: str, spec: GqaSpec) -> Gqa:
        hidden, size, weights = self._model.hidden_size, spec.head_dim, self._weights
        shard = shard_heads(spec.heads, spec.kv_heads, self._group)
        qkv = [
            Piece.of(f"{block}.q_proj", spec.heads * size, hidden, _times(shard.queries, size)),
            Piece.of(f"{block}.k_proj", spec.kv_heads * size, hidden, _times(shard.keys, size)),
            Piece.of(f"{block}.v_proj", spec.kv_heads * size, hidden, _times(shard.keys, size)),
        ]
        qkv_bias = o_bias = qk_norms = None
        if spec.qkv_bias:
            qkv_bias = weights.joined_vector(
                *(VectorPiece(f"{each.module}.bias", each.shape[0], each.rows) for each in qkv)
            )
        if spec.output_bias:
            o_bias = weights.vector(f"{block}.o_proj.bias", hidden)
        if spec.qk_norm and not spec.qk_norm_spans_heads:
            qk_norms = self._norm(f"{block}.q_norm", size), self._norm(f"{block}.k_norm", size)
        gqa = Gqa(
            kernels=self._kernels,
            rotary=self._rotaries[spec.rope],
            heads=len(shard.queries),
            kv_dtype=self._kv_dtype,
            spec=spec,
            kv_heads=shard.keys,
            qkv_proj=weights.matrix(*qkv),
            qkv_bias=qkv_bias,
            qk_norms=qk_norms,
            o_proj=weights.matrix(Piece.of(f"{block}.o_proj", hidden, spec.heads * size, columns=qkv[0].rows)),
            o_bias=o_bias if self._group.rank == 0 else None,
        )
        if not spec.qk_norm_spans_heads:
            return gqa
        norms = zip(("q_norm", "k_norm"), qkv, strict=False)
        gains = weights.joined_vector(
            *(VectorPiece(f"{block}.{name}.weight", of.shape[0], of.rows) for name, of in norms)
        )
        return WideNormGqa(**vars(gqa), group=self._group, norm=Norm(gains, self._model.norm_eps))
