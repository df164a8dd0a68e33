"""Random arrivals, aborts, flushes and crashes, in caches small enough to force preemption."""

import gc
import random
from collections import Counter

import pytest

from moesaic.protocol.sampling import unpack_logprobs
from moesaic.protocol.steps import STEPS_IN_FLIGHT, unpack
from tests.scheduler.simulation import NAN_MAKER, Cluster, expected_output


def submit_random(cluster, rng, earlier):
    context = cluster.capacity.context_length
    prompt = []
    if earlier and rng.random() < 0.7:
        parent = rng.choice(earlier)
        prompt = unpack(parent.token_ids).tolist() + cluster.tokens(parent)
        prompt = prompt[: rng.choice([len(prompt), rng.randint(0, len(prompt))])]
    prompt += [rng.randrange(3) for _ in range(rng.randint(0 if prompt else 1, 12))]
    prompt = (prompt + [NAN_MAKER, 1, 2] * (rng.random() < 0.03))[: context - 1]
    return cluster.submit(
        prompt,
        max_tokens=rng.choice([None, 1, rng.randint(1, context - len(prompt))]),
        ignore_eos=rng.random() < 0.5,
        stop_token_ids=rng.choice([None, [7, 8]]),
        logprobs=rng.choice([None, None, 0]),
        prompt_logprobs=rng.choice([None, None, None, 0]),
        grammar=rng.choice([None, None, "any"]),
        priority=rng.randint(-1, 1),
        cache_salt=rng.choice(["", "", "tenant"]),
        dp_rank=rng.choice([None, None, 0]),
    )


def run_scenario(seed, snapshots=0, **speculation):
    rng = random.Random(seed)
    page_size, context = rng.choice([1, 2, 4, 16]), rng.choice([16, 32, 48])
    exact = seed % 3 == 2 and not speculation and not snapshots
    cluster = Cluster(
        groups=rng.choice([1, 1, 2, 3]),
        settings=dict(disable_radix_cache=rng.random() < 0.1, enable_deterministic_inference=exact) | speculation,
        replay_tokens=3 * exact,
        snapshots=snapshots,
        ring_slack=STEPS_IN_FLIGHT * (1 + speculation.get("speculative_num_steps", 0)),
        page_size=page_size,
        pages=context // page_size * rng.choice([1, 2, 4]),
        rows=rng.choice([1, 3, 8]),
        step_tokens=rng.choice([2, 7, 64]),
        context_length=context,
    )
    requests, aborted = [], set()
    for _ in range(400):
        event = rng.random()
        if event < 0.08:
            requests.append(submit_random(cluster, rng, requests))
        elif event < 0.1 and requests:
            request = rng.choice(requests[-6:])
            aborted.add(request.id)
            cluster.abort(request)
        elif event < 0.105:
            cluster.scheduler.flush_cache()
        elif event < 0.108 and not any(sequence.crashes > 1 for sequence in cluster.scheduler.open.values()):
            cluster.crash()
        elif event < 0.5:
            cluster.plan()
        else:
            cluster.report(rng.choice(cluster.workers))
    cluster.finish()
    return check_outputs(cluster, requests, aborted)


def check_outputs(cluster, requests, aborted):
    """Returns counts of what happened."""
    page_size, context = cluster.capacity.page_size, cluster.capacity.context_length
    seen = Counter(cluster.scheduler.counters)
    seen["restores"] = sum(bool(plan.group.restores) for plans in cluster.steps for plan in plans)
    for request in requests:
        prompt, tokens, outputs = (
            unpack(request.token_ids).tolist(),
            cluster.tokens(request),
            cluster.outputs[request.id],
        )
        wanted, reason = ([], "error") if NAN_MAKER in prompt else expected_output(prompt, request.sampling, context)
        if request.id in aborted and outputs[-1].finish_reason == "abort":
            wanted, reason = wanted[: len(tokens)], "abort"
        assert (tokens, outputs[-1].finish_reason) == (wanted, reason)
        seen[reason] += 1
        if request.sampling.logprobs is not None:
            scores = [-score.logprob for output in outputs for score in output.logprobs or ()]
            assert scores == list(range(len(prompt), len(prompt) + len(tokens)))
        if request.sampling.prompt_logprobs is not None and tokens:
            assert [-score.logprob for score in unpack_logprobs(outputs[0].prompt_logprobs)] == list(
                range(len(prompt) - 1)
            )
    for group in cluster.scheduler.planner.groups:
        assert not any(NAN_MAKER in unpack(node.key[-4 * page_size :]) for node in group.cache._idle)
    return seen


@pytest.mark.parametrize("first_seed", range(0, 150, 50))
def test_every_request_gets_its_own_tokens_and_no_page_leaks(first_seed):
    seen = sum(map(run_scenario, range(first_seed, first_seed + 50)), Counter())
    for event in ("preemptions", "cached_tokens", "worker_restarts", "abort", "stop", "length", "error"):
        assert seen[event] > 10, f"the scenarios hardly exercise {event}"
    assert seen["late_grammar_masks"] > 100


@pytest.mark.parametrize("algorithm", ["NEXTN", "NGRAM"])
def test_so_it_does_with_drafts_in_flight(algorithm):
    seen = Counter()
    for seed in range(32):
        seen += run_scenario(seed, speculative_algorithm=algorithm, speculative_num_steps=(1, 2, 5, 15)[seed % 4])
    for event in ("preemptions", "cached_tokens", "worker_restarts", "abort", "stop", "length", "error"):
        assert seen[event] > 5, f"the scenarios hardly exercise {event}"
    assert seen["late_grammar_masks"] > 50
    assert 500 < seen["speculative_accepted_tokens"] < seen["speculative_drafted_tokens"]


@pytest.mark.parametrize("algorithm", [None, "NEXTN"])
def test_no_snapshot_leaks_or_serves_another_prefix(algorithm, scenarios=10):
    """The workers check every window that they read, and the scenario's end accounts for every snapshot."""
    seen = Counter()
    for seed in range(scenarios):
        drafts = dict(speculative_algorithm=algorithm, speculative_num_steps=(1, 2, 5, 15)[seed % 4])
        seen += run_scenario(seed, snapshots=(1, 3, 40)[seed % 3], **drafts if algorithm else {})
    for event in ("restores", "preemptions", "worker_restarts", "abort", "error", "late_grammar_masks"):
        assert seen[event], f"the scenarios do not exercise {event}"


def test_serving_leaves_no_cycles_since_the_scheduler_runs_without_the_collector():
    rng, cluster, requests = random.Random(0), Cluster(groups=2, pages=16, context_length=48), []
    gc.collect()
    gc.disable()
    try:
        for turn in range(300):
            requests.append(submit_random(cluster, rng, requests))
            cluster.abort(rng.choice(requests))
            for _ in range(4):
                cluster.step()
            if turn % 50 == 0:
                cluster.scheduler.flush_cache()
        cluster.finish()
        assert gc.collect() < 100
    finally:
        gc.enable()
