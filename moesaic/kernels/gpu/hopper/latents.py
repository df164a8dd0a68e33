"""Launching `absorb.cu` and `project.cu`."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, tensor_map
from moesaic.kernels.operands import Activations, KvSplits, Rotary, Weight

ABSORBED_TOKENS, PROJECTED_TOKENS = 128, 256  # the most for one block


class _Absorption(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("parts", "scales", "angles", "positions", "of_token", "out")),
        ("part_bytes", ctypes.c_longlong),
        *((name, ctypes.c_int) for name in ("token_bytes", "part_count", "tokens", "tile", "interleaved")),
    )


class _Projection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("of_token", "lse", "scales", "out", "out_scales")),
        *((name, ctypes.c_int) for name in ("tokens", "tile", "roomy", "power_of_two")),
    )


def takes(kv_b_proj: Weight, heads: int, size: int) -> bool:
    """`size` is that of a head's plain query, or of its value."""
    return (
        kv_b_proj.scale is not None
        and kv_b_proj.format.block == (128, 128)
        and kv_b_proj.data.shape == (256 * heads, 512)
        and size == 128
    )


def _tile(launch: Launcher, tokens: int, heads: int, unit: int, most: int) -> int:
    """Tokens for each block, so that few heads still fill the GPU."""
    return min(unit * max(ceil_div(tokens, unit * max(launch.free_sms // heads, 1)), 1), most)


def absorb(
    launch: Launcher, parts: Tensor, kv_b_proj: Weight, rotary: Rotary, positions: Tensor, of_token: Tensor | None,
    out: Tensor,
) -> None:
    count, heads, _ = out.shape
    tile = _tile(launch, count, heads, 16, ABSORBED_TOKENS)

    def arguments() -> tuple[Any, ...]:
        problem = _Absorption(
            *addresses(parts, kv_b_proj.scale, rotary.table, positions, of_token, out),
            parts.stride(0) * parts.itemsize, parts.stride(1) * parts.itemsize, len(parts), count, tile,
            rotary.interleaved,
        )
        return tensor_map(kv_b_proj.data, 128), tensor_map(out.view(1, count, -1), 16), problem

    source = cuda_source("absorb", FP32_PARTS=parts.dtype == torch.float32)
    launch.cuda(source, Shape((ceil_div(count, tile), heads), 1, 512, SHARED_BYTES), arguments)


def project(
    launch: Launcher, latents: Tensor, lse: Tensor | None, kv_splits: KvSplits | None, kv_b_proj: Weight, count: int,
    out: Activations,
) -> None:
    heads = latents.shape[1]
    tile = _tile(launch, count, heads, 1, PROJECTED_TOKENS)

    def arguments() -> tuple[Any, ...]:
        of_token, roomy = (None, False) if kv_splits is None else (kv_splits.of_token, kv_splits.roomy)
        problem = _Projection(
            *addresses(of_token, lse, kv_b_proj.scale, out.data, out.scale), count, tile, roomy,
            bool(out.quant and out.quant.power_of_two),
        )
        return tensor_map(kv_b_proj.data, 128), tensor_map(latents.view(len(latents), -1), 16), problem

    source = cuda_source("project", MOST_TOKENS=PROJECTED_TOKENS)
    launch.cuda(source, Shape((ceil_div(count, tile), heads), 1, 256, SHARED_BYTES), arguments)
