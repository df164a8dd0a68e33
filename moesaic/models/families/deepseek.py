"""DeepSeek-V2, and DeepSeek-V3 with its descendants R1, V3.1, V3.2, Moonlight and Kimi-K2 to K2.7."""

from moesaic.config.model import ModelSpec, MoeSpec
from moesaic.models.families.fields import Fields
from moesaic.models.families.indexer import sparse_mla


def moe_layers(fields: Fields, dense_by_default: int) -> tuple[int, ...]:
    later = range(fields.get("first_k_dense_replace", dense_by_default), fields.size("num_hidden_layers"))
    return tuple(layer for layer in later if layer % fields.positive("moe_layer_freq", 1) == 0)


def listed_moe_layers(fields: Fields, dense_by_default: int) -> tuple[int, ...]:
    """Newer families may list each layer's kind."""
    kinds: list[str] = fields.get("mlp_layer_types", [])
    listed = tuple(layer for layer, kind in enumerate(kinds[: fields.size("num_hidden_layers")]) if kind == "sparse")
    return listed if kinds else moe_layers(fields, dense_by_default)


def sigmoid_moe(fields: Fields) -> MoeSpec:
    """V3's routing, which GLM shares."""
    fields.require("scoring_func", "sigmoid")
    fields.require("topk_method", "noaux_tc")
    return MoeSpec(
        experts=fields.size("n_routed_experts", "num_local_experts"),
        top_k=fields.size("num_experts_per_tok"),
        width=fields.size("moe_intermediate_size"),
        shared_experts=fields.get("n_shared_experts", 0),
        scoring="sigmoid",
        groups=fields.positive("n_group", 1),
        top_groups=fields.positive("topk_group", 1),
        normalize=fields.get("norm_topk_prob", True),
        routed_scale=fields.positive("routed_scaling_factor", 0.0),
    )


def v2(fields: Fields) -> ModelSpec:
    fields.require("scoring_func", "softmax")
    fields.require("topk_method", "greedy", "group_limited_greedy")
    # DeepSeek's code, transformers and the engines each compute something else when this is on. No release sets it.
    fields.require("norm_topk_prob", False)
    fields = fields.assuming(routed_scaling_factor=1.0, n_shared_experts=2)
    limited = fields.get("topk_method", "greedy") == "group_limited_greedy"
    moe = MoeSpec(
        experts=fields.size("n_routed_experts", "num_experts"),
        top_k=fields.size("num_experts_per_tok"),
        width=fields.size("moe_intermediate_size"),
        shared_experts=fields.get("n_shared_experts", 0),
        groups=fields.size("n_group") if limited else 1,
        top_groups=fields.size("topk_group") if limited else 1,
        routed_scale=fields.positive("routed_scaling_factor", 0.0),
    )
    return fields.model(fields.mla(), moe, moe_layers(fields, 0))


def v3(fields: Fields) -> ModelSpec:
    fields = fields.assuming(n_group=8, topk_group=4, routed_scaling_factor=2.5, n_shared_experts=1)
    return fields.model(fields.mla(), sigmoid_moe(fields), moe_layers(fields, 3))


def v32(fields: Fields) -> ModelSpec:
    fields = fields.assuming(n_group=8, topk_group=4, routed_scaling_factor=2.5, n_shared_experts=1)
    attention, reusing = sparse_mla(fields.assuming(index_n_heads=64), interleaved=False)
    return fields.model(attention, sigmoid_moe(fields), listed_moe_layers(fields, 3), reusing)
