"""DeepSeek-V4, Flash and Pro, as released or as transformers saves them."""

from typing import Any

from msgspec.structs import replace

from moesaic.config.errors import ConfigError
from moesaic.config.model import (
    CompressedSpec,
    DsparkSpec,
    IndexerSpec,
    LayerSpec,
    ModelSpec,
    MoeNames,
    MoeSpec,
    Names,
    Rope,
    StreamsSpec,
    stacks,
)
from moesaic.models.families.fields import Fields

SLIDING, SPARSE, HEAVY = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"

_RELEASED = MoeNames(
    router="ffn.gate",
    bias="ffn.gate.bias",
    experts=tuple(f"ffn.experts.{{}}.w{number}" for number in (1, 3, 2)),
    shared=tuple(f"ffn.shared_experts.w{number}" for number in (1, 3, 2)),
)
_NAMES = Names(
    embedding="embed",
    lm_head="head",
    norm="norm",
    layer="layers.{}",
    draft_layer="mtp.{}",
    attention="attn",
    attention_norm="attn_norm",
    mlp_norm="ffn_norm",
    # transformers saves a mixture of the released names and its own, or with save_original_format=False only its own.
    renames=(
        (r"^model\.", ""),
        (r"^embed_tokens\.", "embed."),
        (r"^lm_head\.", "head."),
        (r"^hc_head\.hc_", "hc_head_"),
        (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
        (r"\.self_attn\.", ".attn."),
        (r"\.mlp\.", ".ffn."),
        (r"\.input_layernorm\.", ".attn_norm."),
        (r"\.post_attention_layernorm\.", ".ffn_norm."),
        (r"\.compressor\.indexer\.(?:scorer\.)?(weights_proj|q_b_proj)", r".indexer.\1"),
        (r"\.compressor\.indexer\.", ".indexer.compressor."),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
        (r"\.compressor\.kv_norm\.", ".compressor.norm."),
        (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
        (r"\.(kv|[qo]_[ab])_proj\.", r".w\1."),
        (r"\.q_a_norm\.", ".q_norm."),
        (r"\.position_bias$", ".ape"),
        (r"\.sinks$", ".attn_sink"),
        (r"\.e_score_correction_bias$", ".bias"),
        (r"\.gate_proj\.", ".w1."),
        (r"\.down_proj\.", ".w2."),
        (r"\.up_proj\.", ".w3."),
    ),
)


def _kinds(fields: Fields, name: str, listed: list[Any], known: dict[Any, str]) -> list[str]:
    layers = fields.size("num_hidden_layers")
    if len(listed) < layers or any(isinstance(kind, list | dict) or kind not in known for kind in listed[:layers]):
        raise ConfigError(
            f"config.json's {name} must give each of the {layers} layers one of {', '.join(map(repr, known))}."
        )
    return [known[kind] for kind in listed[:layers]]


def _ropes(fields: Fields) -> tuple[Rope, Rope]:
    """Of the layers with a window alone, and of the others. YaRN stretches only the second, and scales nothing."""
    given: dict[str, Any] = fields.get("rope_scaling", {}) or fields.get("rope_parameters", {})
    head_dim = fields.size("head_dim")
    dim = fields.get("qk_rope_head_dim", int(head_dim * fields.get("partial_rotary_factor", 0.125)))
    if dim >= head_dim:
        raise ConfigError(f"config.json gives rope {dim} dimensions, which must be fewer than head_dim's {head_dim}.")
    main, compress = given.get("main"), given.get("compress")
    if not (isinstance(main, dict) and isinstance(compress, dict)):
        main = dict(rope_theta=fields.get("rope_theta", 1e4))
        compress = dict(attention_factor=1.0) | given | dict(rope_theta=fields.get("compress_rope_theta", 1.6e5))
    plain, stretched = (fields.with_rope(each).rope(dim, interleaved=True) for each in (main, compress))
    return plain, stretched


def _attentions(fields: Fields) -> dict[str, CompressedSpec]:
    plain, stretched = _ropes(fields)
    sliding = CompressedSpec(
        heads=fields.size("num_attention_heads"),
        head_dim=fields.size("head_dim"),
        q_rank=fields.size("q_lora_rank"),
        groups=fields.positive("o_groups", 8),
        o_rank=fields.positive("o_lora_rank", 1024),
        window=fields.positive("sliding_window", 128),
        rope=plain,
    )
    indexer = IndexerSpec(
        heads=fields.positive("index_n_heads", 64),
        head_dim=fields.positive("index_head_dim", 128),
        top_k=fields.positive("index_topk", 512),
        interleaved=True,
    )
    rates: dict[str, Any] = {SPARSE: 4, HEAVY: 128} | fields.get("compress_rates", {})
    if not all(type(rate) is int and 0 < rate <= 1024 and rate.bit_count() == 1 for rate in rates.values()):
        raise ConfigError(f"config.json has compress_rates = {rates}, which must be powers of two up to 1024.")
    if sliding.heads % sliding.groups:
        raise ConfigError(
            f"config.json has {sliding.heads} attention heads, which {sliding.groups} o_groups do not divide."
        )
    if indexer.head_dim < plain.dim:
        raise ConfigError(f"config.json has index_head_dim = {indexer.head_dim}, too few for rope's {plain.dim}.")
    return {
        SLIDING: sliding,
        SPARSE: replace(sliding, rope=stretched, ratio=rates[SPARSE], indexer=indexer),
        HEAVY: replace(sliding, rope=stretched, ratio=rates[HEAVY]),
    }


def _dspark(fields: Fields, sliding: CompressedSpec, moe: MoeSpec) -> DsparkSpec | None:
    if not (block := fields.get("dspark_block_size", 0)):
        return None
    listed: list[Any] = fields.get("dspark_target_layer_ids", [])
    targets = [layer for layer in range(fields.size("num_hidden_layers")) if layer in listed]
    noise = fields.get("dspark_noise_token_id", 0)
    if not targets or targets != listed or noise >= fields.size("vocab_size"):
        raise ConfigError(
            "config.json's dspark_target_layer_ids must be some of the model's layers, in order, and its "
            "dspark_noise_token_id must be in the vocabulary."
        )
    return DsparkSpec(
        stages=(LayerSpec(replace(sliding, block=block), moe),) * fields.positive("n_mtp_layers", 3),
        block=block,
        noise_token_id=noise,
        target_layers=tuple(targets),
        markov_rank=fields.size("dspark_markov_rank"),
    )


def v4(fields: Fields) -> ModelSpec:
    for name, only in dict(scoring_func="sqrtsoftplus", topk_method="noaux_tc", norm_topk_prob=True).items():
        fields.require(name, only)
    for name, value in dict(attention_bias=False, num_key_value_heads=1, n_shared_experts=1).items():
        fields.require(name, value)
    attentions, layers = _attentions(fields), fields.size("num_hidden_layers")
    listed: list[Any]
    if listed := fields.get("layer_types", []):
        kinds = _kinds(fields, "layer_types", listed, {kind: kind for kind in attentions})
    else:
        kinds = _kinds(
            fields, "compress_ratios", fields.get("compress_ratios", []), {0: SLIDING, 4: SPARSE, 128: HEAVY}
        )
    if set(kinds) == {SLIDING}:
        raise ConfigError("config.json has no layer with compressed attention, and a deepseek_v4 model needs one.")
    listed = (
        fields.get("mlp_layer_types", [])
        or ["hash_moe"] * min(fields.get("num_hash_layers", 3), layers) + ["moe"] * layers
    )
    routers = _kinds(fields, "mlp_layer_types", listed, dict(hash_moe="hash_moe", moe="moe"))
    moe = MoeSpec(
        experts=fields.size("n_routed_experts", "num_local_experts"),
        top_k=fields.size("num_experts_per_tok"),
        width=fields.size("moe_intermediate_size"),
        shared_experts=1,
        scoring="sqrtsoftplus",
        normalize=True,
        routed_scale=fields.positive("routed_scaling_factor", 1.5),
        swiglu_limit=fields.positive("swiglu_limit", 10.0),
        namings=(_RELEASED, replace(_RELEASED, experts=stacks("ffn"), bare=True)),
    )
    streams = StreamsSpec(
        count=fields.positive("hc_mult", 4),
        sinkhorn_rounds=fields.positive("hc_sinkhorn_iters", 20),
        eps=fields.get("hc_eps", 1e-6),
    )
    model = fields.assuming(intermediate_size=moe.width).model(
        attentions[HEAVY], moe, (), streams=streams, names=_NAMES
    )
    # The releases with DSpark count one MTP layer too, but what they have under its name is DSpark's first stage.
    dspark = _dspark(fields, attentions[SLIDING], moe)
    return replace(
        model,
        layers=tuple(
            LayerSpec(attentions[kind], replace(moe, hashed=router == "hash_moe"))
            for kind, router in zip(kinds, routers, strict=True)
        ),
        mtp_layer=LayerSpec(attentions[SLIDING], moe)
        if fields.get("num_nextn_predict_layers", 1) and not dspark
        else None,
        dspark=dspark,
    )
