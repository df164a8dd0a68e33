"""Every family against transformers in fp32, through `LLM`."""

import copy
import shutil

import pytest
import torch

from moesaic.kernels.reference.rotated_queries import ROTATED_ROWS
from tests.checkpoints import (
    FAMILIES,
    copy_with_tensors,
    edit_config,
    quantize_checkpoint,
    read_config,
    read_tensors,
    reference_logprobs,
    reference_model,
    tiny_checkpoint,
)
from tests.models.agreement import (
    TOLERANCE,
    assert_agrees,
    assert_prefill_and_decode_agree,
    cramped_llm,
    greedy,
    random_tokens,
)

# Ranks, DP groups and EP width. DeepSeek-V3 has a file of its own, with every layout.
SHARDED = {
    "deepseek_v2": (2, 1, 1),
    "deepseek_v2_lite": (2, 1, 2),
    "deepseek_v32": (2, 1, 2),
    "glm_moe_dsa": (2, 2, 2),
    "kimi_k2": (2, 2, 2),
    "glm4_moe_lite": (2, 1, 2),
    "glm4_moe": (2, 1, 2),
    "qwen3_moe": (4, 1, 2),  # more ranks than key-value heads
    "granitemoe": (2, 1, 1),
    "mixtral": (2, 2, 1),
    "minimax_m2": (4, 1, 4),  # its norms span the ranks, two of which hold each key head
}


@pytest.mark.parametrize("sharded", [False, True], ids=["one rank", "sharded"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "deepseek_v3"])
def test_family(saved, family, sharded):
    with cramped_llm(saved(family), *SHARDED[family] if sharded else ()) as llm:
        assert_prefill_and_decode_agree(llm, saved(family))


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_a_step_so_large_that_its_projection_rotates_the_queries(tmp_path, family):
    folder = tiny_checkpoint(family, tmp_path, attention_bias=False)  # a bias takes the usual path
    prompts = [random_tokens(length, seed=length) for length in (2, *range(ROTATED_ROWS // 8, ROTATED_ROWS // 8 + 8))]
    with cramped_llm(folder, chunked_prefill_size=4096, max_total_tokens=4096) as llm:
        for completion in llm.generate(prompts, greedy(2)):
            assert_agrees(completion, folder)


@pytest.mark.parametrize(
    ("family", "layout", "sizes"),
    [
        # Heads go 2, 1, 1; experts 6, 6, 4; the vocabulary 96, 96, 71. The rope is half-split for once.
        ("deepseek_v3", (3, 1, 3), dict(rope_interleave=False)),
        # Key-value heads go 2, 1, 1; an expert's width 32, 32, 0. No YaRN, and no renormalised routing weights.
        (
            "qwen3_moe",
            (3, 1, 1),
            dict(num_attention_heads=8, num_key_value_heads=4, moe_intermediate_size=64)
            | dict(rope_parameters=None, norm_topk_prob=False),
        ),
        # Norms that span ranks with 2, 1 and 1 key-value heads.
        ("minimax_m2", (3, 1, 1), dict(num_attention_heads=8, num_key_value_heads=4)),
        # Experts go 2, 2, 1, 0.
        ("granitemoe", (4, 2, 4), dict(num_local_experts=5, attention_bias=False)),
    ],
)
def test_uneven_shards(tmp_path, family, layout, sizes):
    folder = tiny_checkpoint(family, tmp_path, **sizes)
    with cramped_llm(folder, *layout) as llm:
        assert_prefill_and_decode_agree(llm, folder)


@pytest.mark.parametrize(
    ("family", "layout", "block", "scale_fmt"),
    [
        # Heads of 48 and 80 rows start inside blocks, and the experts' 192 columns end inside one.
        ("deepseek_v3", (1, 1, 1), (128, 128), None),
        ("deepseek_v3", (4, 1, 2), (128, 128), "ue8m0"),
        ("qwen3_moe", (2, 1, 1), (48, 64), None),
    ],
)
def test_fp8_equals_its_dequantised_copy(tmp_path, family, layout, block, scale_fmt):
    """Activations are not quantised on a CPU, so the usual tolerance holds."""
    source = tiny_checkpoint(family, tmp_path / "source", hidden_size=160, moe_intermediate_size=192)
    fp8, dequantized = quantize_checkpoint(source, tmp_path, block, scale_fmt)
    with cramped_llm(fp8, *layout) as llm:
        assert_prefill_and_decode_agree(llm, dequantized)


def test_bf16_weights_and_latent_norms_that_use_the_configured_epsilon(saved, tmp_path):
    """transformers fixes the epsilon of MLA's two latent norms at 1e-6. We use `rms_norm_eps`."""
    tensors = {name: tensor.bfloat16() for name, tensor in read_tensors(saved("deepseek_v3")).items()}
    edit_config(copy_with_tensors(saved("deepseek_v3"), tmp_path, tensors), rms_norm_eps=0.1, dtype="bfloat16")
    model = copy.deepcopy(reference_model(tmp_path)).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.q_a_layernorm.variance_epsilon = layer.self_attn.kv_a_layernorm.variance_epsilon = 0.1
    with cramped_llm(tmp_path) as llm:
        assert_prefill_and_decode_agree(llm, lambda tokens: model(torch.tensor([tokens])).logits[0].log_softmax(1))


@pytest.mark.parametrize(
    ("fields", "rope"),
    [
        ({}, dict(attention_factor=1.0)),
        ({}, dict(mscale_all_dim=0, attention_factor=1.1089)),  # the right rotation, without the softmax's factor
        ({}, dict(beta_fast=1, beta_slow=0.1)),
        (dict(rope_interleave=False), {}),
        (dict(routed_scaling_factor=2.5**2), {}),
        (dict(norm_topk_prob=False), {}),
        (dict(topk_group=4), {}),
    ],
    ids=str,
)
def test_the_tiny_model_would_show_a_mistake(saved, tmp_path, fields, rope):
    right, tokens = saved("deepseek_v3"), random_tokens(17, seed=17)
    shutil.copytree(right, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, rope_parameters=read_config(right)["rope_parameters"] | rope, **fields)
    assert (reference_logprobs(tmp_path, tokens) - reference_logprobs(right, tokens)).abs().mean() > 20 * TOLERANCE
