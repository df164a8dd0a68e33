"""The padded steps and the dispatchers that CUDA graphs hold, run eagerly on CPU ranks."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.checkpoints import reference_logprobs
from tests.launch.jobs import PYTHON, SMALL, Jobs
from tests.models.agreement import TOLERANCE, random_tokens

# Workers are forked, so they inherit this.
SERVE_WITH_BUCKETS = """
import sys, torch
from moesaic.kernels.twins import Kernels
from moesaic.launch.cli import main
from moesaic.moe import deepep_limits
from moesaic.worker import main as worker
from tests.models import deepep_stand_in
usual = worker.choose_limits
worker.choose_limits = lambda *arguments: usual(*arguments)._replace(graph_buckets=(2, 8, 24))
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
    ],
)
def test_padded_steps_match_transformers(saved, tmp_path, flags, dispatcher):
    folder = saved("deepseek_v3")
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
    assert 0 < info["counters"]["overlapped_steps"] < info["counters"]["steps"]
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = reference_logprobs(folder, prompt + answer["output_ids"])[len(prompt) - 1 : -1].max(1).values
        ours = torch.tensor([entry[0] for entry in answer["meta_info"]["output_token_logprobs"]])
        torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)
