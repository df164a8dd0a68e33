"""DeepSeek-V4 through the whole engine on a GPU."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic import SamplingParams
from tests.deepseek_v4.checkpoints import PAGE, SMALL, as_released, random_model, save
from tests.deepseek_v4.drafters import DSPARK, WithDrafters
from tests.deepseek_v4.test_drafts import TRAINING_STEPS, drafting, reference
from tests.deepseek_v4.test_verify import (
    assert_finds_a_fault_in_each_new_part,
    assert_finds_a_snapshot_that_is_not_restored,
    verified,
)
from tests.gpu.models import as_flags, small_settings, small_v4
from tests.gpu.test_wide import DEEPEP, PROMPTS, TOLERANCE, ask, scores_on_one_rank
from tests.launch.jobs import PYTHON, SERVE, Jobs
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


def test_trained_drafters_change_no_output(tmp_path, capfd):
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
    assert "No CUDA graph" not in capfd.readouterr().err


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


def _needs(*libraries):
    return pytest.mark.skipif(not all(map(importlib.util.find_spec, libraries)), reason=f"needs {libraries}")


@pytest.mark.parametrize(
    ("changes", "config"),
    [
        pytest.param(dict(enable_two_batch_overlap=True), {}, id="both modes and overlap"),
        pytest.param(dict(deepep_mode="normal"), {}, id="normal"),
        pytest.param(dict(deepep_mode="low_latency", attn_dp_size=1), {}, id="low latency and attention TP"),
        pytest.param(
            dict(moe_runner_backend="deep_gemm"), dict(expert_dtype="fp8"), id="DeepGEMM", marks=_needs("deep_gemm")
        ),
    ],
)
@_needs("deep_ep")
def test_verify_passes_on_deepep_through_a_rebalance(tmp_path, changes, config):
    settings = small_settings(2, 2, 2, **DEEPEP, ep_num_redundant_experts=4, cuda_graph_max_bs=2) | changes
    with Jobs(tmp_path) as job:
        folder = small_v4(tmp_path / "model", **config)
        job.start(PYTHON, "-m", "moesaic", "verify", folder, "--load-format=dummy", *as_flags(settings))
        statuses = job.wait_for_exit()
    print(job.log)
    assert statuses == [0] and "PASSED: all 8 stages" in job.log


@_needs("deep_ep")
def test_dspark_on_deepep_agrees_with_one_rank_and_outlives_a_worker(tmp_path):
    folder = small_v4(tmp_path / "model", **DSPARK | dict(dspark_block_size=5, dspark_markov_rank=256))
    settings = small_settings(2, 2, 2, **DEEPEP, **drafting("DSPARK"), cuda_graph_max_bs=2, max_restarts=1)
    settings |= dict(enable_two_batch_overlap=True, tbo_min_tokens=5)
    with Jobs(tmp_path) as job, ThreadPoolExecutor(len(PROMPTS)) as pool:
        job.start(*SERVE, folder, "--load-format=dummy", "--port=0", *as_flags(settings))
        try:
            job.wait_until_ready()
            answers = [ask(job, PROMPTS[0]), *pool.map(lambda prompt: ask(job, prompt), PROMPTS[1:])]
            stream = job.stream(PROMPTS[2], 40)
            stream.read(1)
            job.worker(1).kill()
            tokens = stream.read()
            answers.append(ask(job, PROMPTS[3]))
            counters = job.ask("/server_info")["counters"]
        finally:
            print(job.log)
    sequences, ours = zip(*answers, strict=True)
    differences = [(a - b).abs() for a, b in zip(ours, scores_on_one_rank(folder, sequences), strict=True)]
    means = [(round(each.mean().item(), 4), round(each[-19:].mean().item(), 4)) for each in differences]
    print(f"mean differences (all, decode) {means}", counters)
    assert stream.error is None and len(tokens) == 40 and counters["worker_restarts"] == 1
    assert counters["speculative_drafted_tokens"] > 100 and counters["overlapped_steps"]
    assert "No CUDA graph" not in job.log and max(map(max, means)) < TOLERANCE
