"""Each operation gives a token the same bits in batches of every size. With -s, it prints the sizes that agree."""

import numpy as np
import pytest
import torch

from moesaic.attention.context_chunks import cut_context_chunks
from moesaic.attention.kv_splits import cut_fixed_kv_splits
from moesaic.kernels.operands import (
    Activations,
    ContextChunk,
    KvSplits,
    PartialSum,
    PrefillHeads,
    Quant,
    Replicas,
    RouterRule,
    Routing,
    RoutingEstimate,
    SoftmaxState,
    Tokens,
)
from moesaic.kernels.reference.invariant import InvariantKernels
from tests.kernels.rig import Rig, mapped

FP8_BLOCK = (128, 128)
COMPARED = 48  # tokens; rounding to 16 bits hides most differences


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def rig(request):
    """The GPU gets DeepSeek's sizes, and the CPU small ones that suit no vector loop."""
    torch.manual_seed(0)
    if request.param == "gpu":
        from moesaic.kernels.gpu.invariant import InvariantGpuKernels
        from moesaic.kernels.gpu.launcher import DeviceProperties
        from moesaic.worker.startup.gpu_kernels import choose_gemm_configs

        device = torch.device("cuda", 0)
        yield Rig(
            InvariantGpuKernels(
                torch.bfloat16,
                device,
                DeviceProperties.of(device),
                choose_gemm_configs(None, DeviceProperties.of(device)),
            )
        )
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield Rig(InvariantKernels(torch.float32, torch.device("cpu")))
    torch.set_num_threads(threads)


def either(rig, on_gpu, on_cpu):
    return on_gpu if rig.kernels.device.type == "cuda" else on_cpu


def sizes(rig, largest=4096):
    return either(rig, [size for size in (1, 13, 32, 50, 128, 200, 512, 4096) if size <= largest], [3, 70])


def weight(rig, *shape, block=None):
    made = rig.weight(*shape, block=block)
    return made if rig.kernels.quantizes else made._replace(format=made.format._replace(input_quant=None))


def assert_one_class(what, results):
    """`results` maps a case to a tensor or a tuple of them."""
    classes = {}
    for case, result in results.items():
        tensors = [each for each in (result if isinstance(result, tuple) else [result]) if torch.is_tensor(each)]
        assert all(each.float().isfinite().all() and each.float().any() for each in tensors), case
        bits = b"".join(each.contiguous().view(torch.uint8).cpu().numpy().tobytes() for each in tensors)
        classes.setdefault(bits, []).append(case)
    print(f"\n{what}:", " | ".join(" ".join(map(str, cases)) for cases in classes.values()))
    assert len(classes) == 1


def last(value, count):
    return mapped(lambda tensor: tensor[-count:].clone(), value)


def in_batches(operation, inputs, size):
    """The results for the last COMPARED rows of the inputs, computed in batches of `size`."""
    ends = reversed(range(len(inputs[0]), len(inputs[0]) - COMPARED, -size))
    results = [operation(mapped(lambda rows, end=end: rows[end - size : end].clone(), inputs)) for end in ends]
    fields = zip(*(each if isinstance(each, tuple) else [each] for each in results), strict=True)
    return tuple(torch.cat(each)[-COMPARED:] for each in fields if torch.is_tensor(each[0]))


@pytest.mark.parametrize(
    ("kind", "outputs", "depth", "block"),
    [
        ("plain", 2112, 7168, FP8_BLOCK),
        ("plain", 7168, 16384, FP8_BLOCK),
        ("plain", 3648, 2048, None),
        ("gated", 4096, 7168, FP8_BLOCK),
        ("gated", 5632, 2048, None),
        ("router", 256, 7168, None),
        ("head", 20001, 2048, None),
    ],
)
def test_products(rig, kind, outputs, depth, block):
    kernels = rig.kernels
    matrix = weight(rig, *either(rig, (outputs, depth), (74, 151)), block=block)
    x = rig.rows(max(sizes(rig)), matrix)
    operation = {
        "plain": lambda rows: kernels.linear_split_k(rows, matrix).transpose(0, 1),
        "gated": lambda rows: kernels.gated(rows, matrix, matrix.format.input_quant),
        "router": lambda rows: kernels.linear_split_k(rows, matrix, torch.float32).transpose(0, 1),
        "head": lambda rows: kernels.linear(rows, matrix, torch.float32),
    }[kind]
    assert_one_class(f"{kind} {outputs}x{depth}", {size: in_batches(operation, x, size) for size in sizes(rig)})


@pytest.mark.parametrize(("hidden", "width", "block"), [(7168, 2048, FP8_BLOCK), (2048, 1408, None)])
def test_experts_and_a_shared_one_as_a_slot_or_alone(rig, hidden, width, block):
    kernels, slots, (hidden, width) = rig.kernels, 4, either(rig, (hidden, width), (53, 37))
    gate_up, down = weight(rig, slots, 2 * width, hidden, block=block), weight(rig, slots, hidden, width, block=block)
    x = rig.rows(max(sizes(rig)), gate_up)

    def experts(rows):
        size = len(rows.data)
        chosen = rig.integers([[1, 0]] * size)
        routing = kernels.sort_pairs(Routing(chosen, (chosen == 1).float()), chosen.new_zeros(slots))
        return kernels.reduce(kernels.experts(rows, routing, gate_up, down, RoutingEstimate(2 * size, size, 0.5)))

    results = {size: in_batches(experts, x, size) for size in sizes(rig)}
    first, second = (mapped(lambda tensor: tensor[1], each) for each in (gate_up, down))
    results["alone"] = kernels.linear(kernels.gated(last(x, COMPARED), first, second.format.input_quant), second)
    assert_one_class(f"experts {hidden}x{width}", results)


@pytest.mark.parametrize(
    ("experts", "rule"), [(256, RouterRule(8, True, 8, 4, True, 2.5, 0)), (60, RouterRule(7, False, 1, 1, True, 1, 0))]
)
def test_routing_with_replicas_and_shared_slots(rig, experts, rule):
    logits, present = rig.random(1, 70, experts, dtype=torch.float32), rig.integers([1] * 70)
    bias = rig.random(experts, dtype=torch.float32) / 10 if rule.sigmoid else None
    table = Replicas(*map(rig.integers, (range(experts + 1), [range(experts)] * 2, [0])))

    def route(count, always=0, replicas=None):
        parts, changed = logits[:, -count:].clone(), rule._replace(always=always)
        counts = present.new_zeros(experts + 4) if always else None
        routing = rig.kernels.route(parts, bias, changed, last(present, count), counts, None, replicas)
        return tuple(each[-50:, : rule.top_k] for each in routing[:2])

    assert_one_class("routing", {50: route(50), 70: route(70), "shared": route(70, 1), "replicas": route(70, 0, table)})


@pytest.mark.parametrize("quant", [None, Quant(128)])
def test_the_norm_after_experts_whatever_form_their_sum_has(rig, quant):
    tokens, width, quant = 70, either(rig, 7168, 53), either(rig, quant, None)
    rows, residual, norm = rig.random(tokens, 9, width), rig.random(tokens, width), rig.norm(width)
    weights = torch.cat([rig.random(tokens, 8, dtype=torch.float32), rig.put(torch.ones(tokens, 1))], 1)
    places = rig.integers(np.arange(tokens * 9).reshape(tokens, 9))
    forms = {
        "slots": PartialSum(rows.flatten(0, 1), weights),
        "placed": PartialSum(rows.flatten(0, 1), weights, places),
        "plus": PartialSum(
            rows.flatten(0, 1), weights[:, :8].contiguous(), places[:, :8].contiguous(), rows[:, 8].contiguous()
        ),
        "fewer": PartialSum(rows.flatten(0, 1), last(weights, 61), last(places, 61)),
    }
    normed = {
        name: rig.kernels.fused_add_rms_norm(last(residual, each.tokens), each, 0.6, norm, quant)
        for name, each in forms.items()
    }
    assert_one_class("norm", {name: last((plain, *rows), 61) for name, (plain, rows) in normed.items()})


@pytest.mark.parametrize(("heads", "block"), [(128, FP8_BLOCK), (16, None)])
def test_absorbed_attention(rig, heads, block):
    kernels, (heads, rank, size, dim) = rig.kernels, either(rig, (heads, 512, 128, 64), (3, 22, 10, 6))
    up, rotary = weight(rig, heads * 2 * size, rank, block=block), rig.rotary(1280, dim, True)
    kv_cache, table = rig.random(1280, rank + dim), rig.integers([range(32)])
    inputs = rig.random(512, heads, size + dim), rig.integers(np.random.default_rng(0).integers(1280, size=512))

    def absorb(batch):
        return kernels.mla_absorb(batch[0][None], up, rotary, batch[1])

    def attend(batch):
        (queries, positions), count = batch, len(batch[0])
        workers, out = (
            kernels.paged_workers(count, heads, rank + dim, kv_cache, 64),
            kernels.empty_activations(count, heads * size, up.format.input_quant),
        )
        cuts = cut_fixed_kv_splits(np.zeros(count, int), positions.cpu().numpy(), count, workers)
        tokens = Tokens(torch.zeros_like(positions), positions, table, 64)
        kernels.attend_paged(queries, kv_cache, tokens, KvSplits(*map(rig.integers, cuts), {}), 0.05, up, out)
        return out

    latents = rig.random(512, heads, rank + dim), inputs[1]
    assert_one_class("paged attention", {count: in_batches(attend, latents, count) for count in sizes(rig, 512)})
    assert_one_class("absorbed queries", {count: in_batches(absorb, inputs, count) for count in sizes(rig, 512)})


@pytest.mark.parametrize("size", [128, 96])
def test_prefill_attention_however_it_is_chunked(rig, size):
    kernels, heads, size, length, stretch = rig.kernels, 2, either(rig, size, 10), either(rig, 1100, 290), 256
    queries, kv_cache = rig.random(length, heads, size), rig.random(1280, 2 * heads * size)
    tokens, results = Tokens(None, None, rig.integers([range(32)]), 64), {}
    for chunk in either(rig, (1100, 500, 129, 37), (290, 37)):
        pieces = []
        for start in range(0, length, chunk):
            own = queries[start : start + chunk].clone()
            out, softmax_state = (
                kernels.empty_activations(len(own), heads * size),
                SoftmaxState(own.clone(), own[..., 0].float().clone()),
            )
            for arrays in cut_context_chunks(*np.array([[0], [start], [len(own)]]), 0, max(stretch, chunk), stretch):
                context = ContextChunk(*map(rig.integers, arrays))
                entries = kernels.gather_context(kv_cache, tokens, context, range(kv_cache.shape[1]), None).data
                keys, values = entries.unflatten(1, (heads, 2, size)).unbind(2)
                kernels.attend_prefill(PrefillHeads(own, keys, values), context, 0.1, softmax_state, out)
            pieces.append(out.data)
        results[chunk] = torch.cat(pieces)
    assert_one_class("prefill attention", results)
    keys, values = kv_cache[:length].unflatten(1, (heads, 2, size)).transpose(0, 1).float().unbind(2)
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = attend(queries.transpose(0, 1).float(), keys, values, is_causal=True, scale=0.1)
    rig.check(Activations(results[chunk]), Activations(expected.transpose(0, 1).flatten(1).cpu()))


def test_log_probabilities_of_a_row_at_any_address_and_their_ties(rig):
    row, results = (3 * rig.random(1, either(rig, 129_281, 1001), dtype=torch.float32)).round(), {}
    for count in (1, 2, 3, 70):
        logprobs = rig.kernels.log_softmax(row.repeat(count, 1))
        top, ids = rig.kernels.likeliest(logprobs, 20 + count)
        results[count] = logprobs[-1], top[-1, :20], ids[-1, :20]
    assert_one_class("log-probabilities", results)
    torch.testing.assert_close(logprobs[0], row[0].double().log_softmax(0).float(), atol=1e-5, rtol=0)
    assert ids[0].tolist() == row[0].argsort(descending=True, stable=True)[:90].tolist()
