"""Mixtral, and MiniMax-M2, whose experts have the same names."""

from moesaic.config.errors import ConfigError
from moesaic.config.model import ModelSpec, MoeNames, MoeSpec, stacks
from moesaic.models.families.fields import Fields

_EXPERTS = tuple(f"block_sparse_moe.experts.{{}}.w{number}" for number in (1, 3, 2))
_NAMINGS = (
    MoeNames(router="block_sparse_moe.gate", bias="block_sparse_moe.e_score_correction_bias", experts=_EXPERTS),
    MoeNames(bias="mlp.e_score_correction_bias", experts=stacks("mlp"), bare=True),
    MoeNames(bias="mlp.e_score_correction_bias"),
)


def _moe(fields: Fields, sigmoid: bool) -> MoeSpec:
    window = fields.get("sliding_window", 0)
    if 0 < window < fields.size("max_position_embeddings"):
        raise ConfigError(f"config.json has sliding_window = {window}, but sliding-window attention is not supported.")
    return MoeSpec(
        experts=fields.size("num_local_experts"),
        top_k=fields.size("num_experts_per_tok"),
        width=fields.size("intermediate_size"),
        scoring="sigmoid" if sigmoid else "softmax",
        normalize=True,
        namings=_NAMINGS,
    )


def mixtral(fields: Fields) -> ModelSpec:
    fields = fields.assuming(rope_theta=1e6, rms_norm_eps=1e-5)
    return fields.model(fields.gqa(), _moe(fields, sigmoid=False), range(fields.size("num_hidden_layers")))


def minimax_m2(fields: Fields) -> ModelSpec:
    for name, only in dict(scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0).items():
        fields.require(name, only)
    fields.require("use_qk_norm", True)
    fields.require("qk_norm_type", "per_layer")
    kinds: list[int] = fields.get("attn_type_list", [])
    if any(kind != 1 for kind in kinds):
        raise ConfigError("config.json's attn_type_list has linear attention, which is not supported.")
    head_dim = fields.positive("head_dim", 128)
    fields.require("attention_bias", False)
    # Its MTP modules are not DeepSeek's, and the releases leave them out.
    fields = fields.assuming(head_dim=head_dim, rope_theta=5e6, num_nextn_predict_layers=0)
    attention = fields.gqa(rotary_dim=fields.get("rotary_dim", 0), qk_norm=True, qk_norm_spans_heads=True)
    return fields.model(attention, _moe(fields, sigmoid=True), range(fields.size("num_hidden_layers")))
