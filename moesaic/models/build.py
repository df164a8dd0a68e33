"""Checkpoint names, and which part of each tensor a rank takes."""

from dataclasses import dataclass

import torch

from moesaic.attention.heads import shard_heads
from moesaic.attention.layers import Gqa, Mla
from moesaic.attention.rope import fill_rotary_table
from moesaic.config.errors import ConfigError
from moesaic.config.layout import share
from moesaic.config.model import GqaSpec, MlaSpec, ModelSpec
from moesaic.kernels.operands import Norm, Rotary, RouterRule, Weight
from moesaic.kernels.twins import Kernels
from moesaic.models.decoder import VOCABULARY_UNIT, Decoder, Layer
from moesaic.models.shards import Piece, ShardReader
from moesaic.moe.block import Mlp, Moe
from moesaic.parallel.groups import Groups


def _times(span: range, size: int) -> range:
    return range(span.start * size, span.stop * size)


def _shifted(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def build_decoder(spec: ModelSpec, context: int, groups: Groups, kernels: Kernels, reader: ShardReader) -> Decoder:
    rope = spec.attention.rope
    rotary = Rotary(reader.allocate((context + 1, rope.dim), torch.float32), rope.interleaved)
    if reader.device.type != "meta":
        fill_rotary_table(rotary.table, rope)
    return _Builder(spec, groups, kernels, reader, rotary).decoder()


@dataclass(frozen=True)
class _Builder:
    spec: ModelSpec
    groups: Groups
    kernels: Kernels
    reader: ShardReader
    rotary: Rotary

    def decoder(self) -> Decoder:
        spec, group = self.spec, self.groups.attention
        if spec.vocab_size <= (group.size - 1) * VOCABULARY_UNIT:
            raise ConfigError(f"A vocabulary of {spec.vocab_size} is too small to split. Raise --attn-dp-size.")
        vocabulary = share(spec.vocab_size, group.size, group.rank, VOCABULARY_UNIT)

        def by_token(module: str) -> Weight:
            piece = Piece.of(module, spec.vocab_size, spec.hidden_size, vocabulary)
            return self.reader.matrix(piece, quantizable=False)

        embedding = by_token("model.embed_tokens")
        return Decoder(
            spec=spec,
            kernels=self.kernels,
            groups=self.groups,
            vocabulary=vocabulary,
            embedding=embedding.data,
            layers=[self._layer(index) for index in range(spec.layers)],
            norm=self._norm("model.norm", spec.hidden_size),
            head=embedding if spec.tied_embeddings else by_token("lm_head"),
            expert_slots=self._routed_slots + self._shared_slots,
        )

    def _norm(self, module: str, size: int) -> Norm:
        return Norm(self.reader.vector(f"{module}.weight", size), self.spec.norm_eps)

    def _layer(self, index: int) -> Layer:
        spec, layer, attention = self.spec, f"model.layers.{index}", self.spec.attention
        block = f"{layer}.self_attn"
        return Layer(
            self._norm(f"{layer}.input_layernorm", spec.hidden_size),
            self._mla(block, attention) if isinstance(attention, MlaSpec) else self._gqa(block, attention),
            self._norm(f"{layer}.post_attention_layernorm", spec.hidden_size),
            self._moe(layer) if index in spec.moe.layers else self._mlp(f"{layer}.mlp", spec.dense_width),
        )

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

    def _mlp_pieces(self, block: str, width: int, part: range) -> list[Piece]:
        """Gate, up and down."""
        hidden = self.spec.hidden_size
        return [
            Piece.of(f"{block}.gate_proj", width, hidden, part),
            Piece.of(f"{block}.up_proj", width, hidden, part),
            Piece.of(f"{block}.down_proj", hidden, width, columns=part),
        ]

    def _mlp(self, block: str, width: int) -> Mlp:
        gate, up, down = self._mlp_pieces(block, width, range(width))
        return Mlp(self.kernels, self.reader.matrix(gate, up), self.reader.matrix(down))

    def _expert_pieces(self, layer: str, expert: int, part: range) -> list[Piece]:
        moe, hidden = self.spec.moe, self.spec.hidden_size
        if moe.stacked_names is None:
            return self._mlp_pieces(f"{layer}.mlp.experts.{expert}", moe.width, part)
        gate_up, down = (f"{layer}.{name}" for name in moe.stacked_names)
        gate = Piece(gate_up, (moe.experts, 2 * moe.width, hidden), part, range(hidden), expert)
        return [
            gate,
            gate._replace(rows=_shifted(part, moe.width)),
            Piece(down, (moe.experts, hidden, moe.width), range(hidden), part, expert),
        ]

    @property
    def _routed_slots(self) -> int:
        return -(-self.spec.moe.experts // self.groups.layout.ep_size)

    @property
    def _shared_slots(self) -> int:
        """Where every rank has every expert, shared experts are slots too, which saves their launches."""
        moe, fp8 = self.spec.moe, self.spec.fp8
        on_grid = fp8 is None or all(moe.width % size == 0 for size in fp8.block)
        spare = moe.experts - moe.top_k >= moe.shared_experts  # the routing kernel lends them unchosen experts' lanes
        return moe.shared_experts if self.groups.layout.ep_size == 1 and on_grid and spare else 0

    def _moe(self, layer: str) -> Moe:
        spec, moe, reader, layout, rank = (
            self.spec,
            self.spec.moe,
            self.reader,
            self.groups.layout,
            self.groups.world.rank,
        )
        # Cutting on block edges keeps FP8 scales whole. A rank may be left with a narrower part, or with none.
        unit = spec.fp8.block[1] if spec.fp8 else 32
        part = share(moe.width, layout.expert_tp_size, layout.expert_tp_rank(rank), unit) or range(0)
        experts = [self._expert_pieces(layer, expert, part) for expert in range(moe.experts)]
        for pieces in experts:
            for piece in pieces:
                reader.check(piece)
        first = layout.ep_rank(rank) * self._routed_slots
        held = experts[first : first + self._routed_slots] or experts[:1]
        shared_block, shared_width = f"{layer}.mlp.shared_experts", moe.shared_experts * moe.width
        for index in range(self._shared_slots):
            held.append(self._mlp_pieces(shared_block, shared_width, _shifted(part, index * moe.width)))
        slots, router, sigmoid = (
            self._routed_slots + self._shared_slots,
            f"{layer}.{moe.router_name}",
            moe.scoring == "sigmoid",
        )
        return Moe(
            kernels=self.kernels,
            router=reader.matrix(Piece.of(router, moe.experts, spec.hidden_size), quantizable=False),
            bias=reader.vector(f"{router}.e_score_correction_bias", moe.experts, dtype=torch.float32)
            if sigmoid
            else None,
            rule=RouterRule(
                moe.top_k, sigmoid, moe.groups, moe.top_groups, moe.normalize, moe.routed_scale, self._shared_slots
            ),
            gate_up=reader.stack([pieces[:2] for pieces in held], slots),
            down=reader.stack([pieces[2:] for pieces in held], slots),
            shared=self._mlp(shared_block, shared_width) if shared_width and not self._shared_slots else None,
        )
