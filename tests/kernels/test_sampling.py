import itertools

import pytest
import torch

from moesaic.kernels.operands import SamplingMetadata

CHOICES = [(0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (0.7, 5, 1.0, 0.0), (2.0, 0, 0.3, 0.0), (2.0, 0, 1.0, 0.2)]
CHOICES += [(1.5, 40, 0.5, 0.01), (3.0, 4500, 1.0, 0.0), (1.0, 1, 1.0, 0.0), (1.0, 0, 1e-9, 0.0)]


def check_draws(rig, vocabulary, repeats):
    choices = list(itertools.chain.from_iterable([CHOICES] * repeats))
    logits = rig.random(len(choices), vocabulary, dtype=torch.float32) * 2
    logits[:, 7] = -torch.inf
    seeds = torch.randint(-(2**31), 2**31, (len(choices), 2)).tolist()
    integers = [(row, row % 4, top_k, *seeds[row]) for row, (_, top_k, _, _) in enumerate(choices)]
    floats = torch.tensor([(temperature, top_p, min_p) for temperature, _, top_p, min_p in choices])
    table = rig.integers(torch.zeros(len(choices), 4))
    actual, expected, copies = rig.both(
        "sample", logits, SamplingMetadata(rig.integers(integers), rig.put(floats)), table
    )
    assert actual.tolist() == expected.tolist()
    assert torch.equal(table.cpu(), copies[2])


def test_draws_the_reference_tokens(rig):
    check_draws(rig, 5003, 2)


def test_draws_the_reference_tokens_from_a_real_vocabulary(gpu_rig):
    check_draws(gpu_rig, 129280, 10)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_unsound_logits_give_no_token(rig, temperature):
    logits = torch.zeros(4, 5003)
    logits[0, 5000], logits[1, 3], logits[2], logits[3, [4999, 5001]] = torch.nan, torch.inf, -torch.inf, 99
    integers, floats = [(row, 0, 1, 0, 0) for row in range(4)], torch.tensor([(temperature, 0.9, 0.1)] * 4)
    table = rig.integers(torch.ones(4, 1))
    actual, expected, _ = rig.both(
        "sample", rig.put(logits), SamplingMetadata(rig.integers(integers), rig.put(floats)), table
    )
    assert actual.tolist() == expected.tolist() == [-1, -1, -1, 4999 if temperature == 0 else expected[3]]
    assert table[:3].sum() == 0
