"""An FP8 model with DeepSeek-V3's dimensions, with DP attention, overlap and graphs all on, against one rank."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moesaic import LLM, SamplingParams
from tests.gpu.models import as_flags, small_settings, small_v3
from tests.launch.jobs import SERVE, Jobs
from tests.models.agreement import random_tokens

pytestmark = pytest.mark.gpu

# Of the mean difference in a request's log-probabilities. Both sides round every GEMM's input to FP8, and now and then
# they round apart. That gives about 0.013 after a short prompt, and a mean of 19 tokens strays by a fifth of itself.
TOLERANCE = 0.025
PROMPTS = [random_tokens(length, seed=length) for length in (700, 1, 9, 90)]
LAYERS = dict(num_hidden_layers=2, first_k_dense_replace=0)
DEEPEP = dict(moe_a2a_backend="deepep")
SPARSE = dict(model_type="deepseek_v32", index_topk=256)
SET_UPS = {
    "all_on": (DEEPEP | dict(moe_runner_backend="deep_gemm"), "deepep"),
    "own_gemms": (DEEPEP, "deepep"),
    "torch": ({}, "torch"),
    "normal": (DEEPEP | dict(deepep_mode="normal"), "deepep normal"),
    "low_latency": (DEEPEP | dict(deepep_mode="low_latency"), "deepep low_latency"),
    "attention_tp": (DEEPEP | dict(attn_dp_size=1, chunked_prefill_size=512), "deepep"),
}


def scores_on_one_rank(folder, sequences):
    settings = small_settings(disable_cuda_graph=True, max_total_tokens=4096)
    with LLM(folder, load_format="dummy", **settings) as llm:
        completions = llm.generate(list(sequences), SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [torch.tensor([score.logprob for score in each.prompt_logprobs]) for each in completions]


def _on_one_rank(folder, sequences, **changes):
    return scores_on_one_rank(small_v3(folder, **LAYERS | changes), sequences)


def ask(job, prompt):
    params = dict(max_new_tokens=20, temperature=1, sampling_seed=1, ignore_eos=True)
    asked = dict(input_ids=prompt, sampling_params=params, return_logprob=True, logprob_start_len=0)
    answer = job.ask("/generate", asked)
    entries = answer["meta_info"]["input_token_logprobs"][1:] + answer["meta_info"]["output_token_logprobs"]
    return prompt + answer["output_ids"], torch.tensor([entry[0] for entry in entries])


@pytest.mark.parametrize("set_up", SET_UPS)
def test_agrees_with_one_rank(tmp_path, set_up):
    changes, dispatcher = SET_UPS[set_up]
    for value, library in (("deepep", "deep_ep"), ("deep_gemm", "deep_gemm")):
        if value in changes.values() and not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    settings = small_settings(2, 2, 2, enable_two_batch_overlap=True, tbo_min_tokens=2, cuda_graph_max_bs=4) | changes
    with Jobs(tmp_path) as job, ThreadPoolExecutor(len(PROMPTS)) as pool:
        job.start(
            *SERVE, small_v3(tmp_path / "model", **LAYERS), "--load-format=dummy", "--port=0", *as_flags(settings)
        )
        try:
            job.wait_until_ready()
            answers = [
                ask(job, PROMPTS[0]),
                *pool.map(lambda prompt: ask(job, prompt), PROMPTS),
            ]  # one group, then all
            info = job.ask("/server_info")
        finally:
            print(job.log)
    sequences, ours = zip(*answers, strict=True)
    differences = [(a - b).abs() for a, b in zip(ours, _on_one_rank(tmp_path / "model", sequences), strict=True)]
    means = [(round(each.mean().item(), 4), round(each[-19:].mean().item(), 4)) for each in differences]
    print(f"{set_up}: mean differences (all, decode) {means}", info["backends"], info["counters"], flush=True)
    assert info["backends"]["dispatcher"] == dispatcher and info["capacity"]["graph_buckets"]
    assert 10 < info["counters"]["overlapped_steps"] < info["counters"]["steps"]
    assert max(map(max, means)) < TOLERANCE


@pytest.mark.parametrize(
    ("ranks", "changes", "config"),
    [
        pytest.param(2, DEEPEP | dict(enable_two_batch_overlap=True), {}, id="deepep"),
        pytest.param(2, {}, {}, id="torch"),
        pytest.param(2, DEEPEP | dict(attn_dp_size=1, chunked_prefill_size=192), {}, id="attention_tp"),
        pytest.param(1, {}, SPARSE, id="sparse"),
        pytest.param(2, {}, SPARSE, id="sparse_groups"),
    ],
)
def test_mixed_steps_replay_graphs(tmp_path, ranks, changes, config):
    if "moe_a2a_backend" in changes and not importlib.util.find_spec("deep_ep"):
        pytest.skip("needs deep_ep")
    sizes = dict(cuda_graph_max_bs=4, chunked_prefill_size=192 * ranks)
    settings, folder = small_settings(ranks, ranks, ranks) | sizes | changes, tmp_path / "model"
    prompts = [random_tokens(length, seed=length) for length in (300, 40, 1, 90)]
    with Jobs(tmp_path) as job, ThreadPoolExecutor(len(prompts)) as pool:
        job.start(*SERVE, small_v3(folder, **LAYERS | config), "--load-format=dummy", "--port=0", *as_flags(settings))
        try:
            job.wait_until_ready()
            answers = [ask(job, prompts[0]), *pool.map(lambda prompt: ask(job, prompt), prompts[1:])]
            counters = job.ask("/server_info")["counters"]
        finally:
            print(job.log)
    sequences, ours = zip(*answers, strict=True)
    means = [float((a - b).abs().mean()) for a, b in zip(ours, _on_one_rank(folder, sequences, **config), strict=True)]
    print(means, counters)
    assert counters["eager_steps"] == 0 and "No CUDA graph" not in job.log and max(means) < TOLERANCE


@pytest.mark.skipif(not importlib.util.find_spec("deep_ep"), reason="needs deep_ep")
def test_a_stream_outlives_a_rank_that_dies_under_deepep(tmp_path):
    settings = small_settings(2, 2, 2, disable_cuda_graph=True, max_restarts=1, chunked_prefill_size=128, **DEEPEP)
    with Jobs(tmp_path) as job:
        job.start(*SERVE, small_v3(tmp_path / "m", **LAYERS), "--load-format=dummy", "--port=0", *as_flags(settings))
        job.wait_until_ready()
        before, stream = ask(job, PROMPTS[3]), job.stream(PROMPTS[2], 60)
        stream.read(1)
        job.worker(1).kill()
        tokens = stream.read()
        job.wait_for_log("Recovered")
        after = ask(job, PROMPTS[3])
    assert stream.error is None and len(tokens) == 60
    assert (before[1] - after[1])[:-20].abs().mean() < TOLERANCE


def test_the_tolerance_would_show_a_fault_in_the_experts(tmp_path):
    right, halved = (_on_one_rank(tmp_path, PROMPTS[:1], routed_scaling_factor=scale)[0] for scale in (2.5, 1.25))
    print(f"with the experts' results halved: {(right - halved).abs().mean():.4f}")
    assert (right - halved).abs().mean() > 2 * TOLERANCE
