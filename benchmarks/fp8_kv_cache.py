"""One layer's decode attention over a BF16 and an FP8 KV cache, in turns. It includes the merge and MLA's projection.

python -m benchmarks.fp8_kv_cache
"""

import functools
import time

import numpy as np
import torch

from benchmarks.operands import integers, random
from moesaic.arithmetic import ceil_div
from moesaic.attention.kv_splits import cut_kv_splits
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties
from moesaic.kernels.gpu.timing import Stopwatch
from moesaic.kernels.gpu.tuner import random_weight
from moesaic.kernels.operands import FP8, KvSplits, Quant, Tokens

LAYERS = 4  # in a graph, each with a cache of its own
CASES = (
    *(("GQA", 32, *size) for size in ((128, 1152), (3, 32896))),
    *(("MLA", heads, 128, 4200) for heads in (16, 32, 64, 128)),
    *(("MLA", 128, *size) for size in ((256, 1024), (64, 16384), (16, 4200))),
    *(("sparse MLA", heads, 128, 2048) for heads in (16, 64, 128)),
)


def layers(kernels, dtype, kind, heads, batch, length):
    (size, width), pages = (128, 1024) if kind == "GQA" else (576, 576), ceil_div(length, 64)
    caches = [random(batch * pages * 64, width).to(dtype) for _ in range(LAYERS)]
    up = None if kind == "GQA" else random_weight((heads * 256, 512), (128, 128), kernels)
    queries, out = random(batch, heads, size), kernels.empty_activations(batch, heads * 128, Quant(128))
    rows, positions, shuffled = np.arange(batch), np.full(batch, length - 1), np.random.default_rng(0).permutation
    if kind == "sparse MLA":
        attend, places = kernels.attend_selected, integers(shuffled(batch * length).reshape(batch, -1))
        workers = kernels.selected_workers(batch, heads, size, caches[0])
    else:
        table = shuffled(batch * pages).reshape(batch, -1)
        attend, places = kernels.attend_paged, Tokens(*map(integers, (rows, positions, table)), 64)
        workers = kernels.paged_workers(batch, heads, size, caches[0], 64)
    kv_splits = KvSplits(*map(integers, cut_kv_splits(rows, positions, batch, workers)), {})
    return [functools.partial(attend, queries, cache, places, kv_splits, size**-0.5, up, out) for cache in caches]


def report(kernels, stopwatch):
    for case in CASES:
        sides = [layers(kernels, dtype, *case) for dtype in (torch.bfloat16, FP8)]
        time.sleep(0.1)  # lets the clock recover from the last case
        print("| {}, {} heads | {} x {:,} | {:.1f} | {:.1f} |".format(*case, *stopwatch.side_by_side(sides, 9)))


if __name__ == "__main__":
    device = torch.device("cuda", 0)
    print(f"On {torch.cuda.get_device_name()}, in microseconds: BF16, FP8")
    report(GpuKernels(torch.bfloat16, device, DeviceProperties.of(device), {}), Stopwatch())
