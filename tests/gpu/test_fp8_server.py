"""An FP8 checkpoint with DeepSeek-V3's dimensions, from disk to HTTP, against transformers on the same values."""

import importlib.util
import re

import pytest

from tests.launch.jobs import SERVE, Jobs
from tests.models.agreement import random_tokens
from tests.models.sharp import TOLERANCE, SharpModel, assert_right_and_faults_would_show, generate_with_logprobs

pytestmark = pytest.mark.gpu

PROMPT_LENGTHS = (745, 3, 16, 90, 2500)


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    return SharpModel(tmp_path_factory.mktemp("v3"), "cuda")


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """Its experts write INT8."""
    return SharpModel(tmp_path_factory.mktemp("narrow"), "cuda", moe_intermediate_size=512)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--tp-size 2 --attn-dp-size 2 --ep-size 2",
        "--tp-size 2",
        "--tp-size 2 --ep-size 2",
        "--kv-cache-dtype fp8_e4m3",
        "--moe-runner-backend deep_gemm --attention-backend flashmla",
    ],
)
def test_serves_what_the_reference_computes(sharp, tmp_path, flags):
    if "deep_gemm" in flags and not all(map(importlib.util.find_spec, ("deep_gemm", "flash_mla"))):
        pytest.skip("needs DeepGEMM and FlashMLA")
    check_server(sharp, tmp_path, f"--chunked-prefill-size 1024 {flags}")


@pytest.mark.parametrize("flags", ["", "--tp-size 2", "--tp-size 2 --attn-dp-size 2 --ep-size 2"])
def test_narrow_experts_in_large_steps(narrow, tmp_path, flags):
    check_server(narrow, tmp_path, f"--chunked-prefill-size 4096 {flags}")


def check_server(sharp, tmp_path, flags):
    prompts = [random_tokens(length, seed=length) for length in PROMPT_LENGTHS]
    sizes = "--max-total-tokens 8192 --max-running-requests 16 --max-restarts 0 --port 0"
    with Jobs(tmp_path) as job:
        job.start(*SERVE, sharp.folder, *sizes.split(), *flags.split())
        job.wait_until_ready()
        assert job.ask("/server_info")["capacity"]["graph_buckets"]
        answers = generate_with_logprobs(job, prompts)
        # The sampler's other features read and write on the device too.
        shaped = dict(prompt=prompts[3], max_tokens=12, frequency_penalty=2, logit_bias={"97": 100})
        text = job.ask("/v1/completions", shaped | dict(regex="a[b-z]{5}"))["choices"][0]["text"]
    assert re.fullmatch("a[b-z]{5}", text) and "No CUDA graph" not in job.log
    assert_right_and_faults_would_show(sharp, prompts, answers, TOLERANCE * (2 if "fp8_e4m3" in flags else 1))
