"""Launching `absorb.cu`, `project.cu` and `project_few.cu`."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.hopper.paged import NARROW_HEADS
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, tensor_map
from moesaic.kernels.operands import Activations, KvSplits, Rotary, Weight

ABSORBED_TOKENS, PROJECTED_TOKENS, FEW_TOKENS = 128, 256, 4  # the most for one block
FEW_BYTES = 7 << 10  # the shared memory of `project_few.cu`
MERGING_TEAMS, SPLITS_OF_A_TEAM = 4, 20  # past these, its loads follow each other for too long
_SIZES = "tokens", "tile", "heads", "head_rows", "value"


class _Absorption(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("parts", "scales", "angles", "positions", "of_token", "out")),
        ("part_bytes", ctypes.c_longlong),
        *((name, ctypes.c_int) for name in ("token_bytes", "part_count", "tokens", "tile", "interleaved")),
    )


class _Projection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("of_token", "lse", "scales", "out", "out_scales")),
        *((name, ctypes.c_int) for name in (*_SIZES, "roomy", "power_of_two")),
    )


class _FewProjection(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("of_token", "latents", "weights", "lse", "scales", "out", "out_scales")),
        *((name, ctypes.c_int) for name in (*_SIZES, "power_of_two")),
    )


def absorbs(kv_b_proj: Weight, heads: int, plain: int) -> bool:
    return (
        kv_b_proj.scale is not None
        and kv_b_proj.format.block == (128, 128)
        and kv_b_proj.data.shape == (256 * heads, 512)
        and plain == 128
    )


def _fits(kv_b_proj: Weight, heads: int, out: Activations) -> bool:
    """What both projections need."""
    (rows, rank), fp8 = kv_b_proj.data.shape, kv_b_proj.scale is not None
    return (
        rank == 512
        and rows % (16 * heads) == out.data.shape[1] % (128 * heads) == 0
        and (not fp8 or kv_b_proj.format.block == (128, 128))
        and (out.quant is None or (fp8 and out.quant.group == 128))
    )


def projects(kv_b_proj: Weight, heads: int, out: Activations) -> bool:
    return kv_b_proj.scale is not None and _fits(kv_b_proj, heads, out)


def projects_few(launch: Launcher, kv_b_proj: Weight, heads: int, count: int, out: Activations) -> bool:
    """A choice may change only above a power of two, or the warm-up misses a kernel."""
    count, parts = power_of_two(count), _parts(kv_b_proj, out)
    tile = ceil_div(count, max(launch.gpu.sm_count // parts, 1))
    return (
        heads <= NARROW_HEADS
        and tile <= FEW_TOKENS
        and (tile == 1 or launch.gpu.sm_count <= SPLITS_OF_A_TEAM * count * (MERGING_TEAMS // tile))
        and _fits(kv_b_proj, heads, out)
    )


def _parts(kv_b_proj: Weight, out: Activations) -> int:
    """The blocks that share a token's outputs. Each has 64 KiB of the weight."""
    return ceil_div(out.data.shape[1] * kv_b_proj.data.itemsize, 128)


def _head_sizes(latents: Tensor, kv_b_proj: Weight, out: Activations) -> tuple[int, int, int]:
    heads = latents.shape[1]
    return heads, len(kv_b_proj.data) // heads, out.data.shape[1] // heads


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
    parts = _parts(kv_b_proj, out)
    tile = _tile(launch, count, parts, 1, PROJECTED_TOKENS)

    def arguments() -> tuple[Any, ...]:
        of_token, roomy = (None, False) if kv_splits is None else (kv_splits.of_token, kv_splits.roomy)
        problem = _Projection(
            *addresses(of_token, lse, kv_b_proj.scale, out.data, out.scale), count, tile,
            *_head_sizes(latents, kv_b_proj, out), roomy, bool(out.quant and out.quant.power_of_two),
        )
        return tensor_map(kv_b_proj.data, 128), tensor_map(latents.view(len(latents), -1), 16), problem

    source = cuda_source("project", MOST_TOKENS=PROJECTED_TOKENS)
    launch.cuda(source, Shape((ceil_div(count, tile), parts), 1, 256, SHARED_BYTES), arguments)


def project_few(
    launch: Launcher, latents: Tensor, lse: Tensor, kv_splits: KvSplits, kv_b_proj: Weight, count: int, out: Activations
) -> None:
    parts = _parts(kv_b_proj, out)
    tile = _tile(launch, count, parts, 1, FEW_TOKENS)

    def arguments() -> tuple[Any, ...]:
        places = addresses(kv_splits.of_token, latents, kv_b_proj.data, lse, kv_b_proj.scale, out.data, out.scale)
        sizes = count, tile, *_head_sizes(latents, kv_b_proj, out)
        return (_FewProjection(*places, *sizes, bool(out.quant and out.quant.power_of_two)),)

    fp8 = kv_b_proj.scale is not None
    source = cuda_source("project_few", "attention.cuh", leaves_room=True, FP8=fp8, ASKED_BYTES=FEW_BYTES)
    launch.cuda(source, Shape((ceil_div(count, tile), parts), 1, 256, FEW_BYTES), arguments)
