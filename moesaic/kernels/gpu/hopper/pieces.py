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
def _swizzled(bits: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=bits, rank=rank)


def tiled(matrices: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """A matrix, or a stack of them, for TMA, which reads zeros past the edges and writes nothing there."""
    block = [1, rows, columns][-matrices.ndim :]
    return TensorDescriptor.from_tensor(matrices, block, _swizzled(8 * matrices.itemsize, matrices.ndim))


@gluon.constexpr_function
def buffer_layout(dtype: gl.dtype) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=dtype.primitive_bitwidth, rank=2)


@gluon.constexpr_function
def accumulator_layout(columns: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, columns, 256 // bits])


@gluon.jit
def buffers(tiles: tensor, COUNT: constexpr) -> tensor:
    RANK: constexpr = len(tiles.block_shape)
    shape: constexpr = [COUNT, tiles.block_shape[RANK - 2], tiles.block_shape[RANK - 1]]
    return gl.allocate_shared_memory(tiles.dtype, shape, buffer_layout(tiles.dtype))


@gluon.jit
def stacked(buffer: tensor, tiles: tensor) -> tensor:
    """A buffer as TMA sees it when it copies from or to a stack of matrices."""
    return buffer._reinterpret(tiles.dtype, tiles.block_shape, tiles.layout)


@gluon.jit
def plain_buffers(COUNT: constexpr, SIZE: constexpr) -> tensor:
    return gl.allocate_shared_memory(gl.float32, [COUNT, SIZE], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def barriers(COUNT: constexpr, ARRIVALS: constexpr) -> tensor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def stage_of(turn: tensor, STAGES: constexpr) -> tensor:
    # Unsigned division is the cheaper.
    return (gl.to_tensor(turn + STAGES).to(gl.uint32) % STAGES).to(gl.int32)


@gluon.jit
def await_turn(ring: tensor, turn: tensor) -> None:
    """Wait for the `turn`-th use of a ring of barriers. The turns of the lap before the first have always passed."""
    lap = (gl.to_tensor(turn + 2 * ring.shape[0]).to(gl.uint32) // ring.shape[0]).to(gl.int32)
    mbarrier.wait(ring.index(stage_of(turn, ring.shape[0])), lap & 1)


@gluon.jit
def end_turn(ring: tensor, turn: tensor, happened: tensor = True) -> None:
    """One thread arrives for its warp group, so the others must have come this far."""
    sync_warps()
    mbarrier.arrive(ring.index(stage_of(turn, ring.shape[0])), pred=happened)
