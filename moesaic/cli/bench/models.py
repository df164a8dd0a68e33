"""The two models that `moesaic bench engine` makes for itself, and their workloads."""

import json
from pathlib import Path
from typing import Any, NamedTuple

BUILT_IN = ("v2-lite", "v3-rank")


class Workload(NamedTuple):
    decode: bool
    prompts: int
    length: int

    def __str__(self) -> str:
        return f"{'decode' if self.decode else 'prefill'} {self.prompts} x {self.length}"


def standard_workloads(model: str) -> list[Workload]:
    length, largest = (4096, 128) if model == "v3-rank" else (1024, 256)
    return [Workload(False, 32, 4096), *(Workload(True, batch, length) for batch in (1, 16, largest))]


def write_config(model: str, folder: Path) -> Path:
    """v2-lite has DeepSeek-V2-Lite's dimensions, in BF16. v3-rank has DeepSeek-V3's, in FP8, with 16 layers and 16
    experts: per layer, the arithmetic of one rank of a 16-way deployment, without its communication."""
    config: dict[str, Any] = dict(
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        first_k_dense_replace=1,
        max_position_embeddings=163840,
    )
    if model == "v2-lite":
        mscale = 0.707
        config |= dict(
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
        )
    else:
        mscale = 1.0
        config |= dict(
            model_type="deepseek_v3",
            vocab_size=129280,
            hidden_size=7168,
            intermediate_size=18432,
            moe_intermediate_size=2048,
            num_hidden_layers=16,
            num_attention_heads=128,
            q_lora_rank=1536,
            n_routed_experts=16,
            n_shared_experts=1,
            num_experts_per_tok=8,
            routed_scaling_factor=2.5,
            quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]),
        )
    config["rope_scaling"] = dict(
        type="yarn", factor=40, original_max_position_embeddings=4096, mscale=mscale, mscale_all_dim=mscale
    )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder
