"""The routing kernel's counts, and its table of replicas."""

import numpy as np
import pytest
import torch

from moesaic.eplb.placement import Cluster
from moesaic.eplb.replicas import replica_turns
from moesaic.kernels.operands import Replicas, RouterRule
from tests.kernels.rig import REFERENCE, for_reference


@pytest.mark.parametrize(
    ("experts", "slots", "rule", "near"),
    [(256, 288, RouterRule(8, True, 8, 4, True, 2.5, 0), 1), (12, 32, RouterRule(3, False, 3, 2, True, 1.0, 1), 0)],
)
@pytest.mark.parametrize("crowded_load", [128, 0])
def test_route_counts_experts_and_sends_tokens_to_their_replicas(
    rig, monkeypatch, experts, slots, rule, near, crowded_load
):
    monkeypatch.setattr("moesaic.kernels.gpu.routing.CROWDED_LOAD", crowded_load)
    rng, tokens, real = np.random.default_rng(0), 14, 12
    row = rng.permutation(np.append(np.arange(experts), [5, 5, *rng.integers(6, experts, size=slots - experts - 2)]))
    replicas = Replicas(*map(rig.integers, (*replica_turns(row, Cluster(4, 2), 1), [near])))
    logits = rig.random(1, tokens, experts, dtype=torch.float32)
    logits[..., 4:6] = 20
    given = logits, None, rule, rig.integers([1] * real + [0] * (tokens - real))
    expert_load, counts = rig.put(torch.full((experts,), 2**32 - 1)), rig.integers([0] * (slots + rule.always))
    actual, expected, copies = rig.both("route", *given, counts, expert_load, replicas)
    chosen, logical = actual.topk_ids.cpu(), REFERENCE.route(*for_reference(given), None).topk_ids[:real, : rule.top_k]

    assert torch.equal(chosen, expected.topk_ids) and (chosen[real:] == -1).all()
    assert (
        row[chosen[:real, : rule.top_k]].tolist() == logical.tolist() and (chosen[:real, rule.top_k :] == slots).all()
    )
    assert counts.tolist() == torch.bincount(chosen[:real].flatten(), minlength=len(counts)).tolist()
    assert near or counts.cpu()[:slots][row == 5].tolist() == [real // 3] * 3
    wanted = torch.bincount(logical.flatten(), minlength=experts) + 2**32 - 1
    assert expert_load.tolist() == copies[5].tolist() == wanted.tolist()


@pytest.mark.parametrize(("hashed", "replicated"), [(False, True), (True, False), (True, True)])
def test_softplus_routing(rig, hashed, replicated):
    rng, rule = np.random.default_rng(0), RouterRule(3, False, 1, 1, True, 1.5, int(replicated))
    row = rng.permutation(np.append(np.arange(12), [5, 5, 7, 9]))
    replicas = Replicas(*map(rig.integers, (*replica_turns(row, Cluster(4, 2), 1), [0]))) if replicated else None
    logits, bias = 4 * rig.random(2, 6, 12, dtype=torch.float32), rig.random(12, dtype=torch.float32)
    logits[:, 0] -= 15  # where 1 + exp(logit) rounds to 1
    logits[:, 1] += 50  # and where exp(logit) overflows
    chosen = rig.integers(torch.rand(6, 12).topk(3).indices) if hashed else None
    given = logits, None if hashed else bias, chosen, rule, rig.integers([1, 1, 1, 0, 1, 1])
    expert_load, counts = rig.put(torch.zeros(12, dtype=torch.int64)), rig.integers([0] * 17)
    actual, expected, copies = rig.both("route_softplus", *given, counts, expert_load, replicas)
    slots = expected.topk_ids.flatten()
    for slot, (count, pairs) in enumerate(zip(counts.tolist(), actual.buckets.pairs.tolist(), strict=True)):
        assert sorted(pairs[:count]) == (slots == slot).nonzero()[:, 0].tolist()
    assert torch.equal(actual.topk_ids.cpu(), expected.topk_ids)
    torch.testing.assert_close(actual.topk_weights.cpu(), expected.topk_weights, rtol=1e-4, atol=0)
    assert expert_load.tolist() == copies[6].tolist() and int(expert_load.sum()) == 15
