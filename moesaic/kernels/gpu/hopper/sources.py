"""The kernels in CUDA C++, each with what all of them share."""

import functools
from pathlib import Path

from moesaic.kernels.gpu.nvrtc import SHARED_BYTES, Source
from moesaic.kernels.operands import FP8_MAX, SMALLEST_AMAX

QUANT_GROUPS = (32, 64, 128, 256)  # that `store_eight` takes
_CONSTANTS = ("FP8_MAX", f"{FP8_MAX}f"), ("SMALLEST_AMAX", f"{SMALLEST_AMAX}f"), ("SHARED_BYTES", SHARED_BYTES)


@functools.cache
def cuda_source(name: str, *headers: str, leaves_room: bool = False, **macros: int) -> Source:
    files = (str(Path(__file__).with_name(each)) for each in ("instructions.cuh", "wgmma.cuh", *headers, f"{name}.cu"))
    given = ((macro, int(value)) for macro, value in macros.items())
    return Source(name, tuple(files), (*given, *_CONSTANTS), leaves_room)


def clamping(source: Source, limit: float | None) -> Source:
    """For a gated GEMM; see `WeightFormat.swiglu_limit`."""
    return source if limit is None else source._replace(macros=(*source.macros, ("SWIGLU_LIMIT", f"{float(limit)}f")))
