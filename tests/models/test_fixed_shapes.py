"""The padded steps and the dispatchers that CUDA graphs hold, run eagerly on CPU ranks."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from moesaic import SamplingParams
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.protocol import graphs
from moesaic.protocol.steps import MixedGraph
from moesaic.worker import main as worker
from tests.checkpoints import reference_logprobs
from tests.launch.jobs import PYTHON, SMALL, Jobs
from tests.models.agreement import TOLERANCE, greedy, random_tokens
from tests.quantizers import quantized_pair
from tests.speculation.in_process import Engine

# Workers are forked, so they inherit this.
SERVE_WITH_BUCKETS = """
import sys, torch
from moesaic.kernels.reference import Kernels
from moesaic.cli.main import main
from moesaic.moe import deepep_limits
from moesaic.worker import main as worker
from moesaic.worker.limits import choose_mixed_graphs
from tests.models import deepep_stand_in
usual = worker.choose_limits
def limits(job, on_gpu):
    plain = usual(job, on_gpu)
    return plain._replace(graph_buckets=(2, 8, 24), mixed_graphs=choose_mixed_graphs(job, plain.step_tokens, 24))
worker.choose_limits = limits
worker.choose_kernels = lambda job, device: Kernels(torch.float32, device)
deepep_limits.normal_obstacle = deepep_limits.low_latency_obstacle = lambda job: None
sys.modules["deep_ep"] = deepep_stand_in
sys.exit(main(["serve", *sys.argv[1:]]))
"""
ROOT = Path(__file__).parents[2]
OVERLAP = "--enable-two-batch-overlap --tbo-min-tokens=2"


@pytest.mark.parametrize(
    ("flags", "dispatcher"),
    [
        (f"--tp-size=4 --attn-dp-size=2 --ep-size=2 {OVERLAP}", "torch"),
        (
            f"--tp-size=4 --attn-dp-size=2 --ep-size=4 --ep-num-redundant-experts=4 --moe-a2a-backend=deepep {OVERLAP}",
            "deepep",
        ),
        ("--tp-size=3 --ep-size=3", "all-reduce"),
        ("--tp-size=4 --attn-dp-size=2 --ep-size=4", "torch"),
        ("--tp-size=2 --attn-dp-size=2 --ep-size=2 --moe-a2a-backend=deepep --enable-two-batch-overlap", "deepep"),
        (f"--tp=2 --attn-dp-size=2 --ep-size=2 --moe-a2a-backend=deepep {OVERLAP} --quantization=modelopt", "deepep"),
    ],
)
def test_padded_steps_match_transformers(saved, tmp_path, flags, dispatcher):
    folder = exact = saved("deepseek_v3")
    if "modelopt" in flags:
        folder, exact = quantized_pair(folder, tmp_path, "modelopt-nvfp4")
    prompts = [random_tokens(length, seed=length) for length in (1, 5, 16, 150, 23)]

    def ask(prompt):
        params = dict(max_new_tokens=len(prompt) % 7 + 3, temperature=0, ignore_eos=True)
        return job.ask("/generate", dict(input_ids=prompt, sampling_params=params, return_logprob=True))

    with Jobs(tmp_path) as job, ThreadPoolExecutor(4) as pool:
        job.start(PYTHON, "-c", SERVE_WITH_BUCKETS, folder, *SMALL, "--max-restarts=0", *flags.split(), PYTHONPATH=ROOT)
        job.wait_until_ready()
        answers = [ask(prompts[0]), *pool.map(ask, prompts[1:-1]), ask(prompts[-1])]  # alone, a group is idle
        info = job.ask("/server_info")
    assert info["capacity"]["graph_buckets"] == [2, 8, 24] and info["backends"]["dispatcher"] == dispatcher
    if OVERLAP in flags:
        assert 0 < info["counters"]["overlapped_steps"] < info["counters"]["steps"]
    assert bool(info["capacity"]["mixed_graphs"]) == (info["counters"]["eager_steps"] == 0) == (OVERLAP not in flags)
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = reference_logprobs(exact, prompt + answer["output_ids"])[len(prompt) - 1 : -1].max(1).values
        ours = torch.tensor([entry[0] for entry in answer["meta_info"]["output_token_logprobs"]])
        torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)


def addresses(value):
    """Of all its tensors. A step's inputs are made outside its graph, which reads them where they first were."""
    if isinstance(value, torch.Tensor):
        return [(value.data_ptr(), value.shape)] if value.numel() else []
    value = vars(value) if is_dataclass(value) else value
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, tuple | list) else ()
    return [address for part in parts for address in addresses(part)]


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe", "deepseek_v32"])
def test_mixed_graphs_have_one_shape_whatever_their_prompts_and_match_transformers(saved, monkeypatch, family):
    usual, rooms = worker.choose_limits, (MixedGraph(64, 24, 2, 4), MixedGraph(160, 24, 4, 4))
    if family == "deepseek_v32":
        rooms = tuple(replace(room, paged=room.tokens) for room in rooms)
    changes = dict(graph_buckets=(4, 24), mixed_graphs=rooms)
    monkeypatch.setattr(worker, "choose_limits", lambda *each: usual(*each)._replace(**changes))
    monkeypatch.setattr(graphs, "CHEAP_CONTEXT_TOKENS", 0)
    engine, layouts = Engine(saved(family), chunked_prefill_size=160, page_size=8), {64: [], 160: []}
    forward, steps = engine.runner._forward, []

    def noting_forward(step):
        metadata = step.batches[0].attention
        if metadata.kv_splits.roomy:
            assert not (metadata.topk_indices and metadata.topk_indices.masked)
            steps.append(step)  # which keeps a temporary tensor's address from being used again
            layouts[len(metadata.tokens.rows)].append((metadata.paged, *addresses(step.batches)))
        return forward(step)

    engine.runner._forward = noting_forward
    prompts = [random_tokens(length, seed=length) for length in (20, 3, 190, 17, 140)]
    for batch in prompts, [prompts[2] + prompts[0]], [prompts[4] + prompts[3], prompts[1]]:  # then from the cache
        answers = engine.generate([(prompt, greedy(4, score_prompt=False)) for prompt in batch])
        for prompt, tokens in zip(batch, answers, strict=True):
            assert tokens == reference_logprobs(saved(family), prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist()
    assert all(len(seen) > 1 and len(set(seen)) == 1 for seen in layouts.values())


def test_draws_in_a_graphs_shape_are_those_of_any_other_step(saved, monkeypatch):
    asked = dict(max_tokens=3, logit_bias={7: 100}), dict(max_tokens=5, top_k=40), dict(max_tokens=7, top_p=0.9)
    requests = [
        (random_tokens(length, seed=length), SamplingParams(seed=length, ignore_eos=True, **each))
        for length, each in zip((1, 9, 30), asked, strict=True)
    ]
    expected, usual = Engine(saved("deepseek_v3")).generate(requests), worker.choose_limits
    monkeypatch.setattr(worker, "choose_limits", lambda *each: usual(*each)._replace(graph_buckets=(4, 24)))
    engine, names = Engine(saved("deepseek_v3")), []
    engine.runner._graphs.run = lambda part, header, work, *_: names.append(part) or work()
    assert engine.generate(requests) == expected and expected[0] == [7] * 3
    assert names.count("draw") == 4  # the steps after the biased request has ended


def test_a_graph_that_was_not_captured_is_reported_once(saved, monkeypatch, caplog):
    usual = worker.choose_limits
    monkeypatch.setattr(worker, "choose_limits", lambda *each: usual(*each)._replace(graph_buckets=(4,)))
    engine, request = Engine(saved("deepseek_v3")), (random_tokens(30, seed=0), greedy(4))
    expected = engine.generate([request])
    assert "No CUDA graph" not in caplog.text  # as during the warm-up
    engine.runner.end_captures()
    assert engine.generate([request]) == expected
    assert caplog.text.count("No CUDA graph was captured for the forward pass of 4 tokens") == 1


def test_overlap_keeps_the_graphs_of_the_steps_that_it_does_not_split(saved):
    def mixed(**settings):
        job = prepare_job(Settings(model=str(saved("deepseek_v3")), **settings))
        return worker.choose_limits(job, True).mixed_graphs

    assert mixed(enable_two_batch_overlap=True) == mixed() != ()
    assert mixed(enable_two_batch_overlap=True, tbo_min_tokens=200) == mixed()[:4]
    assert mixed(tp_size=2, attn_dp_size=2) != ()
