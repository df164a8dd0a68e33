"""DeepSeek-V4 through the whole engine on a GPU."""

import pytest

from moesaic import SamplingParams
from tests.deepseek_v4.checkpoints import PAGE, SMALL, as_released, random_model, save
from tests.deepseek_v4.drafters import WithDrafters
from tests.deepseek_v4.test_drafts import TRAINING_STEPS, drafting, reference
from tests.deepseek_v4.test_verify import (
    assert_finds_a_fault_in_each_new_part,
    assert_finds_a_snapshot_that_is_not_restored,
    verified,
)
from tests.gpu.models import small_settings
from tests.models.agreement import assert_agrees, assert_prefill_and_decode_agree, cramped_llm, greedy
from tests.speculation.mtp import pattern

pytestmark = pytest.mark.gpu

FLASH_SIZES = dict(hidden_size=4096, moe_intermediate_size=2048, num_attention_heads=64, head_dim=512)
FLASH_SIZES |= dict(qk_rope_head_dim=64, q_lora_rank=1024, o_groups=8, o_lora_rank=1024, index_n_heads=64)
FLASH_SIZES |= dict(index_head_dim=128, index_topk=512, n_routed_experts=4)
AT_FLASH_SIZES = small_settings(device="cuda", context_length=2048)


@pytest.mark.parametrize("settings", [{}, dict(tp=2, dp=2, ep=2, speculative_algorithm="NGRAM")])
def test_fp32_matches_transformers(tmp_path, settings):
    folder, limits = save(random_model(**SMALL), tmp_path), dict(cuda_graph_max_bs=4, max_running_requests=4)
    with cramped_llm(folder, device="cuda", page_size=PAGE, max_restarts=0, **limits, **settings) as llm:
        assert_prefill_and_decode_agree(llm, folder)


def test_trained_drafters_change_no_output(tmp_path):
    model = WithDrafters()
    model.learn_pattern(TRAINING_STEPS)
    folders, prompts = model.save(tmp_path), [pattern(0, 1, 27), pattern(1, 3, 25)]
    limits = dict(device="cuda", page_size=PAGE, max_restarts=0, cuda_graph_max_bs=8, max_running_requests=2)
    hot = SamplingParams(max_tokens=36, temperature=2.5, seed=1, ignore_eos=True)  # so its drafts are rejected
    with cramped_llm(folders["NEXTN"], **limits) as llm:
        undrafted = llm.generate(prompts, hot)
    for algorithm in "NEXTN", "DSPARK":
        with cramped_llm(folders[algorithm], **limits, **drafting(algorithm)) as llm:
            completions = llm.generate(prompts, greedy(24))
            strayed, counters = llm.generate(prompts, hot), llm.server_info()["counters"]
        assert [each.token_ids for each in strayed] == [each.token_ids for each in undrafted]
        for completion in completions:
            assert_agrees(completion, reference(model))
        assert 15 < counters["speculative_accepted_tokens"] < counters["speculative_drafted_tokens"]


def plant_faults_above_fp8s_rounding(first, second, third):
    first.attention.sinks.add_(5)
    second.mixers[1].bias.neg_()
    third.attention.compressor.pooling.norm.weight.mul_(3)


def test_flashs_layers_in_the_released_format_pass_verify_and_planted_faults_do_not(tmp_path, monkeypatch):
    folder, _ = as_released(save(random_model(**FLASH_SIZES), tmp_path / "saved"), tmp_path, **FLASH_SIZES)
    with monkeypatch.context() as patches:
        report = verified(folder, patches, speculative_algorithm="NGRAM", **AT_FLASH_SIZES)
    assert "PASSED: all 8 stages" in report, report
    with monkeypatch.context() as patches:
        assert_finds_a_fault_in_each_new_part(folder, patches, plant_faults_above_fp8s_rounding, **AT_FLASH_SIZES)
    assert_finds_a_snapshot_that_is_not_restored(folder, monkeypatch, **AT_FLASH_SIZES)
