"""The GEMM for many rows: dense or grouped, plain or gated, in block-scaled FP8 or BF16.

Persistent programs take tiles of 128 rows by 256 weight rows. One warp feeds a ring of buffers with operands and
scales, and two warp groups take 64 rows each. They drift apart, so one applies scales or writes its tile while the
other has the tensor cores. A gated tile holds 128 gate rows and their up rows, which makes one quantisation group of
the output.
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
    plain_buffers,
    stacked,
    stage_of,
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
def _own_tiles(shape: tensor) -> tuple[tensor, tensor, tensor]:
    """Only as many programs work as keep every round full: a last round with a few could not use the memory's speed."""
    tiles = shape[0] * shape[1] * shape[2]
    programs = gl.cdiv(gl.maximum(tiles, 1), gl.cdiv(gl.maximum(tiles, 1), gl.num_programs(0)))
    return gl.program_id(0), gl.where(gl.program_id(0) < programs, tiles, 0), programs


@gluon.jit
def _locate(
    index: tensor, shape: tensor, GATED: constexpr
) -> tuple[tensor, tensor, tensor, tensor, tensor, tensor]:
    """A tile's first row, the first weight rows of its two halves, its part of the depth, and that part's steps."""
    row_tiles, column_tiles, splits, outputs, steps = shape
    index, part, share = index // splits, index % splits, gl.cdiv(steps, splits)
    band, within = index // (BAND * column_tiles) * BAND, index % (BAND * column_tiles)
    height = gl.minimum(row_tiles - band, BAND)
    row, first = (band + within % height) * 128, within // height * (128 if GATED else 256)
    return row, first, first + (outputs if GATED else 128), part, part * share, gl.minimum(share, steps - part * share)


@gluon.jit
def _feed(
    x: tensor, w: tensor, x_scales: tensor, w_scales: tensor, ring: tensor, shape: tensor, row_slots: tensor,
    rows: tensor, GATED: constexpr,
) -> None:
    x_buffers, w_buffers, x_factors, w_factors, filled, emptied = ring
    outputs, groups = shape[3], shape[4]
    DEPTH: constexpr = x.block_shape[1]
    LANES: constexpr = gl.BlockedLayout([1], [32], [1], [0])
    height, turn = outputs * (2 if GATED else 1), 0
    start, stop, stride = _own_tiles(shape)
    for index in range(start, stop, stride):
        row, first, second, _, first_step, steps = _locate(index, shape, GATED)
        slot = 0 if row_slots is None else gl.load(row_slots + row)
        if w_scales is not None:
            x_places = gl.minimum(row + gl.arange(0, 128, LANES), rows - 1) * groups
            blocks = gl.minimum(gl.where(gl.arange(0, 2, LANES) == 0, first, second), height - 1) // 128
            w_places = (slot * gl.cdiv(height, 128) + blocks) * groups
        for step in range(first_step, first_step + steps):
            if w_scales is not None:
                x_scale, w_scale = gl.load(x_scales + step + x_places), gl.load(w_scales + step + w_places)
            await_turn(emptied, turn - STAGES)
            stage = stage_of(turn, STAGES)
            barrier = filled.index(stage)
            mbarrier.expect(barrier, 3 * 128 * 128)
            copy_in(x, [row, step * DEPTH], barrier, x_buffers.index(2 * stage))
            copy_in(w, [slot * height + first, step * DEPTH], barrier, w_buffers.index(2 * stage))
            copy_in(x, [row + 64, step * DEPTH], barrier, x_buffers.index(2 * stage + 1))
            copy_in(w, [slot * height + second, step * DEPTH], barrier, w_buffers.index(2 * stage + 1))
            if w_scales is not None:
                x_factors._reinterpret(gl.float32, [STAGES, 128], x_factors.layout).index(stage).store(x_scale)
                w_factors._reinterpret(gl.float32, [STAGES, 2], w_factors.layout).index(stage).store(w_scale)
                end_turn(filled, turn)
            turn += 1


@gluon.jit
def _multiply_bf16(ring: tensor, first_turn: tensor, end: tensor, HALF: constexpr) -> tuple[tensor, tensor]:
    x_buffers, w_buffers, _x, _w, filled, emptied = ring
    # Two neighbouring buffers are one operand of 256 rows.
    wide = w_buffers._reinterpret(gl.bfloat16, [STAGES, 256, 64], w_buffers.layout)
    total = gl.zeros([64, 256], gl.float32, accumulator_layout(256, 16))
    for turn in range(first_turn, end):
        await_turn(filled, turn)
        stage = stage_of(turn, STAGES)
        pending = warpgroup_mma(
            x_buffers.index(2 * stage + HALF), wide.index(stage).permute((1, 0)), total, is_async=True
        )
        total = warpgroup_mma_wait(1, deps=(pending,))
        end_turn(emptied, turn - 1, turn > first_turn)
    total = warpgroup_mma_wait(0, deps=(total,))
    end_turn(emptied, end - 1)
    return gl.split(gl.permute(gl.reshape(total, [64, 2, 128]), (0, 2, 1)))


@gluon.jit
def _multiply_fp8(
    ring: tensor, first_turn: tensor, end: tensor, HALF: constexpr
) -> tuple[tensor, tensor]:
    x_buffers, w_buffers, x_factors, w_factors, filled, emptied = ring
    ROWS: constexpr = gl.SliceLayout(1, accumulator_layout(128, 8))
    zeros = gl.zeros([64, 128], gl.float32, accumulator_layout(128, 8))
    first, second, block = zeros, zeros, zeros
    await_turn(filled, first_turn)
    # All bookkeeping is done while a product runs, so that only the scaling stands between one product and the next.
    for turn in range(first_turn, end):
        stage = 2 * stage_of(turn, STAGES)
        x = x_buffers.index(stage + HALF)
        pending = warpgroup_mma(x, w_buffers.index(stage).permute((1, 0)), block, use_acc=False, is_async=True)
        end_turn(emptied, turn - 1, turn > first_turn)
        x_scale = x_factors.index(stage + HALF).load(ROWS)
        first_factor = x_scale * w_factors.index(stage).load(ROWS)
        second_factor = x_scale * w_factors.index(stage + 1).load(ROWS)
        block = warpgroup_mma_wait(0, deps=(pending,))
        # A wait with nothing pending. It keeps the compiler from putting this sum off, which would spill registers.
        first, block = warpgroup_mma_wait(0, deps=(first + block * first_factor[:, None], block))
        pending = warpgroup_mma(x, w_buffers.index(stage + 1).permute((1, 0)), block, use_acc=False, is_async=True)
        await_turn(filled, gl.minimum(turn + 1, end - 1))
        block = warpgroup_mma_wait(0, deps=(pending,))
        second, block = warpgroup_mma_wait(0, deps=(second + block * second_factor[:, None], block))
    end_turn(emptied, end - 1)
    return first, second


@gluon.jit
def _write(values: tensor, out: tensor, buffer: tensor, part: tensor, row: tensor, column: tensor) -> None:
    values = values.to(out.dtype)
    tma.store_wait(0)
    sync_warps()
    buffer.store(values)
    fence_async_shared()
    sync_warps()
    copy_out(out, [part, row, column], stacked(buffer, out))


@gluon.jit
def _work(
    ring: tensor, shape: tensor, row_slots: tensor, rows: tensor, out: tensor, out_scales: tensor, out_buffers: tensor,
    HALF: constexpr, GATED: constexpr, POWER_OF_TWO: constexpr,
) -> None:
    buffer, column_tiles, turn = out_buffers.index(HALF), shape[1], 0
    start, stop, stride = _own_tiles(shape)
    for index in range(start, stop, stride):
        row, first, second, part, _, steps = _locate(index, shape, GATED)
        row += 64 * HALF
        occupied = row < rows if row_slots is None else gl.load(row_slots + row) >= 0
        if occupied:
            if ring[0].dtype == gl.bfloat16:
                left, right = _multiply_bf16(ring, turn, turn + steps, HALF)
            else:
                left, right = _multiply_fp8(ring, turn, turn + steps, HALF)
            if GATED:
                left = silu(left) * right
                if out_scales is not None:
                    own_rows = row + gl.arange(0, 64, gl.SliceLayout(1, left.type.layout))
                    scale = fp8_scale(gl.max(gl.abs(left), 1), POWER_OF_TWO)
                    gl.store(out_scales + own_rows * column_tiles + first // 128, scale, own_rows < rows)
                    left *= (1.0 / scale)[:, None]
            _write(left, out, buffer, part, row, first)
            if not GATED:
                _write(right, out, buffer, part, row, second)
        else:
            for idle_turn in range(turn, turn + steps):
                await_turn(ring[4], idle_turn)
                end_turn(ring[5], idle_turn)
        turn += steps
    tma.store_wait(0)


@gluon.jit(do_not_specialize=["rows", "outputs", "steps", "splits"])
def _gemm(
    x: tensor, x_scales: tensor, w: tensor, w_scales: tensor, out: tensor, out_scales: tensor, row_slots: tensor,
    used_tiles: tensor, rows: tensor, outputs: tensor, steps: tensor, splits: tensor, GATED: constexpr,
    POWER_OF_TWO: constexpr, CHAINED: constexpr,
) -> None:
    ring = (
        buffers(x, 2 * STAGES), buffers(w, 2 * STAGES), plain_buffers(2 * STAGES, 64), plain_buffers(2 * STAGES, 1),
        barriers(STAGES, 1 if w_scales is None else 2), barriers(STAGES, 2),
    )
    out_buffers = buffers(out, 2)
    fence_async_shared()
    await_inputs(CHAINED)
    row_tiles = gl.cdiv(rows, 128) if used_tiles is None else gl.load(used_tiles)
    shape = row_tiles, gl.cdiv(outputs, 128 if GATED else 256), splits, outputs, steps
    gl.warp_specialize(
        [
            (_work, (ring, shape, row_slots, rows, out, out_scales, out_buffers, 0, GATED, POWER_OF_TWO)),
            (_work, (ring, shape, row_slots, rows, out, out_scales, out_buffers, 1, GATED, POWER_OF_TWO)),
            (_feed, (x, w, x_scales, w_scales, ring, shape, row_slots, rows, GATED)),
        ],
        [4, 1],
        [224, 56],
    )


@dataclass(frozen=True)
class HopperGemm:
    ops: GpuRowOps
    name: str = "triton"

    def takes(self, weight: Weight) -> bool:
        aligned = weight.data.shape[-1] % 16 == 0 and weight.data.shape[-2] % 32 == 0
        return aligned and (weight.data.dtype == torch.bfloat16 or weight.block == (128, 128))

    def __call__(
        self, x: Rows, weight: Weight, gated: bool, quant: Quant | None, layout: tuple[Tensor, Tensor] | None = None,
        splits: int = 1,
    ) -> Rows:
        launch, (rows, depth) = self.ops.launch, x.data.shape
        outputs, step = weight.data.shape[-2] // (1 + gated), 128 // x.data.itemsize
        steps = ceil_div(depth, step)
        splits = ceil_div(steps, ceil_div(steps, splits))  # so that no part is empty
        fused = quant if quant is not None and quant.group == 128 and weight.scale is not None else None
        out = self.ops.empty_rows(splits * rows, outputs, fused)
        tiles = ceil_div(rows, 128) * ceil_div(outputs, 128 if gated else 256) * splits
        launch(
            _gemm, (min(tiles, launch.free_cores),), tiled(x.data, 64, step), x.scale,
            tiled(weight.data.view(-1, depth), 128, step), weight.scale,
            tiled(out.data.view(splits, rows, -1), 64, 128), out.scale, *(layout or (None, None)), rows, outputs, steps,
            splits, GATED=gated, POWER_OF_TWO=bool(fused and fused.power_of_two), num_warps=4, maxnreg=REGISTERS,
        )
        return out if fused == quant else self.ops.quantize(out.data, quant)
