"""Launching `sort_pairs.cu`."""

import ctypes

from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.hopper.sources import cuda_source
from moesaic.kernels.gpu.launcher import Launcher
from moesaic.kernels.gpu.nvrtc import Shape, addresses
from moesaic.kernels.operands import Buckets

THREADS = 1024
FEW_TOKENS = 2048  # up to here the router's own atomics take less time than a further launch


class _Problem(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("slots", *Buckets._fields)),
        *((name, ctypes.c_int) for name in ("tokens", "choices", "slot_count")),
    )


def takes(tokens: int, slots: int) -> bool:
    return tokens > FEW_TOKENS and slots <= THREADS


def sort(launch: Launcher, slots: Tensor, buckets: Buckets) -> None:
    launch.cuda(
        cuda_source("sort_pairs"), Shape((ceil_div(slots.numel(), THREADS), 1), 1, THREADS, 4 * THREADS),
        lambda: (_Problem(*addresses(slots, *buckets), *slots.shape, len(buckets.counts)),),
    )
