"""Finding the fastest tile for each class of GEMM, by trying them."""

import functools
import importlib.util
import itertools
import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Literal, NamedTuple

import torch
from msgspec.structs import replace

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.deep_gemm import DeepGemm
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties
from moesaic.kernels.gpu.timing import Stopwatch
from moesaic.kernels.gpu.tuning import GemmConfig, GemmShape, stream_config
from moesaic.kernels.operands import FP8, Activations, PartialSum, Quant, Routing, RoutingEstimate, Weight, WeightFormat

ROTATED_BYTES = 200 << 20


class Site(NamedTuple):
    """A place in a model that runs a GEMM. For experts, `shape` is the gate-and-up weight's."""

    kind: Literal["dense", "parts", "gated", "experts"]
    shape: tuple[int, ...]
    block: tuple[int, int] | None  # of an FP8 weight
    result: torch.dtype | None = None
    top_k: int = 0
    always: int = 0
    share: float = 1.0


def random_weight(shape: Sequence[int], block: tuple[int, int] | None, kernels: GpuKernels) -> Weight:
    values = torch.empty(shape, dtype=kernels.dtype, device=kernels.device)
    if not values.is_meta:
        values.normal_(0, shape[-1] ** -0.5 if block is None else 100).clamp_(-448, 448)
    if block is None:
        return Weight(values)
    blocks = *shape[:-2], ceil_div(shape[-2], block[0]), ceil_div(shape[-1], block[1])
    return Weight(
        values.to(FP8), torch.full(blocks, shape[-1] ** -0.5 / 100, device=kernels.device),
        WeightFormat(block, Quant(block[1])),
    )


class _Bench:
    """A site's operands, and the calls that run it together with the kernel that reads its result."""

    def __init__(self, kernels: GpuKernels, site: Site) -> None:
        self.kernels, self.site = kernels, site
        shapes = [site.shape]
        if site.kind == "experts":
            shapes.append((site.shape[0], site.shape[2], site.shape[1] // 2))
        copies = min(ceil_div(ROTATED_BYTES, math.prod(site.shape[-2:]) * max(site.top_k, 1)), 8)
        self.weights = [[random_weight(shape, site.block, kernels) for shape in shapes] for _ in range(copies)]

    def gemms(self, tokens: int) -> list[GemmShape]:
        """Without those that follow a rule of their own: the skinny and medium ones, and narrow experts'."""
        kernels, site, weights = self.kernels, self.site, self.weights[0]
        if site.kind != "experts":
            gemm = kernels.gemm_shape(site.kind, weights[0], tokens)
            if gemm.gated and kernels.gate_parts(gemm, weights[0]):
                gemm = kernels.gemm_shape("parts", weights[0], tokens)
            medium = not gemm.gated and kernels.medium(gemm, weights[0], site.result or kernels.dtype)
            return [] if medium or kernels.skinny(gemm, weights[0]) else [gemm]
        up = kernels.gemm_shape("experts_up", weights[0], tokens, site.share)
        if kernels.skinny(up, *weights):
            return []
        if kernels.is_narrow(weights[1]):
            return [] if kernels.split_gate(up, site.shape[0], site.share) else [up]
        return [up, kernels.gemm_shape("experts_down", weights[1], tokens, site.share)]

    def calls(self, tokens: int) -> list[Callable[[], object]]:
        kernels, site, generator = self.kernels, self.site, torch.Generator().manual_seed(0)
        values = torch.randn(tokens, site.shape[-1], generator=generator).to(kernels.dtype).to(kernels.device)
        x, routing = kernels.quantize(values, self.weights[0][0].format.input_quant), None
        if site.kind == "experts":
            routed = site.shape[0] - site.always
            chosen = torch.rand(tokens, round(site.top_k / site.share), generator=generator).topk(site.top_k).indices
            always = torch.arange(routed, site.shape[0]).expand(tokens, -1)
            slots = torch.cat([chosen.masked_fill(chosen >= routed, -1), always], 1).int()
            routing = Routing(slots.to(kernels.device), (slots >= 0).float().to(kernels.device))
            routing = kernels.sort_pairs(routing, torch.zeros(site.shape[0], dtype=torch.int32, device=kernels.device))
        return [functools.partial(self._run, x, routing, *weights) for weights in self.weights]

    def _run(self, x: Activations, routing: Routing | None, weight: Weight, down: Weight | None = None) -> None:
        kernels, site = self.kernels, self.site
        if routing is not None and down is not None:
            estimate = RoutingEstimate(routing.topk_ids.numel(), len(x.data), site.share)
            kernels.reduce(kernels.experts(x, routing, weight, down, estimate))
        elif site.kind == "gated":
            kernels.gated(x, weight, weight.format.input_quant)
        elif site.kind == "dense":
            kernels.linear(x, weight, site.result)
        else:
            parts = kernels.linear_split_k(x, weight, site.result)
            kernels.reduce_and_quantize(PartialSum(parts), None)


def candidates(gemm: GemmShape, gpu: DeviceProperties, library: bool = False) -> Iterator[GemmConfig]:
    yield stream_config(gemm, gpu)
    if gemm.rows >= 16 and gemm.kind != "experts_down":
        splittable = gemm.kind == "parts" and gemm.weight_bytes == 1
        yield from (GemmConfig(splits=splits) for splits in ((1, 2, 4, 8) if splittable else (1,)))
        if library and gemm.weight_bytes == 1:
            yield GemmConfig(library=True)
    sizes = (gemm.rows, 2 * gemm.rows) if gemm.grouped else (gemm.rows // 2, gemm.rows)
    row_choices = sorted({min(max(size, 16), max(gemm.tokens, 16), 128) for size in sizes})
    for rows, outputs, lines, residents in itertools.product(row_choices, (16, 32, 64, 128), (1, 2, 4), (1, 2, 4)):
        if outputs >= 2 * max(gemm.outputs, 16) or (outputs < 64 and gemm.outputs > 512):
            continue
        totals = rows * outputs * (1 + gemm.gated)
        config = GemmConfig(rows, outputs, lines, 1, 8 if totals >= 128 * 128 else 4)
        stages = min((gpu.shared_memory // residents - 4096) // config.shared_memory(gemm.gated), 8)
        if stages < 3 or totals > 128 * 128 or (stages == 8 and lines < 4 and residents < 4):
            continue
        programs = ceil_div(gemm.outputs, outputs) * ceil_div(gemm.rows, rows)
        for splits in (1, 2, 4, 8, 16) if gemm.kind == "parts" else (1,):
            turns = gemm.depth * gemm.weight_bytes // (128 * lines * splits)
            useful = turns >= 1 and programs * splits <= 2 * residents * gpu.sm_count
            idle = gemm.kind == "parts" and programs * splits < gpu.sm_count // 4 and turns > 4 and splits < 16
            if (splits == 1 or useful) and not idle:
                yield replace(config, stages=stages, splits=splits)


def _plain_kernels(dtype: torch.dtype, device: str) -> GpuKernels:
    return GpuKernels(dtype, torch.device(device), DeviceProperties.of(torch.device("cuda")), {})


def _compile_share(
    sites: Sequence[Site], token_counts: Sequence[int], dtype: torch.dtype, part: int, parts: int
) -> None:
    kernels = _plain_kernels(dtype, "meta")
    with kernels.launch.compiling(threads=1):
        for bench in (_Bench(kernels, site) for site in sites):
            for tokens in token_counts:
                call = bench.calls(tokens)[0]
                for gemm in bench.gemms(tokens):
                    for config in candidates(gemm, kernels.launch.gpu):
                        # Tiles that compile to the same kernel go to the same process.
                        if hash((config.rows, config.outputs, config.lines, config.stages, gemm.gated)) % parts == part:
                            kernels.gemm_configs = {gemm.name: config}
                            call()


def compile_candidates(sites: Sequence[Site], token_counts: Sequence[int], dtype: torch.dtype) -> None:
    """Fill Triton's cache, in processes: much of compiling holds the interpreter's lock."""
    cores = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn")) as pool:
        shares = [pool.submit(_compile_share, sites, token_counts, dtype, part, 4 * cores) for part in range(4 * cores)]
        for share in shares:
            share.result()


def tune(
    sites: Sequence[Site], token_counts: Sequence[int], dtype: torch.dtype
) -> Iterator[tuple[GemmShape, list[tuple[float, GemmConfig]]]]:
    """Each class of GEMM, with its candidates' microseconds, the fastest first."""
    kernels, stopwatch = _plain_kernels(dtype, "cuda"), Stopwatch()
    if library := kernels.hopper and importlib.util.find_spec("deep_gemm") is not None:
        kernels.gemm_library = DeepGemm(kernels.large)
    best: dict[str, GemmConfig] = {}
    for site in sites:
        bench = _Bench(kernels, site)
        for tokens in token_counts:
            calls = bench.calls(tokens)
            for gemm in bench.gemms(tokens):
                if gemm.name in best:
                    continue
                if gemm.kind == "experts_down" and best[bench.gemms(tokens)[0].name].large:
                    continue  # the large kernel runs both GEMMs
                times = []
                for config in dict.fromkeys(candidates(gemm, kernels.launch.gpu, library)):
                    kernels.gemm_configs = best | {gemm.name: config}
                    times.append((stopwatch.microseconds(calls), config))
                times.sort(key=lambda entry: entry[0])
                best[gemm.name] = times[0][1]
                yield gemm, times
