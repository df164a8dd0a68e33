"""Sparse attention in the whole engine, on a GPU."""

import pytest

from tests.checkpoints import tiny_checkpoint
from tests.gpu.models import as_flags, small_settings, small_v3
from tests.models.agreement import assert_prefill_and_decode_agree, cramped_llm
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


@pytest.mark.parametrize(
    ("model", "settings"),
    [(dict(model_type="deepseek_v32"), {}), (GLM_5, dict(kv_cache_dtype="fp8_e4m3"))],
    ids=["V3.2", "GLM-5 with an FP8 cache"],
)
def test_verify_passes_at_released_sizes(tmp_path, model, settings):
    flags = as_flags(small_settings(load_format="dummy", chunked_prefill_size=128, **settings))
    done = run_command(small_v3(tmp_path, **model), *flags, device="cuda")
    print(done.stdout)
    assert done.returncode == 0 and "top-k of 32" in done.stdout, done.stdout + done.stderr
