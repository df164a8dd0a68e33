"""Tiny DeepSeek-V4 checkpoints with nothing at a neutral value, as transformers saves them and as they are released."""

import copy
import json
import re
from pathlib import Path

import torch
import transformers

from tests.checkpoints import BOS, EOS, VOCAB_SIZE, _random_like, _save_tokenizer, copy_with_tensors, read_tensors
from tests.quantizers import deepseek_mxfp4, fp8_blocks

PAGE = 16
# In the spelling of the released config.json. With few index heads, many scores would tie at zero.
RELEASED = dict(
    vocab_size=VOCAB_SIZE,
    hidden_size=64,
    num_hidden_layers=3,
    compress_ratios=[0, 4, 128, 0],
    num_hash_layers=1,
    num_attention_heads=4,
    head_dim=48,
    qk_rope_head_dim=16,
    q_lora_rank=32,
    o_groups=2,
    o_lora_rank=32,
    sliding_window=128,
    index_n_heads=24,
    index_head_dim=32,
    index_topk=5,
    n_routed_experts=8,
    num_experts_per_tok=3,
    moe_intermediate_size=128,
    routed_scaling_factor=2.5,
    swiglu_limit=1.0,
    hc_mult=4,
    hc_sinkhorn_iters=3,
    hc_eps=1e-2,
    max_position_embeddings=2048,
    rope_theta=500,
    compress_rope_theta=3000,
    rope_scaling=dict(type="yarn", factor=8, original_max_position_embeddings=256, beta_fast=32, beta_slow=1),
    bos_token_id=BOS,
    eos_token_id=EOS,
)
# A few dozen tokens pass this window and both ratios several times.
SMALL = dict(sliding_window=11, compress_rates=dict(compressed_sparse_attention=4, heavily_compressed_attention=PAGE))
FLASH = dict(model_type="deepseek_v4", vocab_size=129280, hidden_size=4096, num_hidden_layers=43, head_dim=512)
FLASH |= dict(num_attention_heads=64, q_lora_rank=1024, qk_rope_head_dim=64, max_position_embeddings=1 << 20)
FLASH |= dict(n_routed_experts=256, num_experts_per_tok=6, moe_intermediate_size=2048, expert_dtype="fp4")
FLASH |= dict(compress_ratios=[0, 0, *[4, 128] * 20, 4, 0])
FLASH |= dict(quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128], scale_fmt="ue8m0"))


def random_model(**changes):
    config = transformers.AutoConfig.for_model("deepseek_v4", **copy.deepcopy(RELEASED | changes))
    with torch.random.fork_rng(devices=[]):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
        )
    generator = torch.Generator().manual_seed(0)
    for name, tensor in sorted(model.state_dict().items()):
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts, generator=generator).topk(tensor.shape[1])[1])
        elif name.endswith(("sinks", "position_bias", "base", "scale")):
            tensor.copy_(torch.randn(tensor.shape, generator=generator) + name.endswith("scale"))
        else:
            tensor.copy_(_random_like(name, tensor, generator))
    return model.eval()


def save(model, folder, **options) -> Path:
    model.save_pretrained(folder, **options)
    _save_tokenizer(folder)
    return Path(folder)


def released_name(saved):
    for old, new in (
        ("model.", ""),
        ("embed_tokens", "embed"),
        ("hc_head.hc", "hc_head"),
        ("attn.norm", "attn.kv_norm"),
    ):
        saved = saved.replace(old, new)
    return saved


def as_released(source, folder, experts=deepseek_mxfp4, **changes) -> tuple[Path, Path]:
    """`source` with the released names, config.json and number formats. Then an fp32 copy with the same values."""
    dequantized, tensors = read_tensors(source), {"mtp.0.main_proj.weight": torch.ones(1)}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for name, tensor in sorted(dequantized.items()):
            parts = {"weight": tensor}
            if ".experts." in name and experts:
                parts, dequantized[name] = experts(tensor)
            elif re.search(r"\.(wq_[ab]|attn\.wkv|wo_[ab]|w[123])\.weight", name):
                parts, dequantized[name] = fp8_blocks(tensor, "scale", torch.float8_e8m0fnu)
            tensors |= {re.sub("weight$", part, released_name(name)): each for part, each in parts.items()}
    quantization = dict(quant_method="fp8", fmt="e4m3", scale_fmt="ue8m0", weight_block_size=[128, 128])
    config = RELEASED | changes | dict(model_type="deepseek_v4", quantization_config=quantization)
    released = copy_with_tensors(source, Path(folder) / "released", tensors, shards=3)
    (released / "config.json").write_text(json.dumps(config | ({"expert_dtype": "fp4"} if experts else {})))
    return released, copy_with_tensors(source, Path(folder) / "dequantised", dequantized)
