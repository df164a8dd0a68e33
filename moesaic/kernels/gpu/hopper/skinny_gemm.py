"""Launching `skinny_gemm.cu`."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div, round_up
from moesaic.kernels.gpu.hopper.sources import clamping, cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, gated_tensor_map, tensor_map
from moesaic.kernels.gpu.tuning import SKINNY_STEP_BYTES, SkinnyConfig
from moesaic.kernels.operands import Activations, Buckets, Weight

HALF_AN_SM = 113 << 10  # two blocks can each have this much shared memory


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "x_scales", "w_scales", "counts", "pairs", "out")),
        *((name, ctypes.c_int) for name in ("rows", "pairs_per_row", "outputs", "row_bytes", "splits", "power_of_two")),
    )


def takes(weight: Weight, gated: bool) -> bool:
    *slots, height, depth = weight.data.shape
    aligned = depth % 16 == 0 and height % (64 if gated else 8) == 0 and weight.data.numel() > 0
    known = weight.data.dtype == torch.bfloat16 or weight.format.block == (128, 128)
    return aligned and known and sum(slots) <= 1024


@functools.cache
def _buffers(config: SkinnyConfig, row_bytes: int, slots: int) -> tuple[int, int, int]:
    """The kernel's STAGES, KEPT_STEPS and ASKED_BYTES."""
    stage_bytes, input_bytes = 64 * SKINNY_STEP_BYTES + 4 * config.rows + 32, (SKINNY_STEP_BYTES + 8) * config.rows
    fixed_bytes, steps = 4 * slots + 16, ceil_div(row_bytes, SKINNY_STEP_BYTES)
    # The experts' down projection starts beside their gate, unless half of an SM would hold too few stages.
    room = (HALF_AN_SM if slots and config.rows < 32 else SHARED_BYTES) - fixed_bytes
    stages = min(room // (stage_bytes + input_bytes), config.most_stages)
    kept_steps = round_up(stages, steps)
    if not config.keeps_rows or stages * stage_bytes + kept_steps * input_bytes + fixed_bytes > SHARED_BYTES:
        kept_steps = 0
    shared_bytes = stages * stage_bytes + (kept_steps or stages) * input_bytes + fixed_bytes
    return stages, kept_steps, max(shared_bytes, config.alone * (HALF_AN_SM + 512))


def multiply(
    launch: Launcher, x: Activations, weight: Weight, gated: bool, out: Tensor, config: SkinnyConfig,
    buckets: Buckets | None = None,
) -> None:
    """`out` is [splits, rows or pairs, outputs]. A plain `x` for an FP8 weight is quantised on the way."""
    (splits, count, outputs), row_bytes = out.shape, weight.data.shape[-1] * weight.data.itemsize
    slots, blocks = 0 if buckets is None else len(buckets.counts), launch.free_sms
    stages, kept_steps, shared_bytes = _buffers(config, row_bytes, slots)
    if not slots:
        blocks = min(blocks, ceil_div(count, config.rows) * ceil_div(outputs * (1 + gated), 64) * splits)

    def arguments() -> tuple[Any, ...]:
        quant, weights = weight.format.input_quant, weight.data.flatten(0, -2)
        problem = _Problem(
            *addresses(x.data, x.scale, weight.scale, *((None, None) if buckets is None else buckets[:2]), out),
            count if buckets is None else buckets.pairs.shape[1], count // len(x.data), outputs, row_bytes, splits,
            bool(quant and quant.power_of_two),
        )
        return gated_tensor_map(weights, outputs) if gated else tensor_map(weights, 64), problem

    source = cuda_source(
        "skinny_gemm", FP8=weight.scale is not None, GATED=gated, ROWS=config.rows, STAGES=stages, SLOTS=slots,
        QUANTIZES=weight.scale is not None and x.scale is None, FP32_OUT=out.dtype == torch.float32,
        KEPT_STEPS=kept_steps, ASKED_BYTES=shared_bytes,
    )
    shape = Shape((blocks, 1), 1, 128 + 32 * stages, shared_bytes)
    launch.cuda(clamping(source, weight.format.swiglu_limit if gated else None), shape, arguments)
