"""The GPU's operations for deterministic inference: the usual kernels, chosen so that a row's bits are its own.

An output of a GEMM is the same bits under any tile that adds its depth in one piece and in order, on the same kind
of tensor-SM instruction, and that quantises at the same point. `worker/startup/invariance.py` checks that.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.kernels import GpuKernels
from moesaic.kernels.gpu.launcher import DeviceProperties, await_inputs
from moesaic.kernels.gpu.recut import recut
from moesaic.kernels.gpu.tuning import GemmConfig, GemmShape, Kind
from moesaic.kernels.operands import Activations, KvSplits, Tokens, Weight
from moesaic.kernels.reference.invariant import likeliest_in_order

BLOCK = constexpr(4096)
IN_FLIGHT_BYTES = 200_000  # of shared memory, where an SM has one program to hide the memory's latency with


@triton.jit
def _log_softmax(logits: tensor, out: tensor, VOCABULARY: constexpr, PDL: constexpr) -> None:
    """Bound by latency. torch's version adds in an order that depends on the row's address."""
    first = tl.program_id(0).to(tl.int64) * VOCABULARY
    await_inputs(PDL)
    peaks, masses = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        values = tl.load(logits + first + ids, ids < VOCABULARY, -float("inf"))
        higher = tl.maximum(peaks, values)
        peaks, masses = higher, masses * tl.exp(peaks - higher) + tl.exp(values - higher)
    peak = tl.max(peaks)
    log_mass = tl.log(tl.sum(masses * tl.exp(peaks - peak)))
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        tl.store(out + first + ids, tl.load(logits + first + ids, ids < VOCABULARY) - peak - log_mass, ids < VOCABULARY)


def _power_within(count: int) -> int:
    return power_of_two(count + 1, 2) // 2


def _least_outputs(gemm: GemmShape) -> int:
    """Hopper adds FP8 with fewer bits in its wide instructions than in its narrow ones, so all tiles must be wide. A
    gated tile must hold a whole group of its output, since quantising in a second kernel rounds twice."""
    return 16 if gemm.weight_bytes > 1 else 128 if gemm.gated else 64


def _router_config(gemm: GemmShape) -> GemmConfig:
    """A router is so narrow that it can be split, the same way for any batch, and its fp32 parts cost little."""
    splits = min(_power_within(gemm.depth * gemm.weight_bytes // 512), 16 if gemm.outputs <= 64 else 8)
    outputs = 16 if gemm.rows <= 256 else min(power_of_two(gemm.outputs, 16), 64)
    return GemmConfig(min(max(gemm.rows, 16), 64), max(outputs, _least_outputs(gemm)), 1, 5, 4, splits)


def _unsplit_config(gemm: GemmShape, gpu: DeviceProperties) -> GemmConfig:
    """With no split to fill the GPU, halve the tile until nearly every SM has one, and deepen its pipeline."""
    fp32, least = gemm.weight_bytes == 4, _least_outputs(gemm)
    wanted = 2 * gemm.rows if gemm.grouped else gemm.rows
    rows = min(max(min(wanted, gemm.tokens), 16), 64 if gemm.gated or fp32 else 128)
    outputs = max(min(power_of_two(gemm.outputs), 32 if fp32 else 128 if rows >= 64 else 64), least)

    def programs() -> int:
        return gpu.sm_count * 2 if gemm.grouped else ceil_div(gemm.rows, rows) * ceil_div(gemm.outputs, outputs)

    while programs() < gpu.sm_count * 3 // 4 and (rows > 16 or outputs > least):
        rows, outputs = (rows, outputs // 2) if outputs > least and outputs >= rows else (rows // 2, outputs)
    room = min(gpu.shared_memory, IN_FLIGHT_BYTES if programs() <= gpu.sm_count else 112_000)
    line = GemmConfig(rows, outputs, 1, 1).shared_memory(gemm.gated)
    lines = 1 if fp32 else min(_power_within(room // (5 * line)), 4)
    warps = 8 if rows * outputs * (1 + gemm.gated) >= 128 * 128 else 4
    return GemmConfig(rows, outputs, lines, max(min(room // (line * lines), 6), 2), warps)


class InvariantGpuKernels(GpuKernels):
    invariant = True

    def choose_config(self, gemm: GemmShape, large_possible: bool) -> GemmConfig:
        gpu, usual = self.launch.gpu, super().choose_config(gemm, large_possible)
        if usual.large:
            tile_count = ceil_div(gemm.rows, 128) * ceil_div(gemm.outputs * (1 + gemm.gated), 256)
            if gemm.grouped or tile_count >= gpu.sm_count // 2:
                return GemmConfig()
        elif usual.splits == 1 and usual.outputs >= _least_outputs(gemm) and gemm.name in self.gemm_configs:
            return usual
        return _unsplit_config(gemm, gpu)

    def _linear(self, kind: Kind, x: Activations, weight: Weight, dtype: torch.dtype) -> Tensor:
        """Never cuBLAS, which picks its order of summation by the shape."""
        x, count = self.fitted(x, weight), len(x.data)
        gemm = self.gemm_shape("parts" if dtype == self.dtype else kind, weight, count)
        if kind == "parts" and dtype != self.dtype:
            config = _router_config(gemm)
        else:
            config = self.choose_config(gemm, dtype == self.dtype and self.large_takes(weight))
        if config.large:
            assert self.large is not None
            return self.large.dense(x, weight, False, None).data[None]
        parts = torch.empty(config.splits, count, gemm.outputs, dtype=dtype, device=self.device)
        self.stream(x, weight, Activations(parts), gemm, config)
        return parts

    def shift_tokens(self, tokens: Tokens, kv_splits: KvSplits, shifts: Tensor) -> None:
        super().shift_tokens(tokens, kv_splits, shifts)
        paged, workers = len(kv_splits.of_token) - 1, len(kv_splits.of_worker) - 1
        self.launch(
            recut, (paged and max(paged, workers) + 1,), tokens.rows, tokens.positions, *kv_splits[:3], paged, workers,
            len(shifts) - 1, COARSENESS=kv_splits.coarseness,
        )

    def log_softmax(self, logits: Tensor) -> Tensor:
        out = torch.empty_like(logits)
        self.launch(_log_softmax, (len(logits),), logits, out, VOCABULARY=logits.shape[1], num_warps=16)
        return out

    def likeliest(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return likeliest_in_order(logprobs, count)
