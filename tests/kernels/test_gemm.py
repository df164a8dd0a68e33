import itertools

import pytest
import torch

from moesaic.arithmetic import ceil_div
from moesaic.kernels.operands import FP8, Activations, Quant, RouterRule, Routing, RoutingEstimate, Weight
from tests.kernels.rig import FP8_SUM_TOLERANCE, REFERENCE, TOLERANCES, for_reference

FULL = (128, 128)


def check_linear(rig, rows, outputs, depth, block):
    weight = rig.weight(outputs, depth, block=block)
    x, least = rig.rows(rows, weight), FP8_SUM_TOLERANCE if block else 0
    actual, expected, _ = rig.both("linear", x, weight)
    rig.check(actual, expected, least)
    rig.check(rig.kernels.linear_split_k(x, weight).float().sum(0), expected, least)


def check_gated(rig, rows, outputs, depth, block):
    weight = rig.weight(2 * outputs, depth, block=block)
    rig.check(*rig.both("gated", rig.rows(rows, weight), weight, weight.format.input_quant)[:2])


def check_experts(rig, tokens, slots, hidden, width, block, crowded=False, swiglu_limit=None):
    gate_up, down = rig.weight(slots, 2 * width, hidden, block=block), rig.weight(slots, hidden, width, block=block)
    gate_up = gate_up._replace(format=gate_up.format._replace(swiglu_limit=swiglu_limit))
    biased_scores = torch.rand(tokens, slots)
    biased_scores[:, 1] = -1  # an expert with no tokens
    biased_scores[:, 2] += crowded
    chosen = biased_scores.topk(3).indices.masked_fill(torch.rand(tokens, 3) < 0.1, -1)
    routing = Routing(rig.integers(chosen), rig.put(torch.rand(tokens, 3) * (chosen >= 0)))
    routing = rig.kernels.sort_pairs(routing, rig.integers([0] * slots))
    assert routing.buckets.counts.tolist() == torch.bincount(chosen[chosen >= 0], minlength=slots).tolist()
    load = RoutingEstimate(int((chosen >= 0).sum()), tokens, 3 / slots)
    actual, expected, _ = rig.both("experts", rig.rows(tokens, gate_up), routing, gate_up, down, load)
    rig.check(rig.kernels.reduce(actual), REFERENCE.reduce(expected), TOLERANCES[FP8] if block else 0)


def check_masked_experts(rig, counts, capacity, hidden, width, block, swiglu_limit=None):
    slots = len(counts)
    gate_up, down = rig.weight(slots, 2 * width, hidden, block=block), rig.weight(slots, hidden, width, block=block)
    gate_up = gate_up._replace(format=gate_up.format._replace(swiglu_limit=swiglu_limit))
    flat, used = rig.rows(slots * capacity, gate_up), torch.arange(capacity) < torch.tensor(counts)[:, None]
    scale = None if flat.scale is None else flat.scale.view(slots, capacity, -1).mT.contiguous().mT  # as DeepEP's
    x = Activations(flat.data.view(slots, capacity, hidden), scale, flat.quant)
    (x.data if scale is None else scale)[~used] = torch.nan
    load = RoutingEstimate(slots * capacity, capacity, sum(counts) / slots / capacity)
    actual, expected, _ = rig.both("masked_experts", x, rig.integers(counts), gate_up, down, load)
    rig.check(actual[used], expected[used], TOLERANCES[FP8] if block else 0)


@pytest.mark.parametrize(("rows", "outputs", "depth"), [(1, 200, 1024), (70, 150, 416)])
@pytest.mark.parametrize("block", [None, FULL, (32, 64)])
def test_linear(rig, rows, outputs, depth, block):
    check_linear(rig, rows, outputs, depth, block)


def check_leading(rig, room, count, outputs, depth, block):
    weight = rig.weight(outputs, depth, block=block)
    x = rig.rows(room, weight)
    (x.data if block is None else x.scale)[count:] = torch.nan
    actual, expected, _ = rig.both("linear_leading", x, weight, rig.integers([count]))
    rig.check(actual[:count], expected[:count], FP8_SUM_TOLERANCE if block else 0)


@pytest.mark.parametrize("block", [None, (32, 32)])
def test_linear_leading(rig, block):
    check_leading(rig, 384, 128, 80, 64, block)


@pytest.mark.parametrize(("rows", "outputs", "block"), [(3, 96, None), (70, 96, (32, 32)), (20, 256, FULL)])
def test_gated(rig, rows, outputs, block):
    check_gated(rig, rows, outputs, 288, block)


@pytest.mark.parametrize(("rows", "block"), [(2, None), (20, FULL)])
def test_a_narrow_mlp_splits_its_gate(rig, rows, block):
    rig.kernels.launch.gpu = rig.kernels.launch.gpu._replace(sm_count=132)
    weight = rig.weight(256, 1152, block=block)
    assert rig.kernels.gate_parts(rig.kernels.gemm_shape("gated", weight, rows), weight)
    check_gated(rig, rows, 128, 1152, block)


@pytest.mark.parametrize(("tokens", "crowded"), [(2, False), (70, True)])
@pytest.mark.parametrize("block", [None, FULL])
def test_experts(rig, tokens, crowded, block):
    check_experts(rig, tokens, 6, 160, 128, block, crowded)


@pytest.mark.parametrize(
    ("tokens", "width", "block"), [(1, 256, FULL), (70, 256, FULL), (20, 64, None), (9, 96, (128, 32))]
)
def test_narrow_experts(rig, tokens, width, block):
    assert rig.kernels.is_narrow(rig.weight(1, 256, width, block=block))
    rig.kernels.hopper = False  # which has another kernel for the fewest tokens
    check_experts(rig, tokens, 6, 256, width, block, crowded=True)


@pytest.mark.parametrize(("width", "block"), [(384, None), (512, None), (1024, FULL)])
def test_the_widest_narrow_experts(gpu_rig, width, block):
    assert gpu_rig.kernels.is_narrow(gpu_rig.weight(1, 256, width, block=block))
    check_experts(gpu_rig, 64, 6, 256, width, block)


@pytest.mark.parametrize(("tokens", "block", "limit"), [(1, FULL, None), (3, FULL, 0.5), (2, None, None)])
def test_few_narrow_experts_split_their_gate(rig, tokens, block, limit):
    rig.kernels.launch.gpu = rig.kernels.launch.gpu._replace(sm_count=132)
    gemm = rig.kernels.gemm_shape("experts_up", rig.weight(1, 256, 2176, block=block), tokens, 0.5)
    assert rig.kernels.split_gate(gemm, 6, 0.5).splits > 1
    rig.kernels.hopper = False
    check_experts(rig, tokens, 6, 2176, 128, block, crowded=True, swiglu_limit=limit)


@pytest.mark.parametrize("block", [None, FULL])
def test_masked_experts(rig, block):
    check_masked_experts(rig, [3, 0, 20], 20, 256, 128, block)


def test_logits_keep_fp32(rig):
    weight = rig.weight(263, 128)
    actual, expected, _ = rig.both("linear", rig.rows(5, weight), weight, torch.float32)
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


def test_permute_puts_each_pair_in_its_slots_tiles(rig):
    from moesaic.kernels.gpu.permute import permute

    x = rig.kernels.quantize(rig.random(150, 96), Quant(32))
    chosen = torch.stack([torch.full((150,), 3), torch.randint(-1, 2, (150,))], 1)
    routing = rig.kernels.sort_pairs(Routing(rig.integers(chosen), rig.random(150, 2)), rig.integers([0] * 5))
    row_slots = rig.integers([7] * 7 * 128)
    rows, index = for_reference(permute(rig.kernels, x, routing, len(row_slots), 128, row_slots))
    row_slots = row_slots.cpu()
    tokens, places = (chosen >= 0).nonzero()[:, 0], index[chosen >= 0].long()
    assert int((row_slots >= 0).sum()) == len(places.unique()) == len(tokens)
    assert torch.equal(row_slots[places].long(), chosen[chosen >= 0])
    assert torch.equal(rows.data.float()[places], x.data.cpu().float()[tokens])
    assert torch.equal(rows.scale[places], x.scale.cpu()[tokens])


@pytest.mark.parametrize(
    ("experts", "rule"),
    [
        (64, RouterRule(6, False, 1, 1, False, 1.0, 2)),
        (160, RouterRule(6, False, 8, 3, False, 16.0, 0)),
        (256, RouterRule(8, True, 8, 4, True, 2.5, 1)),
        (384, RouterRule(8, True, 1, 1, True, 2.8, 0)),
        (12, RouterRule(3, True, 3, 2, True, 1.0, 1)),
    ],
)
def test_route_with_ties_and_padding(rig, experts, rule):
    logits = rig.random(2, 7, experts, dtype=torch.float32)
    logits[:, 0] = 0
    bias = (rig.random(experts, dtype=torch.float32) * 2).round() / 8 - 0.5 if rule.sigmoid else None
    counts = rig.integers([0] * (experts + rule.always))
    actual, expected, _ = rig.both("route", logits, bias, rule, rig.integers([1] * 5 + [0] * 2), counts)
    assert torch.equal(actual.topk_ids.cpu(), expected.topk_ids)
    torch.testing.assert_close(actual.topk_weights.cpu(), expected.topk_weights, rtol=1e-4, atol=1e-7)
    _, pairs, places = for_reference(actual.buckets)
    assert counts.tolist() == torch.bincount(expected.topk_ids[:5].flatten(), minlength=len(counts)).tolist()
    assert pairs[expected.topk_ids[:5], places[:5]].flatten().tolist() == list(range(places[:5].numel()))


@pytest.mark.parametrize("tokens", [2048, 2049, 5000])
def test_many_tokens_are_sorted_into_buckets(gpu_rig, tokens):
    counts, present = gpu_rig.integers([0] * 65), gpu_rig.integers(torch.rand(tokens) < 0.9)
    logits, rule = gpu_rig.random(1, tokens, 64, dtype=torch.float32), RouterRule(6, False, 1, 1, False, 1.0, 1)
    slots, _, (counts, pairs, places) = for_reference(gpu_rig.kernels.route(logits, None, rule, present, counts))
    real = slots >= 0
    assert counts.tolist() == torch.bincount(slots[real], minlength=65).tolist() and counts[64] == present.sum().item()
    assert (places[real] < counts[slots[real]]).all()
    assert torch.equal(pairs[slots[real], places[real]].long(), real.flatten().nonzero()[:, 0])


def test_route_picks_distinct_real_experts_for_nan(rig):
    logits = torch.full((1, 1, 24), torch.nan)
    rule = RouterRule(4, True, 3, 2, True, 1.0, 0)
    slots = (
        rig.kernels.route(rig.put(logits), rig.put(torch.zeros(24)), rule, rig.integers([1]), None).topk_ids[0].tolist()
    )
    assert len(set(slots)) == 4 and all(0 <= slot < 24 for slot in slots)


@pytest.mark.parametrize("block", [None, FULL])
class TestAtModelSizes:
    @pytest.mark.parametrize(
        ("rows", "outputs", "depth"), [(16, 2112, 7168), (128, 7168, 2048), (150, 7168, 4224), (3001, 2112, 1600)]
    )
    def test_linear(self, gpu_rig, rows, outputs, depth, block):
        check_linear(gpu_rig, rows, outputs, depth, block)

    @pytest.mark.parametrize(("room", "count"), [(256, 128), (4096, 384), (4096, 4096)])
    def test_linear_leading(self, gpu_rig, room, count, block):
        check_leading(gpu_rig, room, count, 4096, 512, block)

    @pytest.mark.parametrize(("rows", "outputs"), [(3001, 2080), (1100, 7168)])  # the second has shared tiles
    def test_add_linear(self, gpu_rig, rows, outputs, block):
        weight, total = gpu_rig.weight(outputs, 1664, block=block), gpu_rig.random(rows + 1, outputs)
        beyond = total[rows].clone()
        assert gpu_rig.kernels.pays_to_add(rows, weight) and not gpu_rig.kernels.pays_to_add(64, weight)
        *_, copies = gpu_rig.both("add_linear", gpu_rig.rows(rows, weight), weight, total[:rows])
        gpu_rig.check(total[:rows], copies[2])
        assert torch.equal(total[rows], beyond)

    def test_a_split_product(self, gpu_rig, block):
        weight = gpu_rig.weight(544, 1424, block=block)
        x = gpu_rig.rows(150, weight)
        parts = gpu_rig.kernels.large.dense(x, weight, False, None, splits=4).data.unflatten(0, (-1, 150))
        assert len(parts) == 4
        gpu_rig.check(parts.float().sum(0), REFERENCE.linear(*for_reference((x, weight))))

    @pytest.mark.parametrize(("rows", "outputs", "splits"), [(128, 24576, 1), (65, 2112, 4), (7, 544, 1), (99, 672, 2)])
    def test_narrow_tiles_have_the_bits_of_wide_ones(self, gpu_rig, rows, outputs, splits, block):
        weight, large = gpu_rig.weight(outputs, 1424, block=block), gpu_rig.kernels.large
        more = gpu_rig.rows(200, weight)
        x = more._replace(data=more.data[:rows], scale=block and more.scale[:rows])
        narrow = large.dense(x, weight, False, None, splits).data.view(splits, rows, outputs)
        wide = large.dense(more, weight, False, None, splits).data.view(splits, 200, outputs)
        gpu_rig.check(narrow.float().sum(0), REFERENCE.linear(*for_reference((x, weight))))
        assert torch.equal(narrow, wide[:, :rows])

    @pytest.mark.parametrize(("rows", "outputs"), [(70, 34560), (1100, 7168)])
    def test_tiles_shared_between_cores_have_the_bits_of_whole_ones(self, gpu_rig, rows, outputs, block):
        weight = gpu_rig.weight(outputs, 1664, block=block)
        x, large = gpu_rig.rows(rows, weight), gpu_rig.kernels.large
        narrow = Weight(weight.data[:1024], None if block is None else weight.scale[:8], *weight[2:])
        shared = [large.dense(x, weight, False, None).data for _ in range(2)]  # a little more than a round of tiles
        gpu_rig.check(shared[0], REFERENCE.linear(*for_reference((x, weight))))
        assert torch.equal(*shared) and torch.equal(shared[0][:, :1024], large.dense(x, narrow, False, None).data)

    def test_shared_tiles_pass_on_a_nan_with_every_bit_set(self, gpu_rig, block):
        weight = gpu_rig.weight(34560, 1664, block=block)
        x = gpu_rig.rows(70, weight)
        (x.data if block is None else x.scale)[3].view(torch.int32).fill_(-1)
        rows = gpu_rig.kernels.large.dense(x, weight, False, None).data.isnan()
        assert rows[3].all() and int(rows.sum()) == 34560

    def test_gated(self, gpu_rig, block):
        check_gated(gpu_rig, 2001, 1408 if block else 1440, 2048, block)

    @pytest.mark.parametrize("tokens", [1, 128, 3000, 4500])
    def test_experts(self, gpu_rig, tokens, block):
        check_experts(gpu_rig, tokens, 9, 2048, 1408, block, crowded=True)

    @pytest.mark.parametrize(("tokens", "width"), [(3000, 256), (700, 384)])
    def test_narrow_experts_with_many_rows(self, gpu_rig, tokens, width, block):
        check_experts(gpu_rig, tokens, 9, 2048, width, block, crowded=True)
        check_masked_experts(gpu_rig, [300, 0, 65], 300, 1024, width, block)

    @pytest.mark.parametrize(("tokens", "sms"), [(200, 5), (500, 5), (3000, 6)])  # the last has permuted rows
    def test_blocks_claim_the_tiles_of_many_rounds(self, gpu_rig, tokens, sms, block):
        gpu_rig.kernels.launch.free_sms = sms
        check_experts(gpu_rig, tokens, 9, 1280, 896, block, crowded=True)
        check_masked_experts(gpu_rig, [300, 0, 65, 290, 299], 300, 1280, 896, block)
        assert gpu_rig.kernels.claims.item() == 0

    @pytest.mark.parametrize("sms", [2, 7, 60, 132])  # with many there are too few rounds to claim, and some are shared
    @pytest.mark.parametrize("gated", [False, True])
    def test_clusters_that_claim_have_the_bits_of_lone_blocks(self, gpu_rig, sms, gated, block):
        from moesaic.kernels.gpu.hopper.gemm import Layout

        counts = [300, 0, 1, 256, 2100, 128, 2300, 513]  # odd and even numbers of tiles, some beyond one band
        starts = list(itertools.accumulate((ceil_div(count, 16) * 16 for count in counts), initial=0))
        weight, kernels = gpu_rig.weight(len(counts), 1024, 2048, block=block), gpu_rig.kernels
        x, kernels.launch.free_sms = gpu_rig.rows(starts[-1], weight), min(sms, kernels.launch.gpu.sm_count)
        lone, paired = (
            kernels.large.run(x, weight, gated, None, Layout((1, starts[-1]), expected, gpu_rig.integers(counts))).data
            for expected in (200, 700)
        )
        assert kernels.claims.item() == 0
        for slot, (start, count) in enumerate(zip(starts, counts, strict=False)):
            rows = slice(start, start + count)
            assert torch.equal(paired[rows], lone[rows])
            if count:
                own = x._replace(data=x.data[rows], scale=block and x.scale[rows])
                matrix = weight._replace(data=weight.data[slot], scale=block and weight.scale[slot])
                operands = for_reference((own, matrix))
                expected = REFERENCE.gated(*operands, None).data if gated else REFERENCE.linear(*operands)
                gpu_rig.check(paired[rows], expected)

    @pytest.mark.parametrize(("tokens", "sms"), [(3000, 132), (6000, 132), (6000, 3)])
    def test_tiles_are_found_among_many_experts(self, gpu_rig, tokens, sms, block):
        gpu_rig.kernels.launch.free_sms = min(sms, gpu_rig.kernels.launch.gpu.sm_count)
        check_experts(gpu_rig, tokens, 100, 512, 128, block, crowded=True)
        counts = [*[0] * 32, 5, *[0] * 30, 130, 1, *[0] * 70, 140]  # a warp looks at 32 slots at a time
        check_masked_experts(gpu_rig, counts, 140, 256, 128, block)

    @pytest.mark.parametrize(("counts", "capacity"), [([5, 0, 1, 24], 24), ([300, 0, 64, 65, 129, 1], 300)])
    def test_masked_experts(self, gpu_rig, counts, capacity, block):
        check_masked_experts(gpu_rig, counts, capacity, 2048, 1408, block)


def test_deep_gemm_agrees_with_the_reference(gpu_rig, caplog):
    pytest.importorskip("deep_gemm")
    from moesaic.kernels.gpu.deep_gemm import PIECE_SIZES, DeepGemm

    kernels = gpu_rig.kernels
    kernels.gemm_library, kernels.always_gemm_library = DeepGemm(kernels.large), True
    with kernels.compiling():
        dense = gpu_rig.weight(24576, 512, block=FULL)
        for rows in (300, 512):
            kernels.linear(gpu_rig.rows(rows, dense), dense)
        for experts in gpu_rig.weight(9, 512, 512, block=FULL), gpu_rig.weight(9, 512, 256, block=FULL):
            kernels.gemm_library._prepare("contiguous", experts, PIECE_SIZES)
    assert "one shape at a time" not in caplog.text
    for rows in (100, 300, 512):
        check_linear(gpu_rig, rows, 24576, 512, FULL)
    for limit in None, 0.5:
        check_experts(gpu_rig, 500, 9, 512, 256, FULL, crowded=True, swiglu_limit=limit)
        check_masked_experts(gpu_rig, [256, 0, 65], 256, 512, 256, FULL, limit)
    clamping = dense._replace(format=dense.format._replace(swiglu_limit=0.5))
    gpu_rig.check(*gpu_rig.both("gated", gpu_rig.rows(512, dense), clamping, dense.format.input_quant)[:2])


def test_deep_gemms_pieces_follow_each_other_and_leave_less_than_the_smallest():
    pytest.importorskip("triton")
    from moesaic.kernels.gpu.deep_gemm import pieces

    assert list(pieces(1200, (128, 256, 512))) == [slice(0, 512), slice(512, 1024), slice(1024, 1152)]
    assert not list(pieces(100, (128,))) and not list(pieces(100, ()))
