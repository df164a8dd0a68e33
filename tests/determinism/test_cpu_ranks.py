"""Every clause of deterministic inference, on CPU ranks."""

import pytest
import torch

from tests.checkpoints import reference_logprobs, tiny_checkpoint
from tests.determinism.promise import REBALANCING, SPECULATING, Promise, counter, serving
from tests.launch.jobs import PYTHON, wait_for
from tests.models.agreement import TOLERANCE
from tests.speculation.mtp import WithMtp

# Workers are forked, so they inherit this.
SERVE_WITH_BUCKETS = """
import sys
from moesaic.cli.main import main
from moesaic.worker import main as worker
usual = worker.choose_limits
worker.choose_limits = lambda *arguments: usual(*arguments)._replace(graph_buckets=(3, 12))
sys.exit(main(["serve", *sys.argv[1:]]))
"""
WITH_BUCKETS = [PYTHON, "-c", SERVE_WITH_BUCKETS]  # decode steps are padded and exchanged as a GPU's graphs are
OVERLAP = dict(enable_two_batch_overlap=True, tbo_min_tokens=2)


def _learn(folder, model, long, **layout):
    """Bits that agree with each other must also be right."""
    promise = Promise(page=8, long=long)
    common = dict(device="cpu", page_size=promise.page, max_total_tokens=promise.cache_tokens)
    with serving(folder / "first", model, **common, **layout) as job:
        promise.learn(job)
        promise.in_one_batch(job)
    for found in promise.expected.values():
        logprobs, tokens, _ = zip(*found["input_token_logprobs"], *found["output_token_logprobs"], strict=True)
        expected = reference_logprobs(model, tokens)[range(len(tokens) - 1), tokens[1:]]
        torch.testing.assert_close(torch.tensor(logprobs[1:]), expected, atol=TOLERANCE, rtol=0)
    return promise, common


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The promise of one rank with whole prompts, and three ranks with small chunks and overlap to keep it."""
    folder = tmp_path_factory.mktemp("wide")
    model = tiny_checkpoint("deepseek_v3", folder / "model", n_shared_experts=2)
    promise, common = _learn(folder, model, 280)
    layout = dict(tp_size=3, attn_dp_size=3, ep_size=3, chunked_prefill_size=3 * 75, ep_num_redundant_experts=2)
    with serving(folder, model, WITH_BUCKETS, **common, **layout, **OVERLAP, **REBALANCING, **SPECULATING) as job:
        yield promise, job


def test_other_requests_chunks_overlap_and_width(wide):
    promise, job = wide
    promise.in_one_batch(job)
    assert 0 < counter(job, "overlapped_steps") < counter(job, "steps")


def test_the_prefix_cache(wide):
    promise, job = wide
    promise.from_the_prefix_cache(job)


def test_a_preemption(wide):
    promise, job = wide
    promise.after_a_preemption(job)


def test_a_rebalance(wide):
    """Short requests shift the load until a rebalance falls within a request."""
    promise, job = wide
    before = counter(job, "eplb_experts_moved")
    wait_for(lambda: promise.check(job, ["talk"]) and counter(job, "eplb_experts_moved") > before)
    promise.check(job, ["edge", "talk"])


def test_speculation(wide):
    promise, job = wide
    promise.with_speculation(job)


def test_a_recovery(wide):
    promise, job = wide
    promise.after_a_recovery(job, rank=1)


def test_width_with_split_attention_and_experts_and_an_mtp_drafter(tmp_path):
    """Sums over ranks have three terms, since two would give the same bits in either order."""
    model = WithMtp("deepseek_v3", tmp_path / "model").save()
    promise, common = _learn(tmp_path, model, 48, tp_size=3)
    layout = dict(tp_size=6, attn_dp_size=2, ep_size=2, chunked_prefill_size=2 * 13, speculative_algorithm="NEXTN")
    with serving(tmp_path, model, WITH_BUCKETS, **common, **layout, **OVERLAP) as job:
        promise.in_one_batch(job)
