"""Our kernels beside DeepGEMM, FlashMLA and cuDNN in one run: in CUDA graphs, with operands rotated past the L2 cache.

python -m benchmarks.kernel_speed [gemm] [decode] [prefill]
"""

import functools
import sys

import deep_gemm
import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.operands import integers, random
from moesaic.attention.context_chunks import cut_context_chunks
from moesaic.attention.kv_splits import cut_kv_splits
from moesaic.kernels.gpu.flash_mla import FlashMla
from moesaic.kernels.gpu.hopper.gemm import Layout
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties
from moesaic.kernels.gpu.timing import Stopwatch
from moesaic.kernels.gpu.tuner import random_weight
from moesaic.kernels.gpu.tuning import HOPPER_TUNING, read_tuning
from moesaic.kernels.operands import (
    FP8,
    Activations,
    ContextChunk,
    KvSplits,
    PartialSum,
    PrefillHeads,
    Quant,
    SoftmaxState,
    Tokens,
)

BLOCK, QUANT = (128, 128), Quant(128)


class Comparison:
    def __init__(self):
        device = torch.device("cuda", 0)
        self.kernels = GpuKernels(torch.bfloat16, device, DeviceProperties.of(device), read_tuning(HOPPER_TUNING))
        self.stopwatch = Stopwatch()

    def show(self, name, amount, unit, ours, theirs, operands):
        """`amount` is FLOPs or bytes."""
        sides = [[functools.partial(call, each) for each in operands] for call in (ours, theirs)]
        times = np.array(self.stopwatch.side_by_side(sides, replays=25))
        own, other = amount / times / 1e6
        digits = 0 if unit == "TFLOP/s" else 2
        print(f"| {name} | {own:,.{digits}f} | {other:,.{digits}f} | {unit} | {own / other:.2f} |", flush=True)

    def weights(self, *shape):
        return [random_weight(shape, BLOCK, self.kernels) for _ in range(int(np.clip(4e8 // np.prod(shape), 2, 8)))]

    def dense(self, rows, outputs, depth):
        kernels, x, out = self.kernels, self.kernels.quantize(random(rows, depth), QUANT), random(rows, outputs)
        scale = deep_gemm.get_mn_major_tma_aligned_tensor(x.scale)
        amount, unit = (2 * rows * outputs * depth, "TFLOP/s") if rows > 512 else (outputs * depth, "TB/s")
        self.show(
            f"dense, {rows} rows, N {outputs}, K {depth}",
            amount,
            unit,
            # Ours pays here for adding up a split product, which in a model the next kernel does as it reads.
            lambda weight: kernels.reduce(PartialSum(kernels.linear_split_k(x, weight))),
            lambda weight: deep_gemm.fp8_gemm_nt((x.data, scale), weight.tensors, out, compiled_dims="nk"),
            self.weights(outputs, depth),
        )

    def contiguous(self, experts, rows, outputs, depth):
        x, out = self.kernels.quantize(random(experts * rows, depth), QUANT), random(experts * rows, outputs)
        scale = deep_gemm.get_mn_major_tma_aligned_tensor(x.scale)
        layout = Layout((1, experts * rows), rows, integers([rows] * experts))
        row_slots = integers(np.repeat(range(experts), rows))
        self.show(
            f"contiguous, {experts} x {rows} rows, N {outputs}, K {depth}",
            2 * experts * rows * outputs * depth,
            "TFLOP/s",
            lambda weight: self.kernels.large.run(x, weight, False, None, layout),
            lambda weight: deep_gemm.m_grouped_fp8_gemm_nt_contiguous((x.data, scale), weight.tensors, out, row_slots),
            self.weights(experts, outputs, depth),
        )

    def masked(self, experts, rows, outputs, depth, capacity=256):
        flat, out = self.kernels.quantize(random(experts * capacity, depth), QUANT), random(experts, capacity, outputs)
        scale = deep_gemm.get_mn_major_tma_aligned_tensor(flat.scale.view(experts, capacity, -1))
        x, counts = Activations(flat.data.view(experts, capacity, depth), scale, QUANT), integers([rows] * experts)
        layout = Layout((experts, capacity), rows, counts, stacked=True)
        self.show(
            f"masked, {experts} x {rows} rows, N {outputs}, K {depth}",
            experts * outputs * depth,
            "TB/s",
            lambda weight: self.kernels.large.run(x, weight, False, None, layout),
            lambda weight: deep_gemm.fp8_m_grouped_gemm_nt_masked(x[:2], weight.tensors, out, counts, rows),
            self.weights(experts, outputs, depth),
        )

    def gemm(self):
        for shape in (4096, 7168), (7168, 2048):
            self.contiguous(9, 4096, *shape)
            self.dense(4096, *shape)
            self.masked(32, 4, *shape)
            self.masked(9, 128, *shape)
            self.dense(16, *shape)
            self.dense(1, *shape)
        self.dense(16, 2112, 7168)
        self.dense(128, 24576, 1536)

    def mla(self, batch, length, heads, fp8=False):
        """Both sides include our merge and value projection. The library's cache is always BF16, as are the bytes."""
        kernels, pages = self.kernels, batch * length // 64
        up_block = BLOCK if heads > 64 else None  # as in DeepSeek-V3 and V2-Lite
        caches = [random(pages * 64, 576) for _ in range(int(np.clip(5e8 // (pages * 73728), 2, 8)))]
        table = integers(np.random.default_rng(0).permutation(pages).reshape(batch, -1))
        tokens = Tokens(integers(range(batch)), integers([length - 1] * batch), table, 64)
        workers = kernels.paged_workers(batch, heads, 576, caches[0], 64)
        kv_splits = KvSplits(
            *map(integers, cut_kv_splits(np.arange(batch), np.full(batch, length - 1), batch, workers)), {}
        )
        queries, up = random(batch, heads, 576), random_weight((heads * 256, 512), up_block, kernels)
        out = kernels.empty_activations(batch, heads * 128)

        def attend(library, both):
            kv_cache = both[library is None]
            kernels.mla_library, kernels.always_mla_library = library, True
            kernels.attend_paged(queries, kv_cache, tokens, kv_splits, 0.07, up, out)

        amount, unit = (batch * length * heads * 2176, "TFLOP/s") if heads > 64 else (batch * length * 1152, "TB/s")
        sides = functools.partial(attend, None), functools.partial(attend, FlashMla(kernels.launch))
        name = f"MLA decode, {batch} x {length} tokens, {heads} heads{', FP8 kv_cache' * fp8}"
        self.show(
            name, amount, unit, *sides, [(kv_cache, kv_cache.to(FP8) if fp8 else kv_cache) for kv_cache in caches]
        )

    def decode(self):
        for batch, length in (512, 256), (256, 1024), (256, 4096), (128, 4096), (96, 16384), (16, 4096), (1, 4096):
            self.mla(batch, length, 128)
        for batch, length in (128, 4096), (256, 1024), (1, 1024):
            self.mla(batch, length, 16)
        for case in (128, 4096, 128), (256, 1024, 16):
            self.mla(*case, fp8=True)

    def prefill(self, prompts=4, length=4096, heads=128):
        count = prompts * length
        ((blocks, tiles),) = cut_context_chunks(
            np.arange(prompts), np.zeros(prompts, int), np.full(prompts, length), 0, count
        )
        context, queries, entries = (
            ContextChunk(integers(blocks), integers(tiles)),
            random(count, heads, 192),
            random(count, heads, 256),
        )
        own = PrefillHeads(queries[..., :128], *entries.chunk(2, dim=2), random(count, heads, 64), random(count, 64))
        softmax_state, out = (
            SoftmaxState(random(1, heads, 128), random(1, heads).float()),
            self.kernels.empty_activations(count, heads * 128),
        )
        theirs = [random(prompts, length, heads, size).transpose(1, 2) for size in (192, 192, 128)]
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            self.show(
                f"causal attention, {prompts} x {length} tokens, {heads} heads of 192 and 128",
                count * length * heads * 320,
                "TFLOP/s",
                lambda _: self.kernels.attend_prefill(own, context, 0.07, softmax_state, out),
                lambda _: torch.nn.functional.scaled_dot_product_attention(*theirs, is_causal=True),
                range(2),
            )


if __name__ == "__main__":
    comparison = Comparison()
    print(f"On {torch.cuda.get_device_name()}: kernel, ours, the library's, unit, ratio")
    for part in sys.argv[1:] or ["gemm", "decode", "prefill"]:
        getattr(comparison, part)()
