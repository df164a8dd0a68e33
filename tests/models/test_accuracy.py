"""The GPU's end-to-end check at small sizes, on a CPU that rounds activations as a GPU does."""

from tests.launch.jobs import PYTHON, SMALL, Jobs
from tests.models.agreement import random_tokens
from tests.models.sharp import SharpModel, assert_right_and_faults_would_show, generate_with_logprobs

SERVE_ROUNDING_AS_A_GPU = """
import sys
from moesaic.cli.main import main
from moesaic.kernels.reference import Kernels
Kernels.quantizes = True
sys.exit(main(["serve", *sys.argv[1:]]))
"""


def test_rounding_stays_within_the_tolerance_and_faults_go_far_past_it(tmp_path):
    sizes = dict(hidden_size=1024, intermediate_size=512, moe_intermediate_size=256, num_attention_heads=8)
    sharp = SharpModel(tmp_path / "model", "cpu", q_lora_rank=384, **sizes)
    prompts = [random_tokens(length, seed=length) for length in (233, 16)]
    with Jobs(tmp_path) as job:
        job.start(PYTHON, "-c", SERVE_ROUNDING_AS_A_GPU, sharp.folder, *SMALL)
        job.wait_until_ready()
        answers = generate_with_logprobs(job, prompts)
    assert_right_and_faults_would_show(sharp, prompts, answers)
