"""GLM-4.5 (GQA) and GLM-4.7-Flash (MLA). Both route as DeepSeek-V3 does."""

from moesaic.config.model import ModelSpec
from moesaic.models.families.deepseek import moe_layers, sigmoid_moe
from moesaic.models.families.fields import Fields


def moe(fields: Fields) -> ModelSpec:
    fields = fields.assuming(
        partial_rotary_factor=0.5, routed_scaling_factor=1.0, rms_norm_eps=1e-5, n_shared_experts=1
    )
    attention = fields.gqa(qk_norm=fields.get("use_qk_norm", False), output_bias=False)
    return fields.model(attention, sigmoid_moe(fields, moe_layers(fields, 1)))


def lite(fields: Fields) -> ModelSpec:
    fields = fields.assuming(routed_scaling_factor=1.8, rms_norm_eps=1e-5, n_shared_experts=1)
    kinds: list[str] = fields.get("mlp_layer_types", [])
    layers = [layer for layer, kind in enumerate(kinds) if kind == "sparse"] if kinds else moe_layers(fields, 1)
    return fields.model(fields.mla(), sigmoid_moe(fields, layers))
