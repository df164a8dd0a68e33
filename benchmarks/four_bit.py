"""The 4-bit expert GEMMs as a share of the card's limit: in CUDA graphs, with operands rotated past the L2 cache.

python -m benchmarks.four_bit [--shape k2-tp8] [--formats int4 mxfp4 nvfp4] [--tokens 1 16 ...] [--tiling 4,1,1,16,2]

The limit is the longer of two times: that of the bytes at the speed of a large sum, and that of the arithmetic at the
speed of a large BF16 GEMM in cuBLAS. Both speeds are measured first. Each token's experts are drawn evenly.
"""

import argparse
import functools
import itertools
import time

import torch

from benchmarks.operands import random
from moesaic.kernels.four_bit import E8M0, Codes, Packing
from moesaic.kernels.gpu.hopper.four_bit_gemm import Rows, Tiling, choose_tiling, multiply
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties
from moesaic.kernels.gpu.timing import Stopwatch
from moesaic.kernels.operands import FP8, Routing, Weight
from moesaic.weights.four_bit import packed_format

SHAPES = {"k2-tp8": (384, 7168, 256), "k2-ep8": (48, 7168, 2048)}  # a rank's experts, the hidden size and the width
EXPERTS, TOP_K, COPIES = 384, 8, 4
FORMATS = {
    "int4": (32, torch.bfloat16),
    "mxfp4": (32, E8M0),
    "mxfp4-for-fp8": (32, E8M0, False, True),
    "w4afp8": (128, torch.bfloat16, False, True),
    "nvfp4": (16, FP8),
    "awq": (128, torch.float16, True),
}


def random_weight(slots, packing):
    rows, columns, group, dtype, zero_points, _ = packing
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8, device="cuda")
    scales = (1 + torch.rand(rows, columns // group, device="cuda")) * (1 if packing.factors else columns**-0.5 / 6)
    scales = (scales.log2() + 127 if dtype == E8M0 else scales).to(dtype)
    factors = torch.full((rows // 8,), columns**-0.5 / 6, device="cuda") if packing.factors else None
    data = codes.new_empty(slots, *packing.data_shape)
    packing.pack(Codes(codes, scales, codes[:, ::group] if zero_points else None, factors), data[0])
    data[1:] = data[0]
    return Weight(data, None, packed_format(packing))


def measure_limits(stopwatch):
    """Bytes and FLOPs in a microsecond."""
    large, square = torch.zeros(1 << 29, device="cuda"), random(8192, 8192)
    bandwidth = large.nbytes / stopwatch.microseconds([large.sum])
    return bandwidth, 2 * 8192**3 / stopwatch.microseconds([lambda: square @ square.T] * 2)


def cases(kernels, arguments):
    slots, hidden, width = SHAPES[arguments.shape]
    routings = {}
    for tokens in arguments.tokens:
        chosen = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K).indices.int()
        chosen[0, 0] = 0 if chosen.min() >= slots else chosen[0, 0]
        routing = Routing(chosen.masked_fill(chosen >= slots, -1), chosen.float())
        routings[tokens] = kernels.sort_pairs(routing, chosen.new_zeros(slots)), random(tokens, hidden)
    for name, gated in itertools.product(arguments.formats, (True, False)):
        packing = Packing(*((2 * width, hidden) if gated else (hidden, width)), *FORMATS[name])
        weights = [random_weight(slots, packing) for _ in range(COPIES)]
        for tokens, (routing, x) in routings.items():
            counts, pairs, _ = routing.buckets
            rows = Rows(int(counts.sum()), tokens * TOP_K / EXPERTS, counts, claims=kernels.claims)
            if gated:
                rows = rows._replace(pairs=pairs, places=torch.empty_like(routing.topk_ids))
            inputs = kernels.quantize(x if gated else random(rows.height, width), weights[0].format.input_quant)
            results = rows.height * packing.rows * (1 if gated else 2)
            nbytes = int((counts > 0).sum()) * weights[0].data[0].nbytes + inputs.data.nbytes + results
            others = [tiling for tiling in arguments.tiling if tiling.tokens / 4 <= max(rows.expected, 4)]
            others = [tiling for tiling in others if gated or width > 1024 or not tiling.together]
            for tiling in (choose_tiling(weights[0], rows, kernels.launch.free_sms, False), *others):
                if tiling.tokens * 4 >= min(rows.expected, 256):
                    calls = [
                        functools.partial(multiply, kernels.launch, inputs, weight, gated, rows, False, tiling=tiling)
                        for weight in weights
                    ]
                    label = f"{name} | {'gate and up' if gated else 'down'} | {tokens} | {','.join(map(str, tiling))}"
                    yield label, calls, nbytes, 2 * rows.height * packing.rows * packing.columns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="k2-tp8")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["int4", "mxfp4", "nvfp4"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 1024, 4096, 16384])
    parser.add_argument(
        "--tiling", nargs="+", type=lambda text: Tiling(*map(int, text.split(","))), default=[], help="others to try"
    )
    arguments, device = parser.parse_args(), torch.device("cuda", 0)
    kernels, stopwatch = GpuKernels(torch.bfloat16, device, DeviceProperties.of(device), {}), Stopwatch()
    torch.manual_seed(0)
    every_case = list(cases(kernels, arguments))
    with kernels.compiling():
        for _, calls, *_ in every_case:
            calls[0]()
    bandwidth, speed = measure_limits(stopwatch)
    print(f"{torch.cuda.get_device_name()}: {bandwidth / 1e6:.2f} TB/s, {speed / 1e6:.0f} TFLOP/s\n")
    print("| format | GEMM | tokens | tiling | us | TB/s | TFLOP/s | of the limit |\n" + "|---" * 8 + "|")
    for label, calls, nbytes, flops in every_case:
        time.sleep(0.2)  # a large case just before has lowered the clock
        taken = stopwatch.microseconds(calls, replays=5)
        figures = f"{taken:.1f} | {nbytes / taken / 1e6:.2f} | {flops / taken / 1e6:.0f}"
        print(f"| {label} | {figures} | {max(nbytes / bandwidth, flops / speed) / taken:.0%} |", flush=True)


if __name__ == "__main__":
    main()
