"""A layer's routed experts beside Humming's: in CUDA graphs, with operands rotated past the L2 cache.

    pip install humming-kernels
    python -m benchmarks.beside_humming --shape k2-tp8 --format int4

Ours are the whole MLP. Humming's are its two GEMMs alone, each in the faster of its two layouts, with the inputs sorted
and quantised beforehand and no activation between. So the comparison favours Humming. Experts are drawn evenly.
"""

import argparse
import functools

import torch
from humming.forward import may_quant_input
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config

from benchmarks import four_bit
from moesaic.kernels.four_bit import Packing
from moesaic.kernels.gpu import tuner
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties
from moesaic.kernels.gpu.timing import Stopwatch
from moesaic.kernels.operands import Routing, RoutingEstimate

# The experts, the hidden size, the width and the top k.
SHAPES = {
    "v3-tp8": (256, 7168, 256, 8),
    "qwen3-30b": (128, 2048, 768, 8),
    "k2-tp8": (384, 7168, 256, 8),
    "v4-rank": (64, 4096, 2048, 6),
}
# Humming's names for the weights, and for the inputs.
FP8_INPUTS = dict(dtype="float8e4m3", group_size=128)
FORMATS = {
    "fp8": (dict(dtype="float8e4m3", group_size=128, group_size_n=128), FP8_INPUTS),
    "int4": (dict(dtype="int4", group_size=32), {}),
    "mxfp4": (dict(dtype="float4e2m1", group_size=32, scale_dtype="float8e8m0"), {}),
    "mxfp4-for-fp8": (dict(dtype="float4e2m1", group_size=32, scale_dtype="float8e8m0"), FP8_INPUTS),
}
COPIES = 2


def own_weight(kernels, format, slots, outputs, depth):
    if format == "fp8":
        return tuner.random_weight((slots, outputs, depth), (128, 128), kernels)
    return four_bit.random_weight(slots, Packing(outputs, depth, *four_bit.FORMATS[format]))


def their_layer(format, slots, outputs, depth):
    weights, inputs = map(dict, FORMATS[format])
    layer = HummingLayer(outputs, depth, weights, inputs, num_experts=slots, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(four_bit.random(slots, outputs, depth) * depth**-0.5)
    layer.transform()
    return layer


def their_calls(layers, chosen, rows, kind):
    """`rows` are the tokens or the pairs."""
    first, pairs = layers[0], chosen.numel()
    tuning = get_heuristics_config(first.humming_config, shape_m=pairs, gemm_type=kind)
    _, layout, *indexes = generate_moe_tensors(chosen, first.num_experts, kind, tuning["block_shape"][0])
    rows = rows if kind == "indexed" else pairs
    x, scale = may_quant_input(first.humming_config, four_bit.random(rows, first.shape_k))
    options = dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), indexes, strict=True))
    options |= dict(input_scale=scale, expert_layout=layout, top_k=pairs // rows)
    options |= dict(compute_config=dict(gemm_type=kind), tuning_config=tuning)
    return [functools.partial(layer, x, **options) for layer in layers]


def main(args):
    (slots, hidden, width, top_k), device = SHAPES[args.shape], torch.device("cuda", 0)
    kernels, stopwatch = GpuKernels(torch.bfloat16, device, DeviceProperties.of(device), {}), Stopwatch()
    sizes = (slots, 2 * width, hidden), (slots, hidden, width)
    own = [[own_weight(kernels, args.format, *size) for size in sizes] for _ in range(COPIES)]
    gate_ups, downs = ([their_layer(args.format, *size) for _ in range(COPIES)] for size in sizes)
    print("| tokens | Moesaic, us | Humming, us | our speed over theirs |\n|---|---|---|---|")
    for tokens in args.tokens:
        chosen = torch.rand(tokens, slots, device=device).topk(top_k).indices.int()
        routing = kernels.sort_pairs(Routing(chosen, torch.ones_like(chosen).float()), chosen.new_zeros(slots))
        x = kernels.quantize(four_bit.random(tokens, hidden), own[0][0].format.input_quant)
        estimate = RoutingEstimate(chosen.numel(), tokens, top_k / slots)
        sides = [[functools.partial(kernels.experts, x, routing, *weights, estimate) for weights in own]]
        for layers, rows in ((gate_ups, tokens), (downs, chosen.numel())):
            sides += [their_calls(layers, chosen, rows, kind) for kind in ("indexed", "grouped_contiguous")]
        ours, *others = stopwatch.side_by_side(sides, replays=9)
        theirs = min(others[:2]) + min(others[2:])
        print(f"| {tokens} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.2f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="k2-tp8")
    parser.add_argument("--format", choices=FORMATS, default="int4")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024, 16384])
    torch.manual_seed(0)
    main(parser.parse_args())
