"""Launching `prefill.cu`."""

import ctypes
from typing import Any

from torch import Tensor

from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, tensor_map
from moesaic.kernels.operands import PREFILL_TILE, Activations, PrefillHeads, SoftmaxState

PREFILL_SIZES = (64, 64), (128, 128), (192, 256)  # of a key without its rotary part, and of a value


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("tiles", "mask", "claims", "carried", "out", "lse", "out_scales")),
        ("scale", ctypes.c_float),
        *((name, ctypes.c_int) for name in ("tile_count", "heads", "per_key", "query_bytes", "key_bytes")),
        *((name, ctypes.c_int) for name in ("mask_stride", "power_of_two")),
    )


def takes(heads: PrefillHeads, out: Activations) -> bool:
    sizes, rotary = (heads.keys.shape[2], heads.values.shape[2]), heads.rotary_keys
    whole_groups = out.quant is None or out.quant.group == min(sizes[1], 128)
    return sizes in PREFILL_SIZES and (rotary is None or rotary.shape[1] == 64) and whole_groups


def _side_by_side(heads: Tensor, rows: int) -> Any:
    """[tokens, heads, size] as a matrix in which head h starts at column h * stride(1)."""
    tokens, count, size = heads.shape
    return tensor_map(heads.as_strided((tokens, (count - 1) * heads.stride(1) + size), (heads.stride(0), 1)), rows)


def attend(
    launch: Launcher, heads: PrefillHeads, tiles: Tensor, scale: float, state: SoftmaxState, out: Activations,
    claims: Tensor,
) -> None:
    (_, count, size), value, quant = heads.queries.shape, heads.values.shape[2], out.quant
    block = PREFILL_TILE if value <= 128 else 64  # wider values leave fewer registers for scores

    def arguments() -> tuple[Any, ...]:
        plain = _side_by_side(heads.queries, PREFILL_TILE), _side_by_side(heads.keys, block)
        rotary = plain  # never read
        if heads.rotary_queries is not None and heads.rotary_keys is not None:
            rotary = _side_by_side(heads.rotary_queries, PREFILL_TILE), tensor_map(heads.rotary_keys, block)
        problem = _Problem(
            *addresses(tiles, heads.mask, claims, state.values, out.data, state.lse, out.scale), scale, len(tiles),
            count, count // heads.keys.shape[1], 2 * heads.queries.stride(1), 2 * heads.keys.stride(1),
            0 if heads.mask is None else heads.mask.stride(0), bool(quant and quant.power_of_two),
        )
        return *plain, _side_by_side(heads.values, block), *rotary, problem

    strips = size // 64 + (heads.rotary_keys is not None)
    shares_keys = count // heads.keys.shape[1] % 2 == 0 and size == 128 and heads.rotary_keys is None
    cluster = min(1 + shares_keys, launch.free_sms)
    source = cuda_source(
        "prefill", "attention.cuh", PLAIN=size // 64, ROTARY=heads.rotary_keys is not None, VALUE=value, BLOCK=block,
        GROUP=quant.group if quant else 0, MASK=heads.mask is not None, HELD=strips if value <= 128 else 2,
        CLUSTER=cluster,
    )
    grid = min(launch.free_sms // cluster * cluster, len(tiles) * count), 1
    launch.cuda(source, Shape(grid, cluster, 384, SHARED_BYTES), arguments)
