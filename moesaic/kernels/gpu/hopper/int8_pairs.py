"""Launching `narrow_down.cu`, which writes a row of INT8 for each pair, and `sum_int8.cu`, which reads those."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, dealt_tensor_map, tensor_map
from moesaic.kernels.operands import INT8_GROUP, Activations, Norm, PartialSum, Quant, Weight

WIDEST = 768  # of an expert, whose rows must fit in shared memory
SUM_BYTES = 128  # of shared memory


class _Projection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x_scales", "w_scales", "counts", "claims", "out", "out_scales")),
        ("slots", ctypes.c_int),
    )


class _Sum(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*PartialSum._fields, "residual", "gains", "plain", "out", "out_scales")),
        *((name, ctypes.c_float) for name in ("update_scale", "eps")),
        *((name, ctypes.c_int) for name in ("plus_stride", "power_of_two")),
    )


def takes(down: Weight) -> bool:
    _, outputs, width = down.shape
    whole_tiles = outputs % 1024 == 0 and width % 128 == 0
    return down.format.block == (128, 128) and whole_tiles and width <= WIDEST and outputs <= 8192


def project(launch: Launcher, x: Activations, down: Weight, counts: Tensor, claims: Tensor) -> tuple[Tensor, Tensor]:
    """The rows and their scales. In them and in `x`, one slot follows the other on a multiple of 16."""
    (slots, outputs, width), rows = down.shape, len(x.data)
    out = x.data.new_empty(rows, outputs, dtype=torch.int8)
    scales = x.data.new_empty(rows, outputs // INT8_GROUP, dtype=torch.bfloat16)

    def arguments() -> tuple[Any, ...]:
        problem = _Projection(*addresses(x.scale, down.scale, counts, claims, out, scales), slots)
        return tensor_map(x.data, 64), dealt_tensor_map(down.data.flatten(0, 1)), problem

    source = cuda_source("narrow_down", OUTPUTS=outputs, STEPS=width // 128, TILES=8 if width <= 384 else 4)
    launch.cuda(source, Shape((launch.free_sms, 1), 1, 512, SHARED_BYTES), arguments)
    return out, scales


def add_up(
    launch: Launcher, terms: PartialSum, plain: Tensor | None, residual: Tensor | None = None,
    update_scale: float = 1.0, norm: Norm | None = None, quantized: Activations | None = None,
) -> None:
    """With a residual, the sum is added to it, and the results are its norm."""
    width, (gains, eps) = terms.rows.shape[1], norm or (None, 0.0)
    out, scales, quant = quantized or (None, None, Quant(0))
    assert quant is not None

    def arguments() -> tuple[_Sum]:
        pointers = addresses(*terms, residual, gains, plain, out, scales)
        plus_stride = 0 if terms.plus is None else terms.plus.stride(0)
        return (_Sum(*pointers, update_scale, eps, plus_stride, quant.power_of_two),)

    source = cuda_source(
        "sum_int8", NORMS=norm is not None, WIDTH=width, TERMS=terms.terms, GROUP=quant.group, ASKED_BYTES=SUM_BYTES
    )
    launch.cuda(source, Shape((terms.tokens, 1), 1, width // 16, SUM_BYTES), arguments)
