"""Putting a rank's decoder together from a checkpoint."""

import torch

from moesaic.attention.rope import fill_rotary_table
from moesaic.config.errors import ConfigError
from moesaic.config.layout import share
from moesaic.config.model import ModelSpec
from moesaic.eplb.expert_layout import ExpertLayout
from moesaic.kernels.operands import Norm, Rotary, Weight
from moesaic.kernels.reference import Kernels
from moesaic.models.build_attention import AttentionBuilder
from moesaic.models.build_mlp import MlpBuilder
from moesaic.models.decoder import VOCABULARY_UNIT, Decoder, Layer, Mtp
from moesaic.parallel.groups import Groups
from moesaic.weights.shards import Piece, ShardReader


def build_decoder(
    spec: ModelSpec, context: int, groups: Groups, kernels: Kernels, reader: ShardReader, expert_layout: ExpertLayout
) -> Decoder:
    group, rope = groups.attention, spec.attention.rope
    if spec.vocab_size <= (group.size - 1) * VOCABULARY_UNIT:
        raise ConfigError(f"A vocabulary of {spec.vocab_size} is too small to split. Raise --attn-dp-size.")
    vocabulary = share(spec.vocab_size, group.size, group.rank, VOCABULARY_UNIT)
    rotary = Rotary(reader.allocate((context + 1, rope.dim), torch.float32), rope.interleaved)
    if reader.device.type != "meta":
        fill_rotary_table(rotary.table, rope)
    attention = AttentionBuilder(spec, groups, kernels, reader, rotary)
    mlp = MlpBuilder(spec, groups, kernels, reader, expert_layout)

    def by_token(module: str) -> Weight:
        return reader.matrix(Piece.of(module, spec.vocab_size, spec.hidden_size, vocabulary), quantizable=False)

    def norm(module: str) -> Norm:
        return Norm(reader.vector(f"{module}.weight", spec.hidden_size), spec.norm_eps)

    def layer(index: int) -> Layer:
        name = f"model.layers.{index}"
        return Layer(
            norm(f"{name}.input_layernorm"),
            attention.build(index),
            norm(f"{name}.post_attention_layernorm"),
            mlp.build(index),
        )

    def mtp(name: str) -> Mtp:
        join = reader.matrix(Piece.of(f"{name}.eh_proj", spec.hidden_size, 2 * spec.hidden_size))
        return Mtp(
            norm(f"{name}.enorm"), norm(f"{name}.hnorm"), join, layer(spec.layers), norm(f"{name}.shared_head.norm")
        )

    embedding = by_token("model.embed_tokens")
    return Decoder(
        spec=spec,
        kernels=kernels,
        groups=groups,
        vocabulary=vocabulary,
        embedding=embedding.data,
        layers=[layer(index) for index in range(spec.layers)],
        norm=norm("model.norm"),
        head=embedding if spec.tied_embeddings else by_token("lm_head"),
        expert_slots=mlp.slots,
        expert_layout=expert_layout,
        mtp=mtp(f"model.layers.{spec.layers}") if spec.mtp else None,
    )
