"""Qwen3-MoE."""

from moesaic.config.model import ModelSpec, MoeSpec
from moesaic.models.families.fields import Fields


def moe(fields: Fields) -> ModelSpec:
    fields.require("use_sliding_window", False)
    dense: list[int] = fields.get("mlp_only_layers", [])
    every = fields.positive("decoder_sparse_step", 1)
    moe_layers = [n for n in range(fields.size("num_hidden_layers")) if n not in dense and (n + 1) % every == 0]
    experts = MoeSpec(
        experts=fields.size("num_experts", "num_local_experts"),
        top_k=fields.size("num_experts_per_tok"),
        width=fields.size("moe_intermediate_size"),
        normalize=fields.get("norm_topk_prob", False),
    )
    return fields.model(fields.gqa(qk_norm=True), experts, moe_layers)
