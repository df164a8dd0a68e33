"""The layout of 4-bit weights, and the GEMMs that read it."""

import pytest
import torch

from moesaic.arithmetic import power_of_two
from moesaic.kernels.four_bit import E8M0, Codes, Packing
from moesaic.kernels.operands import FP8, Activations, Routing, RoutingEstimate, Weight
from moesaic.kernels.reference.rows import quantized
from moesaic.weights.four_bit import packed_format
from tests.kernels.rig import REFERENCE, TOLERANCES, for_reference, mapped

PACKINGS = {
    "int4": (32, torch.bfloat16),
    "awq": (128, torch.float16, True),
    "fp32-scales": (64, torch.float32),
    "mxfp4": (32, E8M0),
    "mxfp4-for-fp8": (32, E8M0, False, True),
    "w4afp8": (128, torch.bfloat16, False, True),
    "w4afp8-fp32-scales": (128, torch.float32, False, True),
    "nvfp4": (16, FP8),
}
each_packing = pytest.mark.parametrize("kind", PACKINGS)


def random_codes(packing):
    """With the values that they stand for."""
    rows, columns = packing[:2]
    groups, group_of = -(-columns // packing.group), torch.arange(columns) // packing.group
    codes, size = torch.randint(16, (rows, columns), dtype=torch.uint8), columns**-0.5 / 4
    spread = torch.randn(rows, groups).mul(0.5).exp()
    if not packing.e2m1:
        scales = (spread * size).to(packing.scale_dtype)
        zeros = torch.randint(5, 12, (rows, groups), dtype=torch.uint8) if packing.zero_points else None
        values = codes.float() - (8 if zeros is None else zeros[:, group_of])
        return Codes(codes, scales, zeros), values * scales[:, group_of].float()
    exponent, mantissa = (codes >> 1 & 3).float(), (codes & 1) / 2
    values = torch.where(exponent > 0, 2 ** (exponent - 1) * (1 + mantissa), mantissa) * torch.where(codes > 7, -1, 1)
    if not packing.factors:
        powers = (spread * size).log2().round()
        powers[1::4] -= torch.randint(15, powers[1::4].shape)  # rows whose groups differ widely
        return Codes(codes, (powers + 127).to(E8M0)), values * powers.exp2()[:, group_of]
    scales, factors = (spread * 40).clamp(max=448).to(FP8), (0.5 + torch.rand(-(-rows // 8))) * size / 40
    scales[0, 0], scales[1, 0] = 3 * 2**-9, 0  # subnormal, and none
    values = values * scales.float()[:, group_of] * factors[torch.arange(rows) // 8, None]
    return Codes(codes, scales, factors=factors), values


def random_weight(rig, kind, *shape):
    """Packed on the device, and plain for the reference."""
    packing, slots = Packing(*shape[-2:], *PACKINGS[kind]), shape[0] if len(shape) == 3 else 1
    data, plain = rig.put(torch.full((slots, *packing.data_shape), 255, dtype=torch.uint8)), []
    for matrix in data:
        codes, values = random_codes(packing)
        packing.pack(rig.put(codes), matrix)
        plain.append(values)
    weight = Weight(data.view(*shape[:-2], *packing.data_shape), None, packed_format(packing))
    return weight, Weight(torch.stack(plain).view(shape), None, weight.format._replace(packing=None))


def plain(x):
    return Activations(x.cpu().float())


def rows_for(rig, weight, *shape):
    """In the form that the weight wants, with groups of unlike sizes."""
    values = rig.random(*shape).flatten(0, -2) * (1 + torch.arange(shape[-1], device=rig.kernels.device) // 128 % 3) / 2
    quant = weight.format.input_quant
    x = Activations(values) if quant is None else quantized(values, quant)
    return mapped(lambda tensor: tensor.unflatten(0, shape[:-1]), x)


class QuantizingKernels(type(REFERENCE)):
    quantizes = True


EXACT = QuantizingKernels(REFERENCE.dtype, REFERENCE.device)


def check_dense(rig, kind, counts, outputs, depth):
    weight, exact = random_weight(rig, kind, outputs, depth)
    for x in (rows_for(rig, weight, count, depth) for count in counts):
        expected = EXACT.linear(for_reference(x), exact)
        rig.check(rig.kernels.linear(x, weight), expected)
        rig.check(rig.kernels.linear_split_k(x, weight).float().sum(0), expected)
        rig.check(rig.kernels.gated(x, weight, None), EXACT.gated(for_reference(x), exact, None))


def check_experts(rig, kind, counts, slots, hidden, width):
    """In the contiguous form and in the masked one."""
    gate_up, down = random_weight(rig, kind, slots, 2 * width, hidden), random_weight(rig, kind, slots, hidden, width)
    packed, exact = zip(gate_up, down, strict=True)
    at_least = TOLERANCES[FP8] if packed[1].format.input_quant else 0  # the activation is rounded on either side
    for tokens in counts:
        scores = torch.rand(tokens, slots)
        scores[:, 1] = -1  # an expert with no tokens
        scores[:, 2] += 0.7  # and a crowded one
        chosen = scores.topk(3).indices.masked_fill(torch.rand(tokens, 3) < 0.1, -1)
        routing = Routing(chosen.int(), torch.rand(tokens, 3) * (chosen >= 0))
        x, load = rows_for(rig, packed[0], tokens, hidden), RoutingEstimate(int((chosen >= 0).sum()), tokens, 3 / slots)
        sorted_routing = rig.kernels.sort_pairs(rig.put(routing), rig.integers([0] * slots))
        actual = rig.kernels.reduce(rig.kernels.experts(x, sorted_routing, *packed, load))
        rig.check(actual, EXACT.reduce(EXACT.experts(for_reference(x), routing, *exact, load)), at_least)

        sizes, x = sorted_routing.buckets.counts, rows_for(rig, packed[0], slots, tokens, hidden)
        used = torch.arange(tokens) < sizes.cpu()[:, None]
        x.data.view(torch.uint8)[~used] = 255  # NaNs
        actual = rig.kernels.masked_experts(x, sizes, *packed, load)
        rig.check(actual[used], EXACT.masked_experts(for_reference(x), sizes.cpu(), *exact, load)[used], at_least)


@each_packing
@pytest.mark.parametrize("shape", [(64, 256), (44, 176)])
def test_packing_changes_no_value(kind, shape):
    packing = Packing(*shape, *PACKINGS[kind])
    (codes, values), data = random_codes(packing), torch.full(packing.data_shape, 255, dtype=torch.uint8)
    packing.pack(codes, data)
    assert torch.equal(packing.dequantized(data), values)


@each_packing
def test_the_general_kernel_on_a_dense_weight(rig, kind):
    check_dense(rig, kind, [20], 44, 176)


@pytest.mark.parametrize("kind", ["nvfp4", "mxfp4-for-fp8"])
def test_the_general_kernel_on_experts(rig, kind):
    check_experts(rig, kind, [20], 5, 48, 16)


@each_packing
def test_hoppers_kernel_on_experts(gpu_rig, kind):
    check_experts(gpu_rig, kind, [1, 50, 120, 220, 400, 1500], 40, 768, 256)


@pytest.mark.parametrize("kind", ["int4", "nvfp4", "mxfp4-for-fp8", "w4afp8"])
def test_hoppers_kernel_on_sizes_that_fill_no_tile(gpu_rig, kind):
    check_experts(gpu_rig, kind, [30, 1100], 40, 352, 96)


@pytest.mark.parametrize("kind", ["int4", "mxfp4-for-fp8", "w4afp8"])
def test_hoppers_kernel_on_a_few_deep_experts(gpu_rig, kind):
    check_experts(gpu_rig, kind, [1, 20], 12, 4096, 128)


@pytest.mark.parametrize("kind", ["int4", "w4afp8"])
@pytest.mark.parametrize("expected", [2, 16, 32, 128])
def test_hoppers_kernel_on_experts_of_every_size_whatever_it_expects(gpu_rig, kind, expected):
    rig, counts = gpu_rig, torch.tensor([*range(0, 140, 7), 64, 128, 129, 250, 257, 400])
    slots, tokens = len(counts), int(counts.sum())
    gate_up, down = random_weight(rig, kind, slots, 1024, 1024), random_weight(rig, kind, slots, 1024, 512)
    packed, exact = zip(gate_up, down, strict=True)
    chosen = torch.arange(slots).repeat_interleave(counts)[torch.randperm(tokens), None]
    routing, x = Routing(chosen.int(), torch.ones(tokens, 1)), rows_for(rig, packed[0], tokens, 1024)
    load = RoutingEstimate(tokens, tokens, expected / power_of_two(tokens))
    wanted = EXACT.reduce(EXACT.experts(for_reference(x), routing, *exact, load))
    sorted_routing = rig.kernels.sort_pairs(rig.put(routing), rig.integers([0] * slots))
    for sms in (0, rig.kernels.launch.gpu.sm_count - 5):  # with five blocks, each takes many tiles
        with rig.kernels.reserving_sms(sms):
            actual = rig.kernels.reduce(rig.kernels.experts(x, sorted_routing, *packed, load))
        rig.check(actual, wanted, TOLERANCES[FP8] if packed[1].format.input_quant else 0)
        assert rig.kernels.claims.item() == 0


def test_hoppers_kernel_rounds_int4_once_with_scales_of_any_size(gpu_rig):
    packing = Packing(128, 256, *PACKINGS["int4"])
    codes, data = random_codes(packing)[0], gpu_rig.put(torch.zeros(packing.data_shape, dtype=torch.uint8))
    scales = (torch.randn(codes.scales.shape) * 2.0 ** torch.randint(-60, 20, codes.scales.shape)).bfloat16()
    scales[0, 0] = 0
    packing.pack(gpu_rig.put(codes._replace(scales=scales)), data)
    identity, weight = gpu_rig.put(torch.eye(256)).bfloat16(), Weight(data, None, packed_format(packing))
    values = (codes.codes.float() - 8) * scales.float().repeat_interleave(32, 1)
    for rows in (5, 256):
        actual = gpu_rig.kernels.linear(Activations(identity[:rows]), weight)
        assert torch.equal(actual.cpu(), values.T[:rows].bfloat16())


def test_mxfp4_experts_with_many_rows_go_through_fp8(gpu_rig):
    from moesaic.kernels.gpu.hopper.four_bit_gemm import copy_in_fp8

    weight, exact = random_weight(gpu_rig, "mxfp4-for-fp8", 3, 512, 384)
    copy = copy_in_fp8(gpu_rig.kernels.launch, weight)
    values = torch.stack([copy.of_slot(slot).dequantized(torch.float32) for slot in range(3)]).cpu()
    assert torch.equal(values[:, ::2], exact.data[:, ::2])  # the other rows have groups up to 2^20 below the largest
    assert (values - exact.data).abs().max() <= 2**-18 * exact.data.abs().max()
    assert gpu_rig.kernels.expert_copy_bytes(weight, weight, RoutingEstimate(1, 2100, 3 / 12))
    check_experts(gpu_rig, "mxfp4-for-fp8", [2100], 12, 768, 256)


@pytest.mark.parametrize("kind", ["int4", "mxfp4-for-fp8", "w4afp8"])
def test_hoppers_kernel_on_a_dense_weight(gpu_rig, kind):
    check_dense(gpu_rig, kind, [1, 16, 100, 2500], 2112, 2304)


@pytest.mark.parametrize("kind", ["nvfp4", "w4afp8"])
def test_hoppers_kernel_on_a_deep_dense_weight_in_parts(gpu_rig, kind):
    check_dense(gpu_rig, kind, [17, 50, 130], 2560, 8192)


@pytest.mark.parametrize("kind", ["int4", "mxfp4-for-fp8"])
def test_hoppers_kernel_gives_a_row_the_same_bits_in_any_batch(gpu_rig, kind):
    gpu_rig.kernels.invariant = True
    weight, x = random_weight(gpu_rig, kind, 2112, 2304)[0], gpu_rig.random(2500, 2304)
    results = [gpu_rig.kernels.linear(Activations(x[:count]), weight)[:3] for count in (3, 30, 100, 2500)]
    assert all(torch.equal(result, results[0]) for result in results)
