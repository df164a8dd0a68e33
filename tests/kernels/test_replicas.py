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
def test_route_counts_experts_and_sends_tokens_to_their_replicas(rig, experts, slots, rule, near):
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
