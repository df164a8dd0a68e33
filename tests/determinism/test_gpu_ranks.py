"""Every clause of deterministic inference in FP8, with DeepSeek-V3's dimensions, on ranks that may share a card."""

import pytest

from moesaic import LLM
from moesaic.cli.bench.models import write_config
from tests.checkpoints import edit_config, tiny_checkpoint
from tests.determinism.promise import REBALANCING, SPECULATING, Promise, counter, serving
from tests.gpu.models import small_settings, small_v3
from tests.models.agreement import assert_prefill_and_decode_agree, cramped_llm, greedy, random_tokens

pytestmark = pytest.mark.gpu

OVERLAP = dict(enable_two_batch_overlap=True, tbo_min_tokens=2)


def _settings(promise, tp=1, dp=1, ep=1, **changes):
    room = dict(max_total_tokens=promise.cache_tokens, context_length=promise.cache_tokens, load_format="dummy")
    return small_settings(tp, dp, ep, **room, **changes)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return small_v3(
        tmp_path_factory.mktemp("v3"), num_hidden_layers=2, first_k_dense_replace=0, num_nextn_predict_layers=1
    )


@pytest.fixture(scope="module")
def promise(model, tmp_path_factory):
    """As one rank makes it, and keeps it."""
    promise = Promise(page=64, long=8192 + 128)
    with serving(tmp_path_factory.mktemp("one"), model, **_settings(promise, chunked_prefill_size=3000)) as job:
        promise.learn(job)
        promise.in_one_batch(job)
        promise.from_the_prefix_cache(job)
        promise.after_a_preemption(job)
    return promise


def test_two_ranks_with_overlap_rebalancing_and_a_recovery(model, promise, tmp_path):
    changes = dict(chunked_prefill_size=2 * 1100, cuda_graph_max_bs=4, max_restarts=1) | OVERLAP | REBALANCING
    with serving(tmp_path, model, **_settings(promise, 2, 2, 2, ep_num_redundant_experts=2, **changes)) as job:
        promise.in_one_batch(job)
        promise.from_the_prefix_cache(job)
        assert counter(job, "overlapped_steps") and counter(job, "eplb_experts_moved")
        promise.after_a_recovery(job, rank=1)


@pytest.mark.parametrize("algorithm", ["NGRAM", "NEXTN"])
def test_speculation(model, promise, tmp_path, algorithm):
    with serving(tmp_path, model, **_settings(promise, **SPECULATING | dict(speculative_algorithm=algorithm))) as job:
        promise.in_one_batch(job)
        if algorithm == "NGRAM":  # a random MTP layer guesses nothing
            promise.with_speculation(job)


def test_four_ranks(model, promise, tmp_path):
    settings = _settings(promise, 4, 4, 4, chunked_prefill_size=4 * 700, cuda_graph_max_bs=2)
    with serving(tmp_path, model, **settings) as job:
        promise.in_one_batch(job)
        promise.from_the_prefix_cache(job)
        promise.after_a_preemption(job)


def test_two_and_four_ranks_with_split_attention_and_experts(model, tmp_path):
    promise = Promise(page=64, long=448)
    with serving(tmp_path / "two", model, **_settings(promise, 2, cuda_graph_max_bs=2)) as job:
        promise.learn(job)
    settings = _settings(promise, 4, 2, 2, chunked_prefill_size=2 * 150, cuda_graph_max_bs=2)
    with serving(tmp_path / "four", model, **settings) as job:
        promise.in_one_batch(job)


def _assert_same_alone_and_together(llm, longest=700):
    prompts = [random_tokens(length, seed=length) for length in (90, 1, longest)]
    assert llm.generate(prompts, greedy(4)) == [llm.generate([prompt], greedy(4))[0] for prompt in prompts]


@pytest.mark.parametrize("kv_cache", ["auto", "fp8_e4m3"])
def test_bfloat16_weights(tmp_path, kv_cache):
    edit_config(write_config("v2-lite", tmp_path), num_hidden_layers=3, vocab_size=4099)
    settings = small_settings(load_format="dummy", skip_tokenizer_init=True, kv_cache_dtype=kv_cache)
    with LLM(tmp_path, enable_deterministic_inference=True, **settings) as llm:
        _assert_same_alone_and_together(llm)


def test_sparse_attention(tmp_path):
    small_v3(tmp_path, model_type="deepseek_v32", num_hidden_layers=2)
    with LLM(tmp_path, enable_deterministic_inference=True, **small_settings(load_format="dummy")) as llm:
        _assert_same_alone_and_together(llm, longest=2570)  # past the top-k, and alone with a last chunk of 10


def test_gqa_in_fp32_is_also_right(tmp_path):
    folder = tiny_checkpoint("glm4_moe", tmp_path)
    sizes = dict(max_total_tokens=1024, cuda_graph_max_bs=4, max_running_requests=4)
    with cramped_llm(folder, device="cuda", max_restarts=0, enable_deterministic_inference=True, **sizes) as llm:
        assert_prefill_and_decode_agree(llm, folder)
        _assert_same_alone_and_together(llm)
