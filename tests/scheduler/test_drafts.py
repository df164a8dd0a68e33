"""Speculation turns itself down, and up again."""

import numpy as np

from moesaic.protocol.steps import unpack
from tests.scheduler.simulation import Cluster


def cluster_of(requests, **capacity):
    settings = dict(speculative_algorithm="NEXTN", speculative_num_steps=3)
    cluster = Cluster(settings=settings, **dict(rows=512, pages=20_000, step_tokens=4096) | capacity)
    for _ in range(requests):
        cluster.submit([1], max_tokens=50)
    cluster.plan()
    return cluster


def test_larger_batches_draft_less():
    assert [cluster_of(requests).steps[1][0].header.drafts for requests in (1, 16, 20, 64, 128, 250)] == [
        3,
        3,
        3,
        2,
        1,
        0,
    ]


def test_drafts_never_cost_a_step_its_graph():
    header = cluster_of(10, graph_buckets=(8, 16, 32), graph_row_tokens=16).steps[1][0].header
    assert (header.drafts, header.graph_bucket, header.draft_pass.graph_bucket) == (2, 32, 16)


def test_drafts_leave_room_for_prompts():
    cluster = cluster_of(4, step_tokens=16)
    assert cluster.steps[-1][0].header.drafts == 3
    cluster.submit([2] * 40)
    cluster.report(cluster.workers[0])
    cluster.plan()
    assert unpack(cluster.steps[-1][0].group.counts).tolist() == [2, 2, 2, 2, 8]


def test_drafts_that_fail_are_given_up_and_later_tried_again():
    policy, chosen = cluster_of(0).scheduler.planner.policy, []
    for _ in range(1000):
        chosen.append(policy.choose(100, prompts_wait=False))
        policy.observe(np.zeros(100, np.int32), chosen[-1])
    assert chosen[0] == 1 and 0 < sum(chosen[200:]) < 100
    assert policy.choose(4, prompts_wait=False) == 3
    for _ in range(300):
        drafts = policy.choose(100, prompts_wait=False)
        policy.observe(np.full(100, drafts), drafts)
    assert drafts == 3
