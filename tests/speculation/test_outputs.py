"""Speculation on equals speculation off, through the whole engine, with a model whose drafts are often right."""

import itertools
import os
import signal

import pytest
import torch

from moesaic import SamplingParams
from tests.models.agreement import assert_agrees, cramped_llm, greedy, random_tokens
from tests.speculation.mtp import pattern


def sampled(seed, **options):
    return SamplingParams(**dict(max_tokens=20, temperature=1.6, seed=seed, ignore_eos=True, logprobs=2) | options)


# Together these overflow the cache. The hotter draws stray from the pattern, and so reject drafts.
# Training rounds differently on each processor, so a stop is either forced or only a few tokens into the pattern.
REQUESTS = [
    (pattern(0, 1, 50), greedy(20)),
    (pattern(0, 1, 50) + random_tokens(5, seed=1), greedy(13, score_prompt=False)),
    ([3], greedy(2)),
    (pattern(2, 1, 9), SamplingParams(max_tokens=21, temperature=0)),
    (pattern(1, 1, 12), sampled(1, top_k=6, top_p=0.99, logprobs=None)),
    (pattern(1, 3, 12), sampled(2, repetition_penalty=1.3, frequency_penalty=0.3, presence_penalty=0.2)),
    (pattern(0, 1, 9), sampled(3, temperature=0, stop_token_ids=[2], min_tokens=9, logit_bias={2: 100})),
    (pattern(2, 1, 9), sampled(3, temperature=0, stop_token_ids=[4])),
    (pattern(4, 4, 12), sampled(4, temperature=0, stop="\x00\x03")),
    (pattern(2, 3, 12), sampled(5, temperature=0.5, regex=r"[\x00-\x04]{7}ab[\x00-\x03]{9}", ignore_eos=False)),
    *((pattern(3, seed % 4 + 1, 15), sampled(seed)) for seed in range(6, 9)),
]


def kill_a_worker_in_mid_run(llm):
    pid, deliver, messages = llm.server_info()["ranks"][-1]["pid"], llm._deliver, itertools.count()

    def deliver_and_kill(*arguments):
        if next(messages) == 6:
            os.kill(pid, signal.SIGKILL)
        deliver(*arguments)

    llm._deliver = deliver_and_kill


def generate(folder, *layout, fault=lambda llm: None, **settings):
    """All on the first group but one, which leaves the others mostly idle."""
    with cramped_llm(folder, *layout, skip_tokenizer_init=False, max_total_tokens=144, **settings) as llm:
        groups = [0] * (len(REQUESTS) - 1) + [len(llm.server_info()["loads"]) - 1]
        fault(llm)
        completions = llm.generate(*map(list, zip(*REQUESTS, strict=True)), dp_rank=groups)
        return completions, llm.server_info()["counters"]


def assert_same(completions, expected):
    for on, off in zip(completions, expected, strict=True):
        assert (on.token_ids, on.text, on.finish_reason) == (off.token_ids, off.text, off.finish_reason)
        scores = [[score.logprob for score in each.logprobs or []] for each in (on, off)]
        torch.testing.assert_close(*scores, atol=1e-3, rtol=0)


@pytest.fixture(scope="module")
def plain(trained):
    completions, counters = generate(trained)
    assert counters["speculative_drafted_tokens"] == 0
    assert [each.finish_reason for each in completions[6:10]] == ["stop"] * 4
    assert len(completions[6].token_ids) == 10
    assert_agrees(completions[0], trained)
    return completions


OVERLAP = dict(enable_two_batch_overlap=True, tbo_min_tokens=0)


@pytest.mark.parametrize(
    ("algorithm", "drafts", "layout", "settings"),
    [
        ("NEXTN", 3, (2, 1, 2), {}),
        ("NGRAM", 4, (), dict(page_size=2)),
    ],
)
def test_on_equals_off(trained, plain, algorithm, drafts, layout, settings):
    settings = settings | dict(speculative_algorithm=algorithm, speculative_num_steps=drafts)
    completions, counters = generate(trained, *layout, **settings)
    assert_same(completions, plain)
    assert 20 < counters["speculative_accepted_tokens"] < counters["speculative_drafted_tokens"] - 10
    assert counters["preemptions"]
    assert counters["cached_tokens"]


def test_two_groups_with_overlap_last_through_rebalances_and_a_dead_worker(trained, plain):
    eplb = dict(enable_eplb=True, eplb_rebalance_num_iterations=2, eplb_min_gain=0, ep_num_redundant_experts=2)
    completions, counters = generate(
        trained, 2, 2, 2, fault=kill_a_worker_in_mid_run, speculative_algorithm="NEXTN", **eplb, **OVERLAP
    )
    assert_same(completions, plain)
    assert counters["worker_restarts"] == 1 and counters["eplb_experts_moved"]
    assert counters["speculative_accepted_tokens"] > 20
