"""GLM-4.5 (GQA), GLM-4.7-Flash (MLA) and GLM-5 (sparse MLA). All route as DeepSeek-V3 does."""

from moesaic.config.model import ModelSpec
from moesaic.models.families.deepseek import listed_moe_layers, moe_layers, sigmoid_moe
from moesaic.models.families.fields import Fields
from moesaic.models.families.indexer import sparse_mla


def moe(fields: Fields) -> ModelSpec:
    fields = fields.assuming(
        partial_rotary_factor=0.5, routed_scaling_factor=1.0, rms_norm_eps=1e-5, n_shared_experts=1
    )
    attention = fields.gqa(qk_norm=fields.get("use_qk_norm", False), output_bias=False)
    return fields.model(attention, sigmoid_moe(fields), moe_layers(fields, 1))


def lite(fields: Fields) -> ModelSpec:
    fields = fields.assuming(routed_scaling_factor=1.8, rms_norm_eps=1e-5, n_shared_experts=1)
    return fields.model(fields.mla(), sigmoid_moe(fields), listed_moe_layers(fields, 1))


def dsa(fields: Fields) -> ModelSpec:
    fields = fields.assuming(routed_scaling_factor=2.5, rms_norm_eps=1e-5, n_shared_experts=1, index_n_heads=32)
    attention, reusing = sparse_mla(fields, interleaved=True)
    return fields.model(attention, sigmoid_moe(fields), listed_moe_layers(fields, 3), reusing)
