"""The padded steps and the dispatcher that CUDA graphs hold, run eagerly on CPU ranks."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.checkpoints import reference_logprobs, tiny_checkpoint
from tests.launch.jobs import PYTHON, SMALL, Jobs
from tests.models.agreement import TOLERANCE, random_tokens

# Workers are forked, so they inherit this.
SERVE_WITH_BUCKETS = """
import sys
from moesaic.launch.cli import main
from moesaic.worker import main as worker
usual = worker.choose_limits
worker.choose_limits = lambda *arguments: usual(*arguments)._replace(graph_buckets=(2, 8, 24))
sys.exit(main(["serve", *sys.argv[1:]]))
"""


def test_padded_steps_match_transformers(tmp_path):
    folder = tiny_checkpoint("deepseek_v3", tmp_path / "model")
    prompts = [random_tokens(length, seed=length) for length in (1, 5, 16, 70)]

    def ask(prompt):
        params = dict(max_new_tokens=len(prompt) % 7 + 3, temperature=0, ignore_eos=True)
        return job.ask("/generate", dict(input_ids=prompt, sampling_params=params, return_logprob=True))

    with Jobs(tmp_path) as job, ThreadPoolExecutor(4) as pool:
        job.start(PYTHON, "-c", SERVE_WITH_BUCKETS, folder, *SMALL, "--tp-size=4", "--attn-dp-size=2", "--ep-size=2")
        job.wait_until_ready()
        assert job.ask("/server_info")["capacity"]["graph_buckets"] == [2, 8, 24]
        answers = [ask(prompts[0]), *pool.map(ask, prompts[1:])]  # the first leaves a group idle
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = reference_logprobs(folder, prompt + answer["output_ids"])[len(prompt) - 1 : -1].max(1).values
        ours = torch.tensor([entry[0] for entry in answer["meta_info"]["output_token_logprobs"]])
        torch.testing.assert_close(ours, expected, atol=TOLERANCE, rtol=0)
