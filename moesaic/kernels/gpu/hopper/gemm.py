"""The GEMM for many rows: dense or grouped, plain or gated, in block-scaled FP8 or BF16.

Persistent programs take tiles of 128 rows by 256 weight rows. One warp feeds a ring of buffers by TMA, and two warp
groups take 64 rows each. They drift apart, so one applies scales or writes its tile while the other has the tensor
cores. A gated tile holds 128 gate rows and their up rows, which makes one quantisation group of the output.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from moesaic.kernels.gpu.hopper.pieces import (
    REGISTERS,
    accumulator_layout,
    await_turn,
    barriers,
    buffers,
    copy_in,
    copy_out,
    end_turn,
    sync_warps,
    tiled,
)
from moesaic.kernels.gpu.launcher import await_inputs, ceil_div
from moesaic.kernels.gpu.pieces import fp8_scale, silu
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Quant, Rows, Weight

STAGES = constexpr(4)
BAND = constexpr(16)  # row tiles that pass over the weights together, so that both operands stay in L2


@gluon.jit
def _locate(index: tensor, shape: tensor, row_slots: tensor, GATED: constexpr) -> tuple[tensor, tensor, tensor, tensor]:
    """A tile's first row, its slot, and the first weight rows of its two halves."""
    row_tiles, column_tiles, outputs, _ = shape
    band, within = index // (BAND * column_tiles) * BAND, index % (BAND * column_tiles)
    height = gl.minimum(row_tiles - band, BAND)
    row, first = (band + within % height) * 128, within // height * (128 if GATED else 256)
    slot = 0 if row_slots is None else gl.load(row_slots + row)
    return row, slot, first, first + (outputs if GATED else 128)


@gluon.jit
def _feed(x: tensor, w: tensor, ring: tensor, shape: tensor, row_slots: tensor, GATED: constexpr) -> None:
    x_buffers, w_buffers, filled, emptied = ring
    row_tiles, column_tiles, outputs, steps = shape
    DEPTH: constexpr = x.block_shape[1]
    turn = 0
    for index in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        row, slot, first, second = _locate(index, shape, row_slots, GATED)
        base = slot * outputs * (2 if GATED else 1)
        for step in range(steps):
            await_turn(emptied, turn - STAGES)
            stage = turn % STAGES
            barrier = filled.index(stage)
            mbarrier.expect(barrier, 3 * 128 * 128)
            copy_in(x, [row, step * DEPTH], barrier, x_buffers.index(2 * stage))
            copy_in(w, [base + first, step * DEPTH], barrier, w_buffers.index(2 * stage))
            copy_in(x, [row + 64, step * DEPTH], barrier, x_buffers.index(2 * stage + 1))
            copy_in(w, [base + second, step * DEPTH], barrier, w_buffers.index(2 * stage + 1))
            turn += 1


@gluon.jit
def _multiply_bf16(ring: tensor, turn: tensor, steps: tensor, HALF: constexpr) -> tuple[tensor, tensor]:
    x_buffers, w_buffers, filled, emptied = ring
    # Two neighbouring buffers are one operand of 256 rows.
    wide = w_buffers._reinterpret(gl.bfloat16, [STAGES, 256, 64], w_buffers.layout)
    total = gl.zeros([64, 256], gl.float32, accumulator_layout(256, 16))
    for step in range(steps):
        await_turn(filled, turn + step)
        stage = (turn + step) % STAGES
        pending = warpgroup_mma(x_buffers.index(2 * stage + HALF), wide.index(stage).permute((1, 0)), total, is_async=True)
        total = warpgroup_mma_wait(1, deps=(pending,))
        sync_warps()
        mbarrier.arrive(emptied.index((stage + STAGES - 1) % STAGES), pred=step > 0)
    total = warpgroup_mma_wait(0, deps=(total,))
    end_turn(emptied, turn + steps - 1)
    return gl.split(gl.permute(gl.reshape(total, [64, 2, 128]), (0, 2, 1)))


@gluon.jit
def _multiply_fp8(
    ring: tensor, turn: tensor, steps: tensor, x_scales: tensor, first_scales: tensor, second_scales: tensor,
    HALF: constexpr,
) -> tuple[tensor, tensor]:
    x_buffers, w_buffers, filled, emptied = ring
    zeros = gl.zeros([64, 128], gl.float32, accumulator_layout(128, 8))
    first, second, block = zeros, zeros, zeros
    x_scale, first_scale, second_scale = gl.load(x_scales), gl.load(first_scales), gl.load(second_scales)
    for step in range(steps):
        await_turn(filled, turn + step)
        stage = (turn + step) % STAGES
        x = x_buffers.index(2 * stage + HALF)
        pending = warpgroup_mma(x, w_buffers.index(2 * stage).permute((1, 0)), block, use_acc=False, is_async=True)
        first_factor, second_factor = x_scale * first_scale, x_scale * second_scale
        ahead = gl.minimum(step + 1, steps - 1)
        x_scale, first_scale, second_scale = gl.load(x_scales + ahead), gl.load(first_scales + ahead), gl.load(second_scales + ahead)
        block = warpgroup_mma_wait(0, deps=(pending,))
        # A wait with nothing pending. It keeps the compiler from putting this sum off, which would spill registers.
        first, block = warpgroup_mma_wait(0, deps=(first + block * first_factor[:, None], block))
        pending = warpgroup_mma(x, w_buffers.index(2 * stage + 1).permute((1, 0)), block, use_acc=False, is_async=True)
        block = warpgroup_mma_wait(0, deps=(pending,))
        end_turn(emptied, turn + step)
        second, block = warpgroup_mma_wait(0, deps=(second + block * second_factor[:, None], block))
    return first, second


@gluon.jit
def _write(values: tensor, out: tensor, buffer: tensor, row: tensor, column: tensor) -> None:
    values = values.to(out.dtype)
    tma.store_wait(0)
    sync_warps()
    buffer.store(values)
    fence_async_shared()
    sync_warps()
    copy_out(out, [row, column], buffer)


@gluon.jit
def _work(
    ring: tensor, shape: tensor, row_slots: tensor, scales: tensor, rows: tensor, out: tensor, out_buffers: tensor,
    HALF: constexpr, GATED: constexpr, POWER_OF_TWO: constexpr,
) -> None:
    row_tiles, column_tiles, outputs, steps = shape
    x_scales, w_scales, out_scales = scales
    buffer, turn = out_buffers.index(HALF), 0
    for index in range(gl.program_id(0), row_tiles * column_tiles, gl.num_programs(0)):
        row, slot, first, second = _locate(index, shape, row_slots, GATED)
        row += 64 * HALF
        if w_scales is None:
            left, right = _multiply_bf16(ring, turn, steps, HALF)
        else:
            own_rows = row + gl.arange(0, 64, gl.SliceLayout(1, accumulator_layout(128, 8)))
            blocks = gl.cdiv(outputs * (2 if GATED else 1), 128)
            left, right = _multiply_fp8(
                ring, turn, steps, x_scales + gl.minimum(own_rows, rows - 1) * steps,
                w_scales + (slot * blocks + first // 128) * steps,
                w_scales + (slot * blocks + gl.minimum(second // 128, blocks - 1)) * steps, HALF,
            )
        turn += steps
        if GATED:
            left = silu(left) * right
            if out_scales is not None:
                scale = fp8_scale(gl.max(gl.abs(left), 1), POWER_OF_TWO)
                gl.store(out_scales + own_rows * column_tiles + first // 128, scale, own_rows < rows)
                left *= (1.0 / scale)[:, None]
        _write(left, out, buffer, row, first)
        if not GATED:
            _write(right, out, buffer, row, second)
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "outputs", "steps"])
def _gemm(
    x: tensor, x_scales: tensor, w: tensor, w_scales: tensor, out: tensor, out_scales: tensor, row_slots: tensor,
    used_tiles: tensor, rows: tensor, outputs: tensor, steps: tensor, GATED: constexpr, POWER_OF_TWO: constexpr,
    CHAINED: constexpr,
) -> None:
    ring = buffers(x, 2 * STAGES), buffers(w, 2 * STAGES), barriers(STAGES, 1), barriers(STAGES, 2)
    out_buffers = buffers(out, 2)
    fence_async_shared()
    await_inputs(CHAINED)
    row_tiles = gl.cdiv(rows, 128) if used_tiles is None else gl.load(used_tiles)
    shape = row_tiles, gl.cdiv(outputs, 128 if GATED else 256), outputs, steps
    gl.warp_specialize(
        [
            (_work, (ring, shape, row_slots, (x_scales, w_scales, out_scales), rows, out, out_buffers, 0, GATED, POWER_OF_TWO)),
            (_work, (ring, shape, row_slots, (x_scales, w_scales, out_scales), rows, out, out_buffers, 1, GATED, POWER_OF_TWO)),
            (_feed, (x, w, ring, shape, row_slots, GATED)),
        ],
        [4, 1],
        [232, 40],
    )


@dataclass(frozen=True)
class HopperGemm:
    ops: GpuRowOps
    name: str = "triton"

    def takes(self, weight: Weight) -> bool:
        aligned = weight.data.shape[-1] % 16 == 0 and weight.data.shape[-2] % 32 == 0
        return aligned and (weight.data.dtype == torch.bfloat16 or weight.block == (128, 128))

    def __call__(
        self, x: Rows, weight: Weight, gated: bool, quant: Quant | None, layout: tuple[Tensor, Tensor] | None = None
    ) -> Rows:
        launch, (rows, depth) = self.ops.launch, x.data.shape
        outputs, step = weight.data.shape[-2] // (1 + gated), 128 // x.data.itemsize
        fused = quant if quant is not None and quant.group == 128 and weight.scale is not None else None
        out = self.ops.empty_rows(rows, outputs, fused)
        tiles = ceil_div(rows, 128) * ceil_div(outputs, 128 if gated else 256)
        launch(
            _gemm, (min(tiles, launch.card.cores),), tiled(x.data, 64, step), x.scale,
            tiled(weight.data.view(-1, depth), 128, step), weight.scale, tiled(out.data, 64, 128), out.scale,
            *(layout or (None, None)), rows, outputs, ceil_div(depth, step), GATED=gated,
            POWER_OF_TWO=bool(fused and fused.power_of_two), num_warps=4, maxnreg=REGISTERS,
        )
        return out if fused == quant else self.ops.quantize(out.data, quant)
