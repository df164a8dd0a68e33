"""Narrow FP8 experts with many rows hand their results to the weighted sum in INT8."""

import pytest
import torch

from moesaic.kernels.operands import INT8_GROUP, PartialSum, Quant
from moesaic.kernels.reference.rows import dequantized, in_group_order
from tests.kernels.rig import FP8_SUM_TOLERANCE, REFERENCE, for_reference

COUNTS = 700, 0, 1, 64, 65, 192, 193, 17


def project(rig, width, spoil=lambda x, down: None):
    """The rows in use and their scales, and the products in fp32."""
    from moesaic.kernels.gpu.hopper import int8_pairs

    down, counts = rig.weight(len(COUNTS), 2048, width, block=(128, 128)), torch.tensor(COUNTS)
    room = (counts + 15) // 16 * 16
    x, claims = rig.rows(int(room.sum()), down), rig.integers([0])
    x.scale.mul_(rig.random(*x.scale.shape).exp())
    used = [slice(start, start + count) for start, count in zip((room.cumsum(0) - room).tolist(), COUNTS, strict=True)]
    spoil(x, down)
    assert int8_pairs.takes(down)
    rows, scales = int8_pairs.project(rig.kernels.launch, x, down, rig.integers(counts), claims)
    assert claims.item() == 0
    exact = [
        dequantized(x.part(own)) @ down.of_slot(slot).dequantized(torch.float32).T for slot, own in enumerate(used)
    ]
    rows, scales = (torch.cat([each[own] for own in used]).float() for each in (rows, in_group_order(scales)))
    return rows.unflatten(1, (-1, INT8_GROUP)), scales[..., None], torch.cat(exact).unflatten(1, (-1, INT8_GROUP))


def check_rounding(rows, scales, exact):
    largest = exact.abs().amax(2, keepdim=True)
    assert ((rows * scales - exact).abs() <= (0.5 / 125 + FP8_SUM_TOLERANCE) * largest + 1e-9).all()


@pytest.mark.parametrize("width", [128, 256, 384, 512, 640, 768])
@pytest.mark.parametrize("sms", [3, 132])
def test_each_value_is_within_half_a_step(gpu_rig, width, sms):
    gpu_rig.kernels.launch.free_sms = sms
    check_rounding(*project(gpu_rig, width))


def test_blocks_of_zeros_may_have_any_scale(gpu_rig):
    def spoil(x, down):
        down.data[:, :256, :128], down.scale[:, 0, 0], down.scale[:, 1, 0] = 0, 0, 1e-30
        down.data[:, 256:384], down.scale[:, 2] = 0, 0
        x.data[:9, :128], x.scale[:9, 0] = 0, 1e-10 / 448

    check_rounding(*project(gpu_rig, 256, spoil))


@pytest.mark.parametrize("group", [0, 1])
def test_a_nan_reaches_its_own_row_only(gpu_rig, group):
    rows, scales, _ = project(gpu_rig, 256, lambda x, down: x.scale[5, group].fill_(torch.nan))
    spoiled = (rows * scales).isnan()
    assert spoiled[5].all() and int(spoiled.sum()) == 2048


def int8_terms(rig, width, terms, plus):
    weights = rig.random(7, terms, dtype=torch.float32).clamp(min=0)
    places = rig.integers(torch.randperm(7 * terms).view(7, terms)).where(weights != 0, 1 << 30)
    rows, scales = rig.put(torch.randint(-127, 128, (7 * terms, width))), rig.random(7 * terms, width // INT8_GROUP)
    more = rig.random(7, width + 64)[:, :width] if plus else None
    return PartialSum(rows.to(torch.int8), weights, places, more, scales.exp() / 100)


@pytest.mark.parametrize(("width", "terms", "plus"), [(7168, 9, False), (1024, 2, True), (8192, 12, True)])
@pytest.mark.parametrize("quant", [None, Quant(128), Quant(32, power_of_two=True), Quant(16)])
def test_sum_and_norm(gpu_rig, width, terms, plus, quant):
    update, residual = int8_terms(gpu_rig, width, terms, plus), gpu_rig.random(7, width)
    gpu_rig.check(gpu_rig.kernels.reduce(update), REFERENCE.reduce(for_reference(update)))
    actual, expected, copies = gpu_rig.both("fused_add_rms_norm", residual, update, 0.5, gpu_rig.norm(width), quant)
    for pair in (residual, copies[0]), *zip(actual, expected, strict=True):
        gpu_rig.check(*pair)
