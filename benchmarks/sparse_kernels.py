"""Sparse attention's kernels at DeepSeek-V3.2's sizes, beside DeepGEMM's indexer, `torch.topk` and FlashMLA.

    python -m benchmarks.sparse_kernels

Each figure is the microseconds of a graph with one call, after L2 is flushed, less those of a graph with a trivial one.
"""

import deep_gemm
import flash_mla
import numpy as np
import torch

from benchmarks.operands import integers, random
from moesaic.attention.kv_splits import cut_kv_splits
from moesaic.kernels.gpu.hopper.mla_gather import attend_slots
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties
from moesaic.kernels.gpu.timing import Stopwatch
from moesaic.kernels.operands import KvSplits, Quant, Tokens

TOP_K, DEVICE = 2048, torch.device("cuda", 0)
# Requests, tokens of each, and their context.
STEPS = [(1, 1, 65536), (32, 1, 65536), (32, 2, 65536), (128, 1, 4096), (1, 1024, 8192), (1, 1024, 65536)]


def library_scores(queries, weights, keys, tokens, requests, length):
    if requests == 1 and len(queries) > 2:
        starts, ends, whole = 0 * tokens.positions, tokens.positions + 1, (keys.data, keys.scale.flatten())
        return lambda: deep_gemm.fp8_mqa_logits(queries, whole, weights, starts, ends)
    pages = torch.cat([each.view(torch.uint8).view(len(each) // 64, -1) for each in keys[:2]], 1).view(-1, 64, 1, 132)
    lengths, grouped = tokens.positions.view(requests, -1) + 1, queries.unflatten(0, (requests, -1))
    schedule = deep_gemm.get_paged_mqa_logits_metadata(lengths, 64, deep_gemm.get_num_sms())
    return lambda: deep_gemm.fp8_paged_mqa_logits(grouped, pages, weights, lengths, tokens.page_table, schedule, length)


def compare(kernels, stopwatch, requests, each, length):
    count, slots = requests * each, requests * length
    positions = integers(np.tile(np.arange(length - each, length), requests))
    table = integers(torch.randperm(slots // 64).view(requests, -1))
    tokens = Tokens(integers(np.repeat(range(requests), each)), positions, table, 64)
    keys, kv_cache = kernels.quantize(random(slots, 128), Quant(128)), random(slots, 576)
    queries, weights, absorbed = (
        random(count, 64, 128).to(keys.data.dtype),
        random(count, 64).float(),
        random(count, 128, 576),
    )
    workers = kernels.selected_workers(count, 128, 576, kv_cache)
    kv_splits = KvSplits(*map(integers, cut_kv_splits(np.arange(count), np.full(count, TOP_K - 1), count, workers)), {})
    selected, partials = integers(np.zeros((count, TOP_K))), random(len(kv_splits.spans), 128, 512)
    lse = partials[..., 0].float().contiguous()

    def score():
        return kernels.index_scores(queries, weights, keys, tokens, TOP_K, length)

    def attend():
        attend_slots(kernels.launch, absorbed, kv_cache, selected, kv_splits, partials, lse, 0.05)
        kernels._merge(partials, lse, kv_splits, count, None)

    def flash():
        flash_mla.flash_mla_sparse_fwd(absorbed, kv_cache[:, None], selected[:, None], 0.05, use_legacy=True)

    def microseconds(call):
        return stopwatch.microseconds([call], replays=5)

    scores, launch = score(), microseconds(lse[0].zero_)
    pairs = (
        (score, library_scores(queries, weights, keys, tokens, requests, length)),
        (lambda: kernels.select(scores, tokens, kv_splits, selected), lambda: scores.topk(TOP_K, sorted=False)),
        (attend, flash),
    )
    cells = (" / ".join(f"{microseconds(call) - launch:,.0f}" for call in pair) for pair in pairs)
    print(f"| {requests} x {each} | {length:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    ours, watch = GpuKernels(torch.bfloat16, DEVICE, DeviceProperties.of(DEVICE), {}), Stopwatch()
    print(torch.cuda.get_device_name())
    print("| tokens | context | scores / DeepGEMM | top-k / torch | attention / FlashMLA |")
    for step in STEPS:
        compare(ours, watch, *step)
