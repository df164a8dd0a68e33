"""Hopper's GEMM for few rows, at sizes that between them have every ragged edge."""

import pytest
import torch

from moesaic.kernels.operands import FP8, Activations, Routing, RoutingEstimate
from tests.kernels.rig import REFERENCE, TOLERANCES, for_reference
from tests.kernels.test_gemm import FULL

pytestmark = pytest.mark.parametrize("block", [None, FULL])


def multiply(rig, x, weight, gated, shape, rows, buckets=None, dtype=torch.bfloat16, keeps_rows=False):
    from moesaic.kernels.gpu.hopper import skinny_gemm
    from moesaic.kernels.gpu.tuning import SkinnyConfig

    assert skinny_gemm.takes(weight, gated)
    guarded = torch.full((shape[0] * shape[1] + 2, shape[2]), torch.nan, dtype=dtype, device="cuda")
    out, config = guarded[1:-1].view(shape), SkinnyConfig(rows, 4 if shape[1] % 2 == 0 else 12, keeps_rows=keeps_rows)
    skinny_gemm.multiply(rig.kernels.launch, x, weight, gated, out, config, buckets)
    assert guarded[[0, -1]].isnan().all()
    return out


@pytest.mark.parametrize(
    ("count", "rows", "outputs", "depth", "splits"),
    [(1, 8, 2112, 7168, 4), (13, 16, 200, 416, 1), (30, 32, 40000, 656, 1), (100, 32, 584, 1424, 4), (3, 8, 8, 16, 1)],
)
def test_dense(gpu_rig, count, rows, outputs, depth, splits, block):
    weight = gpu_rig.weight(outputs, depth, block=block)
    x, dtype = gpu_rig.rows(count, weight), torch.float32 if splits > 1 else torch.bfloat16
    parts = multiply(gpu_rig, x, weight, False, (splits, count, outputs), rows, dtype=dtype)
    gpu_rig.check(parts.float().sum(0), REFERENCE.linear(*for_reference((x, weight))))


@pytest.mark.parametrize(("count", "rows", "depth"), [(5, 8, 1536), (16, 16, 640), (30, 16, 128)])
def test_kept_rows_serve_a_blocks_later_tiles(gpu_rig, count, rows, depth, block):
    weight = gpu_rig.weight(40000, depth, block=block)
    x = gpu_rig.rows(count, weight)
    kept, fetched = (multiply(gpu_rig, x, weight, False, (1, count, 40000), rows, keeps_rows=k) for k in (True, False))
    assert torch.equal(kept, fetched)
    gpu_rig.check(kept[0], REFERENCE.linear(*for_reference((x, weight))))


@pytest.mark.parametrize(("count", "rows", "outputs", "limit"), [(2, 8, 8192, None), (70, 32, 160, 0.5)])
def test_gated(gpu_rig, count, rows, outputs, limit, block):
    weight = gpu_rig.weight(2 * outputs, 1168, block=block)
    weight = weight._replace(format=weight.format._replace(swiglu_limit=limit))
    x = gpu_rig.rows(count, weight)
    expected = REFERENCE.gated(*for_reference((x, weight)), None).data
    gpu_rig.check(multiply(gpu_rig, x, weight, True, (1, count, outputs), rows)[0], expected)


@pytest.mark.parametrize(
    ("tokens", "rows", "slots", "hidden", "width"),
    [
        (1, 8, 257, 1024, 256),
        (90, 16, 385, 528, 128),
        (70, 32, 32, 2048, 1408),
        (40, 8, 5, 400, 96),
        (99, 8, 40, 2048, 768),
    ],
)
@pytest.mark.parametrize("keeps_rows", [False, True])
def test_experts(gpu_rig, tokens, rows, slots, hidden, width, block, keeps_rows):
    rig, how = gpu_rig, dict(rows=rows, keeps_rows=keeps_rows)
    gate_up, down = rig.weight(slots, 2 * width, hidden, block=block), rig.weight(slots, hidden, width, block=block)
    scores = torch.rand(tokens, slots)
    scores[:, 1], scores[:, -1] = -1, 2  # an expert with no tokens, and one with all
    chosen = scores.topk(3).indices.masked_fill(torch.rand(tokens, 3) < 0.1, -1)
    routing = Routing(rig.integers(chosen), rig.put(torch.rand(tokens, 3) * (chosen >= 0)))
    x, results = rig.rows(tokens, gate_up), []
    for order in (torch.arange(tokens), torch.randperm(tokens)):  # of the pairs within a slot, which is arbitrary
        buckets = rig.kernels.sort_pairs(routing, rig.integers([0] * slots)).buckets
        for slot, count in enumerate(buckets.counts.tolist()):
            buckets.pairs[slot, :count] = buckets.pairs[slot, order[order < count]]
        activated = multiply(rig, x, gate_up, True, (1, 3 * tokens, width), buckets=buckets, **how)[0]
        results.append(
            multiply(rig, Activations(activated), down, False, (1, 3 * tokens, hidden), buckets=buckets, **how)[0]
        )
    used = (chosen >= 0).flatten()
    assert torch.equal(results[0][used], results[1][used]) and results[0][~used].isnan().all()
    expected = REFERENCE.experts(*for_reference((x, routing, gate_up, down)), RoutingEstimate(3 * tokens, tokens, 1))
    rig.check(results[0][used], expected.rows[expected.places.flatten()[used]], TOLERANCES[FP8] if block else 0)
