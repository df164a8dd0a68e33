"""Random arrivals and faults on a decode job and a prefill job, in caches small enough to reuse every page soon."""

import gc
import random
from collections import Counter

import pytest

from moesaic.protocol.steps import STEPS_IN_FLIGHT
from tests.kv.simulation import URL, CopyingCluster, Wire
from tests.scheduler.test_properties import check_outputs, submit_random

EVENTS = dict(kv_events_config={})


def make_job(rng, agents, common, snapshots, tier, **settings):
    pages = common["context_length"] // common["page_size"] * rng.choice([1, 1, 2, 4])
    settings |= dict(enable_hierarchical_cache=True, **EVENTS) if tier else dict(disable_radix_cache=rng.random() < 0.2)
    return CopyingCluster(
        rng,
        agents,
        groups=rng.choice([1, 1, 2]),
        **common | dict(settings=common["settings"] | settings),
        pages=pages,
        rows=rng.choice([1, 3, 8]),
        step_tokens=rng.choice([2, 7, 64]),
        graph_buckets=rng.choice([(), (64,)]),  # with a graph, a request waits for its whole load
        graph_context_tokens=1 << 20,
        snapshots=snapshots,
        host_pages=tier * rng.choice([pages // 2 + 1, 3 * pages, 20 * pages]),
        host_snapshots=tier * snapshots * 3,
    )


def make_jobs(rng, remote, snapshots=0, algorithm=None):
    drafts, exact = rng.choice([1, 3]) * bool(algorithm), not (snapshots or algorithm) and rng.random() < 0.3
    speculation = dict(speculative_algorithm=algorithm, speculative_num_steps=drafts or None)
    common = dict(
        settings=dict(enable_deterministic_inference=exact, **speculation),
        replay_tokens=3 * exact,
        ring_slack=STEPS_IN_FLIGHT * (1 + drafts),
        page_size=rng.choice([1, 2, 4]),
        context_length=rng.choice([16, 32, 48]),
    )
    agents, least = {}, rng.choice([0, 0, 6])
    sending = dict(disaggregation_mode="decode", prefill_url=(URL,), remote_prefill_min_tokens=least) if remote else {}
    decode = make_job(rng, agents, common, snapshots, not remote or rng.random() < 0.5, **sending)
    prefill = make_job(rng, agents, common, snapshots, rng.random() < 0.3, disaggregation_mode="prefill")
    return decode, prefill, Wire(decode, prefill) if remote else None


def settle(jobs, wire):
    for _ in range(20_000):
        for job in jobs:
            job.step()
            job.copy()
        if wire:
            wire.carry(100)
            wire.tick(0.05, 0.05)
        if all(job.idle for job in jobs):
            for job in jobs:
                job.finish()
                job.check_idle()
            return
    raise AssertionError("the jobs make no progress")


def run_scenario(seed, remote, **kind):
    rng, requests, aborted, own = random.Random(seed), [], set(), []
    decode, prefill, wire = make_jobs(rng, remote, **kind)
    jobs = [decode, prefill] if remote else [decode]
    for _ in range(1500):
        event, job = rng.random(), rng.choice(jobs)
        if event < 0.02:
            requests += [submit_random(decode, rng, requests) for _ in range(rng.choice([1, 1, 4]))]
        elif event < 0.025 and requests:
            aborted.add((request := rng.choice(requests[-4:])).id)
            decode.abort(request)
        elif event < 0.026:
            job.scheduler.flush_cache()
        elif event < 0.027 and not any(sequence.crashes > 1 for sequence in job.scheduler.open.values()):
            job.crash()
        elif event < 0.029:
            job.update_weights(
                max(decode.weights, prefill.weights) + (decode.weights == prefill.weights and event < 0.0275)
            )
        elif event < 0.032 and remote:
            own.append(submit_random(prefill, rng, own))
        elif event < 0.06 and wire:  # now and then one side has been frozen
            wire.tick(*(6 if rng.random() < 0.02 else 0.1 for _ in jobs))
        elif event < 0.25 and wire:
            wire.carry(rng.randint(1, 4))
        elif event < 0.45:
            job.copy(failures=0.03)
        elif event < 0.7:
            job.plan()
        else:
            job.report(rng.choice(job.workers))
    settle(jobs, wire)
    check_outputs(prefill, own, set())
    return check_outputs(decode, requests, aborted)


KINDS = [{}, dict(snapshots=2), dict(snapshots=30), dict(algorithm="NEXTN"), dict(snapshots=6, algorithm="NEXTN")]


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_the_host_tier_serves_only_right_entries_and_leaks_nothing(kind):
    seen = sum((run_scenario(seed, False, **kind) for seed in range(24)), Counter())
    for event in ("preemptions", "worker_restarts", "abort", "error"):
        assert seen[event] > 2, f"the scenarios hardly exercise {event}"
    overlapped = seen["host_cache_overlapped_tokens"]
    assert seen["host_cache_hit_tokens"] - overlapped > 100 and (overlapped > 100) == ("snapshots" not in kind)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_no_failed_hand_over_changes_a_token_or_leaks_a_page(kind):
    seen = sum((run_scenario(seed, True, **kind) for seed in range(12)), Counter())
    assert seen["remote_prefill_tokens"] > 300 and seen["remote_prefill_fallbacks"] > 10 and seen["abort"] > 5


def test_hand_overs_leave_no_cycles_since_the_scheduler_runs_without_the_collector():
    rng, requests = random.Random(3), []
    decode, prefill, wire = make_jobs(rng, True, snapshots=6)
    gc.collect()
    gc.disable()
    try:
        for _ in range(60):
            requests += [submit_random(decode, rng, requests) for _ in range(3)]
            decode.step()
            decode.abort(requests[-2])
            settle([decode, prefill], wire)
        assert decode.scheduler.counters["remote_prefill_tokens"] > 100 > gc.collect()
    finally:
        gc.enable()
