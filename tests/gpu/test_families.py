"""The whole engine on a GPU. In fp32 it must match transformers as closely as on a CPU."""

import pytest
import torch

from moesaic import LLM
from tests.checkpoints import quantize_checkpoint, reference_logprobs, tiny_checkpoint
from tests.gpu.models import small_settings
from tests.models.agreement import assert_prefill_and_decode_agree, cramped_llm, greedy, random_tokens

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("deepseek_v2_lite", {}),
        ("deepseek_v3", dict(tp=4, dp=2, ep=2)),
        ("glm4_moe", {}),
        ("minimax_m2", dict(tp=2)),
        ("granitemoe", dict(tp=2, dp=2, ep=2)),
    ],
)
def test_matches_transformers(tmp_path, family, layout):
    folder = tiny_checkpoint(family, tmp_path)
    with cramped_llm(
        folder, **layout, device="cuda", max_restarts=0, cuda_graph_max_bs=4, max_running_requests=4
    ) as llm:
        assert llm.server_info()["backends"]["attention"] == "triton"
        assert_prefill_and_decode_agree(llm, folder)


def mean_error(completions, reference):
    errors = []
    for completion in completions:
        expected = reference_logprobs(reference, completion.prompt_token_ids + completion.token_ids[:-1])
        scores = completion.prompt_logprobs + completion.logprobs
        ours, ids = torch.tensor([s.top_logprobs for s in scores]), torch.tensor([s.top_ids for s in scores])
        errors.append((ours - expected.gather(1, ids)).abs().mean())
    return torch.stack(errors)


def test_a_step_whose_fp8_projection_rotates_the_queries_is_as_close_as_small_steps(tmp_path):
    """FP8 inputs cost 0.3 on these weights, in transformers too. Queries that are one position off give 1.2."""
    sizes = dict(hidden_size=2048, head_dim=128, num_attention_heads=32, num_key_value_heads=4, num_hidden_layers=2)
    saved = tiny_checkpoint("qwen3_moe", tmp_path / "saved", attention_bias=False, **sizes)
    folder, reference = quantize_checkpoint(saved, tmp_path)
    prompts = [random_tokens(length, seed=length) for length in (12, 14, *range(100, 124))]  # two attend as decodes do
    settings = small_settings(chunked_prefill_size=4096, max_running_requests=32, context_length=256)
    with LLM(folder, device="cuda", dtype="bfloat16", disable_radix_cache=True, **settings) as llm:
        together = mean_error(llm.generate(prompts, greedy(4)), reference)
        apart = mean_error([llm.generate([prompt], greedy(4))[0] for prompt in prompts], reference)
    print(f"mean error {together.mean():.3f} in one step, and {apart.mean():.3f} in a step for each prompt")
    assert apart.mean() < 0.4
    assert together.mean() < 1.1 * apart.mean() and (together < 2 * apart).all()
