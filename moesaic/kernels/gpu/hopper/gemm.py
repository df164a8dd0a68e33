"""Launching `gemm.cu`."""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.hopper import int8_pairs
from moesaic.kernels.gpu.hopper.sources import clamping, cuda_source
from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Shape, addresses, tensor_map
from moesaic.kernels.gpu.permute import permute
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Activations, PartialSum, Quant, QueryRotation, Routing, RoutingEstimate, Weight

# In rows of one weight matrix.
CLUSTERED_ROWS = 768  # with fewer, a pair of blocks too often has rows for just one
CLAIMED_ROWS = 1536  # up to here an expert's tiles are so uneven that even lone blocks do better if they claim them
MEMORY_ROWS = 128  # up to here a GEMM is bound by memory, and reads its weights once
PERMUTED_ROWS = 256  # above this it pays to copy tokens into order, for TMA
GATHERED_WIDTH = 256  # unless the experts are so narrow that few tiles read each token

NARROW_OUTPUTS = 384  # of a cluster


class _Rotation(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("angles", "positions", "gains")),
        ("eps", ctypes.c_float),
        ("columns", ctypes.c_int),
    )


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("x", "x_scales", "w_scales", "out_scales", "counts", "pairs", "places")),
        *((name, ctypes.c_void_p) for name in ("handed_sums", "claims")),
        *((name, ctypes.c_int) for name in ("rows", "slots", "outputs", "row_bytes", "splits")),
        ("per_choice", ctypes.c_uint),
        *((name, ctypes.c_int) for name in ("stacked", "slot_stride", "row_stride", "group_stride")),
        *((name, ctypes.c_int) for name in ("power_of_two", "read_once")),
        ("rotation", _Rotation),
    )


def rotates(rotation: QueryRotation) -> bool:
    """A tile is two heads."""
    fits = rotation.size == 128 and rotation.heads % 2 == 0 and rotation.rotary.table.shape[1] % 16 == 0
    return fits and not rotation.rotary.interleaved


def _rotation_fields(rotation: QueryRotation | None) -> _Rotation:
    if rotation is None:
        return _Rotation()
    gains, eps = rotation.norm or (None, 0.0)
    return _Rotation(*addresses(rotation.rotary.table, rotation.positions, gains), eps, rotation.heads * rotation.size)


class Layout(NamedTuple):
    """Where the rows of a GEMM are, as `Problem` in the kernel says."""

    out: tuple[int, int]  # matrices, and the rows of each
    expected: float  # rows of one weight matrix
    counts: Tensor | None = None
    pairs: Tensor | None = None
    places: Tensor | None = None
    stacked: bool = False


class HopperGemm:
    """Its GEMMs share a workspace, so they must not run side by side."""

    def __init__(self, ops: GpuRowOps) -> None:
        self.ops, sms = ops, ops.launch.gpu.sm_count
        self._handed_sums = torch.full((sms, 128, 256), -1, dtype=torch.int32, device=ops.device)  # UNSENT

    def takes(self, weight: Weight) -> bool:
        aligned = weight.data.shape[-1] % 16 == 0 and weight.data.shape[-2] % 32 == 0
        return aligned and (weight.data.dtype == torch.bfloat16 or weight.format.block == (128, 128))

    def dense(self, x: Activations, weight: Weight, gated: bool, quant: Quant | None, splits: int = 1) -> Activations:
        steps = ceil_div(x.data.shape[1] * x.data.itemsize, 128)
        splits = ceil_div(steps, ceil_div(steps, splits))  # so that no part is empty
        return self.run(x, weight, gated, quant, Layout((splits, len(x.data)), len(x.data)))

    def experts(
        self, x: Activations, routing: Routing, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> PartialSum:
        assert routing.buckets is not None
        (counts, pairs, _), places = routing.buckets, torch.empty_like(routing.topk_ids)
        # Rounded, as are all sizes that choose a kernel, so that a warm-up meets every choice.
        layout = Layout((1, estimate.pairs + 16 * len(counts)), power_of_two(estimate.tokens) * estimate.share, counts)
        if layout.expected > PERMUTED_ROWS and down.shape[2] > GATHERED_WIDTH:
            ordered, places = permute(self.ops, x, routing, layout.out[1], 16)
            hidden = self.run(ordered, gate_up, True, down.format.input_quant, layout)
            del ordered
        else:
            hidden = self.run(x, gate_up, True, down.format.input_quant, layout._replace(pairs=pairs, places=places))
        if int8_pairs.takes(down) and not self.ops.invariant:  # whose bits must be those of the kernels for few rows
            rows, scales = int8_pairs.project(self.ops.launch, hidden, down, counts, self.ops.claims)
            return PartialSum(rows, routing.topk_weights, places, row_scales=scales)
        return PartialSum(self.run(hidden, down, False, None, layout).data, routing.topk_weights, places)

    def masked(
        self, x: Activations, counts: Tensor, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> Tensor:
        layout = Layout(
            (len(counts), x.data.shape[1]), power_of_two(estimate.tokens) * estimate.share, counts, stacked=True
        )
        hidden = self.run(x, gate_up, True, down.format.input_quant, layout)
        return self.run(hidden, down, False, None, layout).data.view(x.data.shape)

    def run(
        self, x: Activations, weight: Weight, gated: bool, quant: Quant | None, layout: Layout,
        into: Tensor | None = None, adds: bool = False, rotation: QueryRotation | None = None,
    ) -> Activations:
        (matrices, rows), outputs, launch = layout.out, weight.data.shape[-2] // (1 + gated), self.ops.launch
        fused = quant if quant is not None and quant.group == 128 else None
        out = self.ops.empty_activations(matrices * rows, outputs, fused) if into is None else Activations(into)
        pairs_up = layout.counts is None and ceil_div(rows, 128) % 2 == 0
        narrow = layout.counts is None and layout.expected <= MEMORY_ROWS and weight.scale is not None and not gated
        narrow = narrow and ceil_div(outputs, NARROW_OUTPUTS) * matrices <= launch.free_sms // 2  # in one round
        fewest = MEMORY_ROWS if weight.scale is not None else MEMORY_ROWS // 4  # BF16 tiles take twice as long
        by_map = narrow or (layout.pairs is None and not layout.stacked and layout.expected > MEMORY_ROWS)
        grouped, columns = layout.counts is not None, ceil_div(outputs * (1 + gated), 256)
        pairs_claim = grouped and by_map and layout.expected > PERMUTED_ROWS and columns % 2 == 0
        claims = pairs_claim or (grouped and fewest < layout.expected <= CLAIMED_ROWS)
        cluster = 2 if (layout.expected >= CLUSTERED_ROWS and not claims) or pairs_claim or pairs_up or narrow else 1
        clusters = launch.free_sms // cluster
        if layout.counts is None:
            width = NARROW_OUTPUTS if narrow else 256
            clusters = min(clusters, ceil_div(rows, 128 * cluster) * ceil_div(outputs * (1 + gated), width) * matrices)

        def arguments() -> tuple[Any, ...]:
            strides = (0, 0) if x.scale is None else x.scale.stride()
            tensors = x.data, x.scale, weight.scale, out.scale, layout.counts, layout.pairs, layout.places
            problem = _Problem(
                *addresses(*tensors, self._handed_sums, self.ops.claims if claims else None),
                rows if layout.pairs is None else layout.pairs.shape[1],
                1 if layout.counts is None else len(layout.counts),
                outputs, x.data.shape[-1] * x.data.itemsize, matrices if layout.counts is None else 1,
                0 if layout.places is None else ceil_div(1 << 31, layout.places.shape[1]), layout.stacked,
                *(rows * strides[0], *strides)[-3:], bool(fused and fused.power_of_two), layout.expected <= MEMORY_ROWS,
                _rotation_fields(rotation),
            )
            weights, results = weight.data.flatten(0, -2), out.data.view(matrices, rows, outputs)
            inputs = tensor_map(x.data.flatten(0, -2), 64 if narrow else 128)
            return inputs, tensor_map(weights, 64 if narrow else 128), tensor_map(results, 16, adds), problem

        source = cuda_source(
            "gemm", "gemm_tiles.cuh", FP8=weight.scale is not None, GATED=gated, QUANTIZES=fused is not None,
            X_BY_MAP=by_map, NARROW=narrow, ADDS=adds, ROUGH_SILU=fused is not None and not self.ops.invariant,
            ROTATED=rotation.rotary.table.shape[1] if rotation else 0, NORMS=bool(rotation and rotation.norm),
        )
        source = clamping(source, weight.format.swiglu_limit)
        launch.cuda(source, Shape((clusters * cluster, 1), cluster, 384, SHARED_BYTES), arguments)
        return out if fused == quant else self.ops.quantize(out.data, quant)
