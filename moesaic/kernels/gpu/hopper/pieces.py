"""What the Hopper kernels share."""

import functools

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

# Triton 3.7 renamed these.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
copy_in = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
copy_out = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global

REGISTERS = 168  # of each thread at launch: three warp groups share the 65,536, and then trade them


@functools.cache
def _swizzled(bits: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=2)


def tiled(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For the copy engine, which reads zeros past the edges and writes nothing there."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns], _swizzled(8 * matrix.itemsize))


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits])


@gluon.jit
def buffers(tiles: tensor, COUNT: constexpr) -> tensor:
    return gl.allocate_shared_memory(tiles.dtype, [COUNT, tiles.block_shape[0], tiles.block_shape[1]], tiles.layout)


@gluon.jit
def barriers(COUNT: constexpr, ARRIVALS: constexpr) -> tensor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def await_turn(ring: tensor, turn: tensor) -> None:
    """Wait for the `turn`-th use of a ring of barriers. The turns of the lap before the first have always passed."""
    mbarrier.wait(ring.index((turn + ring.shape[0]) % ring.shape[0]), ((turn + ring.shape[0]) // ring.shape[0] + 1) & 1)


@gluon.jit
def end_turn(ring: tensor, turn: tensor) -> None:
    """One thread arrives for its warp group, so the others must have come this far."""
    sync_warps()
    mbarrier.arrive(ring.index(turn % ring.shape[0]))
