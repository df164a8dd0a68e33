"""Hand-overs and the host tier with CUDA graphs, on an FP8 checkpoint with DeepSeek-V3's dimensions.

The two jobs share one card, so no byte crosses NVLink or a network.
"""

import pytest

from tests.kv.jobs import Server, decode_job, prefill_job, wait_until_paired
from tests.models.agreement import random_tokens
from tests.models.sharp import TOLERANCE, SharpModel, assert_right_and_faults_would_show, generate_with_logprobs

pytestmark = pytest.mark.gpu

PROMPTS = [random_tokens(length, seed=length) for length in (745, 3, 16, 90, 2500)]
SIZES = ["--max-total-tokens", 4096, "--chunked-prefill-size", 1024, "--max-running-requests", 16, "--max-restarts", 0]


@pytest.fixture(scope="module")
def sharp(tmp_path_factory):
    return SharpModel(tmp_path_factory.mktemp("v3"), "cuda")


def test_two_jobs_hand_over_through_nixl(sharp, tmp_path):
    pytest.importorskip("nixl_cu13")
    options = dict(sizes=SIZES, UCX_TLS="all")
    with (
        prefill_job(tmp_path, sharp.folder, **options) as prefill,
        decode_job(tmp_path, sharp.folder, [prefill], **options) as decode,
    ):
        wait_until_paired(decode, prefill)
        answers = generate_with_logprobs(decode, PROMPTS)
        assert decode.metric("remote_prefill_tokens") == sum(map(len, PROMPTS)) - len(PROMPTS)
        assert decode.metric("eager_steps") == 0
    assert_right_and_faults_would_show(sharp, PROMPTS, answers, TOLERANCE)


def test_a_prefix_from_the_host_tier_has_the_bits_of_one_on_the_device(sharp, tmp_path):
    with Server(tmp_path, sharp.folder, "--enable-hierarchical-cache", "--hicache-ratio", 4, sizes=SIZES) as job:
        job.wait_until_ready()
        job.complete(PROMPTS[-1])
        on_device = job.complete(PROMPTS[-1])
        job.complete(random_tokens(4080, seed=0))
        from_host = job.complete(PROMPTS[-1])
        assert job.metric("host_cache_hit_tokens") == from_host.cached_tokens == on_device.cached_tokens == 2496
    assert from_host.logprobs == on_device.logprobs


def test_so_has_one_that_is_loaded_layer_by_layer(sharp, tmp_path):
    flags = "--enable-hierarchical-cache", "--hicache-ratio", 4, "--disable-cuda-graph"
    longer = PROMPTS[-1][:2048] + random_tokens(500, seed=1)
    with Server(tmp_path, sharp.folder, *flags, sizes=SIZES) as job:
        job.wait_until_ready()
        job.complete(PROMPTS[-1])
        job.complete(random_tokens(4080, seed=0))
        from_host = job.complete(longer)
        assert job.status("/flush_cache") == 200
        job.complete(PROMPTS[-1])
        on_device = job.complete(longer)
        assert job.metric("host_cache_overlapped_tokens") == from_host.cached_tokens == on_device.cached_tokens == 2048
    assert from_host.logprobs == on_device.logprobs
