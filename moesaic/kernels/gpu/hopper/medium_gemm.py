"""Launching `medium_gemm.cu`."""

import ctypes
import functools
from typing import Any

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, Source, addresses, tensor_map
from moesaic.kernels.gpu.tuning import MediumConfig
from moesaic.kernels.operands import Activations, Settled, Weight

MOST_STAGES = 12


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x_scales", "w_scales", "out")),
        *((name, ctypes.c_int) for name in ("matrices", "rows", "outputs", "steps", "splits")),
    )


@functools.cache
def _kernel(
    config: MediumConfig, share: int, rounds: int, fp8: bool, fp32_out: bool, settled: bool, by_map: bool
) -> tuple[Source, int]:
    """With the shared memory that it needs."""
    stage_bytes, scale_bytes = (config.rows + config.outputs) * 128 + 16, 4 * (share + 1) * (config.rows**fp8 + rounds)
    fixed_bytes = scale_bytes + 2 * config.rows * config.outputs * by_map + 24
    stages = min((SHARED_BYTES - fixed_bytes) // stage_bytes, rounds * share, MOST_STAGES)
    shared_bytes = stages * stage_bytes + fixed_bytes
    source = cuda_source(
        "medium_gemm", FP8=fp8, FP32_OUT=fp32_out, ROWS=config.rows, WIDTH=config.outputs, SHARE=share, ROUNDS=rounds,
        STAGES=stages, ASKED_BYTES=shared_bytes, SETTLED=settled, BY_MAP=by_map,
    )
    return source, shared_bytes


def multiply(launch: Launcher, x: Activations, weight: Weight, dtype: torch.dtype, config: MediumConfig) -> Tensor:
    """[splits, rows, outputs]. With a stack of weights, `x` has rows for each, and their outputs stand side by side."""
    (*stack, outputs, depth), fp8 = weight.data.shape, weight.scale is not None
    matrices, steps = stack[0] if stack else 1, ceil_div(depth * weight.data.itemsize, 128)
    rows, share, tiles = x.data.shape[0] // matrices, ceil_div(steps, config.splits), ceil_div(outputs, config.outputs)
    out = x.data.new_empty((config.splits, rows, matrices * outputs), dtype=dtype)
    # By the config's sizes and not by the rows, so that a warm-up meets every kernel.
    rounds = ceil_div(tiles, config.workers(launch.free_sms, matrices))
    by_map = dtype != torch.float32 and config.outputs >= 64 and (matrices == 1 or outputs % 64 == 0)
    source, shared_bytes = _kernel(config, share, rounds, fp8, dtype == torch.float32, isinstance(x, Settled), by_map)

    def arguments() -> tuple[Any, ...]:
        problem = _Problem(*addresses(x.scale, weight.scale, out), matrices, rows, outputs, steps, config.splits)
        weights = weight.data.flatten(0, 1) if stack else weight.data
        inputs = tensor_map(x.data.view(matrices, rows, depth), config.rows)
        return inputs, tensor_map(weights, config.outputs), tensor_map(out, 16) if by_map else inputs, problem

    grid = ceil_div(tiles, rounds), config.splits * matrices * ceil_div(rows, config.rows)
    launch.cuda(source, Shape(grid, 1, 2 * config.rows + 32, shared_bytes), arguments)
    return out
