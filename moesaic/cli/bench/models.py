"""The models that `moesaic bench engine` makes for itself, and their workloads. docs/performance.md describes them."""

import json
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

_FP8 = dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]))
_INT4 = dict(targets=[r"re:.*\.experts\."], weights=dict(type="int", num_bits=4, strategy="group", group_size=32))
_INT4_EXPERTS = dict(quant_method="compressed-tensors", format="pack-quantized", config_groups=dict(experts=_INT4))
_MLA = dict(kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, first_k_dense_replace=1)


def _yarn(mscale: float) -> dict[str, Any]:
    scaling = dict(type="yarn", factor=40, original_max_position_embeddings=4096, mscale=mscale, mscale_all_dim=mscale)
    return dict(max_position_embeddings=163840, rope_scaling=scaling)


_V3 = dict(
    model_type="deepseek_v3",
    hidden_size=7168,
    q_lora_rank=1536,
    n_shared_experts=1,
    num_experts_per_tok=8,
    routed_scaling_factor=2.5,
    **_MLA,
    **_yarn(1.0),
    **_FP8,
)

# A "rank" or "tp8" model is one rank's arithmetic in a deployment, without its communication.
BUILT_IN = MappingProxyType(
    {
        "v2-lite": dict(
            model_type="deepseek_v2",
            vocab_size=102400,
            hidden_size=2048,
            intermediate_size=10944,
            moe_intermediate_size=1408,
            num_hidden_layers=27,
            num_attention_heads=16,
            n_routed_experts=64,
            n_shared_experts=2,
            num_experts_per_tok=6,
            **_MLA,
            **_yarn(0.707),
        ),
        "v3-rank": dict(
            _V3,
            vocab_size=129280,
            intermediate_size=18432,
            moe_intermediate_size=2048,
            num_hidden_layers=16,
            num_attention_heads=128,
            n_routed_experts=16,
        ),
        "v3-tp8": dict(
            _V3,
            vocab_size=16384,
            intermediate_size=2304,
            moe_intermediate_size=256,
            num_hidden_layers=24,
            num_attention_heads=16,
            n_routed_experts=256,
        ),
        "k2-tp8": dict(
            _V3,
            vocab_size=20480,
            intermediate_size=2304,
            moe_intermediate_size=256,
            num_hidden_layers=20,
            num_attention_heads=8,
            n_routed_experts=384,
            n_group=1,
            topk_group=1,
            routed_scaling_factor=2.827,
            rope_theta=50000,
            num_nextn_predict_layers=0,
            quantization_config=_INT4_EXPERTS,
        ),
        "v4-rank": dict(
            model_type="deepseek_v4",
            vocab_size=129280,
            hidden_size=4096,
            moe_intermediate_size=2048,
            num_hidden_layers=43,
            num_attention_heads=64,
            head_dim=512,
            q_lora_rank=1024,
            qk_rope_head_dim=64,
            compress_ratios=[0, 0, *[4, 128] * 20, 4],
            n_routed_experts=64,
            num_experts_per_tok=6,
            num_nextn_predict_layers=0,
            expert_dtype="fp4",
            max_position_embeddings=1 << 20,
            rope_scaling=dict(type="yarn", factor=16, original_max_position_embeddings=65536),
            quantization_config=dict(_FP8["quantization_config"], scale_fmt="ue8m0"),
        ),
        "qwen3-30b": dict(
            _FP8,
            model_type="qwen3_moe",
            vocab_size=151936,
            hidden_size=2048,
            intermediate_size=6144,
            moe_intermediate_size=768,
            num_hidden_layers=48,
            num_attention_heads=32,
            num_key_value_heads=4,
            head_dim=128,
            num_experts=128,
            num_experts_per_tok=8,
            norm_topk_prob=True,
            rope_theta=1e7,
            max_position_embeddings=262144,
        ),
        "glm-flash": dict(
            _MLA,
            model_type="glm4_moe_lite",
            vocab_size=154880,
            hidden_size=2048,
            intermediate_size=10240,
            moe_intermediate_size=1536,
            num_hidden_layers=24,
            num_attention_heads=20,
            q_lora_rank=768,
            qk_nope_head_dim=192,
            v_head_dim=256,
            n_routed_experts=64,
            num_experts_per_tok=4,
            rope_theta=1e6,
            max_position_embeddings=202752,
        ),
    }
)
DEFAULT_MODELS = ("v2-lite", "v3-rank")


class Workload(NamedTuple):
    decode: bool
    prompts: int
    length: int

    def __str__(self) -> str:
        return f"{'decode' if self.decode else 'prefill'} {self.prompts} x {self.length}"


def standard_workloads(model: str) -> list[Workload]:
    if model == "v4-rank":
        decodes = (1, 8192), (16, 8192), (128, 8192), (4, 131072)
        return [Workload(False, 16, 4096), *(Workload(True, *size) for size in decodes)]
    length = 4096 if model == "v3-rank" else 1024
    if model in BUILT_IN and model != "v2-lite":
        decodes = (1, length), (16, length), (128, length), (3, 32768)
        return [Workload(False, 16, 4096), Workload(False, 1, 32768), *(Workload(True, *size) for size in decodes)]
    return [Workload(False, 32, 4096), *(Workload(True, batch, length) for batch in (1, 16, 256))]


def write_config(model: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(BUILT_IN[model], indent=2))
    return folder
