"""Sparse attention in the whole engine, on a GPU."""

import pytest

from moesaic import LLM
from tests.checkpoints import tiny_checkpoint
from tests.gpu.models import as_flags, small_settings, small_v3
from tests.models.agreement import assert_prefill_and_decode_agree, cramped_llm, greedy, random_tokens
from tests.models.test_verify import run_command

pytestmark = pytest.mark.gpu

GLM_5 = dict(model_type="glm_moe_dsa", hidden_size=6144, num_attention_heads=64, q_lora_rank=2048)
GLM_5 |= dict(qk_nope_head_dim=192, v_head_dim=256, rope_scaling=None, index_topk_pattern="FSF")


@pytest.mark.parametrize(
    ("family", "settings"),
    [("deepseek_v32", {}), ("glm_moe_dsa", dict(enable_two_batch_overlap=True, tbo_min_tokens=0))],
)
def test_fp32_matches_transformers(tmp_path, family, settings):
    folder = tiny_checkpoint(family, tmp_path)
    with cramped_llm(
        folder, device="cuda", max_restarts=0, cuda_graph_max_bs=4, max_running_requests=4, **settings
    ) as llm:
        assert_prefill_and_decode_agree(llm, folder)


V32 = dict(model_type="deepseek_v32")
VERIFIED = {
    "V3.2": (V32, {}),
    "V3.2 on two ranks": (V32, dict(tp=2, cuda_graph_max_bs=2)),
    "V3.2 on FlashMLA": (V32, dict(attention_backend="flashmla")),
    "GLM-5": (GLM_5, {}),
    "GLM-5 with an FP8 cache": (GLM_5, dict(kv_cache_dtype="fp8_e4m3")),
}


@pytest.mark.parametrize("case", VERIFIED)
def test_verify_passes_at_released_sizes(tmp_path, case):
    if "FlashMLA" in case:
        pytest.importorskip("flash_mla")
    model, settings = VERIFIED[case]
    flags = as_flags(small_settings(load_format="dummy", chunked_prefill_size=128, **settings))
    done = run_command(small_v3(tmp_path, **model), *flags, device="cuda")
    print(done.stdout)
    assert done.returncode == 0 and "top-k of 32" in done.stdout, done.stdout + done.stderr


def test_deterministic_inference(tmp_path):
    """With this top-k, prefill is masked up to position 435. The prompts see every way to attend, in other chunks."""
    settings = small_settings(load_format="dummy", enable_deterministic_inference=True, disable_radix_cache=True)
    prompts = [random_tokens(length, seed=length) for length in (1500, 1, 126, 700)]
    with LLM(small_v3(tmp_path, index_topk=128, **V32), skip_tokenizer_init=True, **settings) as llm:
        together = llm.generate(prompts[::-1], greedy(6))[::-1]
        assert together == [llm.generate([prompt], greedy(6))[0] for prompt in prompts]


def test_a_prompt_of_128k_tokens_has_the_same_bits_after_a_prefix_hit(tmp_path):
    """The hit ends inside a chunk and a slab of the first run."""
    sizes = dict(context_length=131_072 + 8, max_total_tokens=2 * 131_072, chunked_prefill_size=2048)
    settings = small_settings(load_format="dummy", enable_deterministic_inference=True, cuda_graph_max_bs=1, **sizes)
    prompt, params = random_tokens(131_072, seed=0), greedy(4, score_prompt=False)
    with LLM(small_v3(tmp_path, num_hidden_layers=2, **V32), skip_tokenizer_init=True, **settings) as llm:
        first, second = (llm.generate([prompt], params)[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 131_072 - 64)
    assert (first.token_ids, first.logprobs) == (second.token_ids, second.logprobs)
