"""Granite MoE."""

from moesaic.config.model import ModelSpec, MoeNames, MoeSpec, stacks
from moesaic.models.families.fields import Fields

_BLOCK = "block_sparse_moe"
_NAMINGS = (
    MoeNames(router=f"{_BLOCK}.router.layer", experts=(f"{_BLOCK}.input_linear", f"{_BLOCK}.output_linear")),
    MoeNames(router=f"{_BLOCK}.router", experts=stacks(_BLOCK), bare=True),
)


def moe(fields: Fields) -> ModelSpec:
    experts = MoeSpec(
        experts=fields.size("num_local_experts"),
        top_k=fields.size("num_experts_per_tok"),
        width=fields.size("intermediate_size"),
        normalize=True,
        namings=_NAMINGS,
    )
    return fields.model(
        fields.gqa(softmax_scale=fields.get("attention_multiplier", 1.0)),
        experts,
        range(fields.size("num_hidden_layers")),
        embedding_scale=fields.get("embedding_multiplier", 1.0),
        residual_scale=fields.get("residual_multiplier", 1.0),
        logit_scale=1 / fields.positive("logits_scaling", 1.0),
    )
