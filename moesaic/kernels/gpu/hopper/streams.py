"""Launching `write_streams.cu` and `read_streams.cu`."""

import ctypes

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.sources import QUANT_GROUPS, cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import Shape, addresses
from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant
from moesaic.kernels.reference.streams import Mixer

WRITER_BYTES = 29 << 10  # of shared memory


class _Writing(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("rows", "weights", "places", "plus", "streams", "gates", "mixer")),
        ("sums", ctypes.c_void_p),
        *((name, ctypes.c_int) for name in ("tokens", "width", "plus_stride", "gate_count")),
    )


class _Reading(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("streams", "gains", "sums", "bias", "scales", "gates", "plain", "out")),
        ("out_scales", ctypes.c_void_p),
        *((name, ctypes.c_float) for name in ("eps", "norm_eps")),
        ("power_of_two", ctypes.c_int),
    )


def takes(streams: Tensor, norm: Norm, quant: Quant | None) -> bool:
    (_, each, width), whole_groups = streams.shape, quant is None or quant.group in QUANT_GROUPS
    return each == 4 and width % 512 == 0 and width <= 8192 and norm.weight.dtype == streams.dtype and whole_groups


def mix(
    launch: Launcher, streams: Tensor, update: PartialSum | None, gates: Tensor | None, mixer: Mixer, norm: Norm,
    plain: Tensor, out: Activations, following: Tensor | None,
) -> None:
    (count, _, width), quant = streams.shape, out.quant
    sums = streams.new_empty(count, width // 128, 32, dtype=torch.float32)
    rows, weights, places, plus, _ = update or (None,) * 5

    def writing() -> tuple[_Writing]:
        tensors = rows, weights, places, plus, streams, gates, mixer.weight, sums
        return (_Writing(*addresses(*tensors), count, width, 0 if plus is None else plus.stride(0), len(mixer.bias)),)

    def reading() -> tuple[_Reading]:
        tensors = streams, norm.weight, sums, mixer.bias, mixer.scales, following, plain, out.data, out.scale
        return (_Reading(*addresses(*tensors), mixer.eps, norm.eps, bool(quant and quant.power_of_two)),)

    source = cuda_source(
        "write_streams", TERMS=0 if update is None else update.terms, WEIGHTED=weights is not None,
        IN_FP32=rows is not None and rows.dtype == torch.float32, ASKED_BYTES=WRITER_BYTES,
    )
    workers = min(ceil_div(count, 16), max(2 * launch.free_sms * 128 // width, 1))
    launch.cuda(source, Shape((workers, width // 128), 1, 256, WRITER_BYTES), writing)
    source = cuda_source("read_streams", WIDTH=width, ROUNDS=mixer.sinkhorn_rounds, GROUP=quant.group if quant else 0)
    launch.cuda(source, Shape((count, 1), 1, width // 16 + 32, width // 128), reading)
