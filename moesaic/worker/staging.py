"""Moving small arrays between host and device without waiting for the device."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from moesaic.arithmetic import round_up

ALIGNMENT = 4  # words; Triton compiles a kernel again for a pointer that is not 16-byte aligned
# From ordinary memory, the driver puts this much into the stream's own commands, and does not wait. The GPU gets
# through those some microseconds sooner than it can hand over to a copy engine and back.
INLINE_WORDS = (64 << 10) // 4


def upload(arrays: Sequence[npt.NDArray[np.generic]], device: torch.device, into: Tensor | None = None) -> list[Tensor]:
    """Copy arrays in one transfer, floats as fp32 and the rest as int32.

    With `into`, arrays of the same shapes always land at the same addresses, which is how a CUDA graph gets its input.
    """
    offsets = [0]
    for array in arrays:
        offsets.append(offsets[-1] + round_up(array.size, ALIGNMENT))
    # torch keeps a pinned block from reuse until the copies out of it are done.
    pinned = device.type == "cuda" and offsets[-1] > INLINE_WORDS
    staged = torch.empty(offsets[-1], dtype=torch.int32, pin_memory=pinned)
    words = staged.numpy()
    for array, offset in zip(arrays, offsets, strict=False):
        target = words[offset : offset + array.size]
        (target.view(np.float32) if array.dtype.kind == "f" else target)[:] = array.ravel()
    if into is None:
        placed = staged.to(device, non_blocking=True)
    else:
        placed = into[: len(staged)].copy_(staged, non_blocking=True)
    views = []
    for array, offset in zip(arrays, offsets, strict=False):
        strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
        view = placed.as_strided(array.shape, strides, placed.storage_offset() + offset)
        views.append(view.view(torch.float32) if array.dtype.kind == "f" else view)
    return views


def download(tensor: Tensor) -> Tensor:
    """Start a copy to the host. It is whole once the stream has come this far."""
    return tensor.to("cpu", non_blocking=True)
