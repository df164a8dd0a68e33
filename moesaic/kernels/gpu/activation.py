"""The gated activation, for GEMMs that do not apply it themselves. Bound by memory, or at small batches by latency."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.launcher import await_inputs, let_pass
from moesaic.kernels.gpu.pieces import folded_columns, load_parts, quant_options, store_folded, swiglu
from moesaic.kernels.gpu.rows import CHUNK, GpuRowOps
from moesaic.kernels.operands import Activations, Quant


@triton.jit(do_not_specialize=["rows"])
def _activate(
    gate_up: tensor, counts: tensor, rows: tensor, out: tensor, scales: tensor, PARTS: constexpr, WIDTH: constexpr,
    BLOCK: constexpr, GROUP: constexpr, POWER_OF_TWO: constexpr, LIMIT: constexpr, GATED: constexpr, PDL: constexpr,
) -> None:
    let_pass(PDL)
    slot, first, stride = tl.program_id(2), tl.program_id(1) * BLOCK, rows.to(tl.int64) * (2 * WIDTH)
    columns = folded_columns(first, BLOCK, GROUP)
    await_inputs(PDL)
    for place in range(tl.program_id(0), rows if counts is None else tl.load(counts + slot), tl.num_programs(0)):
        row = slot.to(tl.int64) * rows + place
        gates, inside = gate_up + row * (1 + GATED) * WIDTH + columns, columns < WIDTH
        values = load_parts(gates, inside, stride, PARTS)
        if GATED:
            values = swiglu(values, load_parts(gates + WIDTH, inside, stride, PARTS), LIMIT)
        store_folded(values, out, scales, row, first, WIDTH, GROUP, POWER_OF_TWO)


def activate(
    ops: GpuRowOps, gate_up: Tensor, quant: Quant | None, counts: Tensor | None = None, limit: float | None = None
) -> Activations:
    """silu(gate) * up, of rows or of the parts that add up to them.

    With `counts`, the rows are an equal stretch for each slot, of which so many are in use.
    """
    slots, count, width = 1 if counts is None else len(counts), gate_up.shape[-2], gate_up.shape[-1] // 2
    out, rows = ops.empty_activations(count, width, quant), count // slots
    ops.launch(
        _activate, (rows if counts is None else min(rows, 64), ceil_div(width, CHUNK), slots), gate_up, counts, rows,
        out.data, out.scale, PARTS=len(gate_up) if gate_up.ndim == 3 else 1, WIDTH=width, BLOCK=CHUNK, LIMIT=limit,
        GATED=True, **quant_options(quant), leaves_room=gate_up.ndim == 3,
    )
    return out


def quantize_in_use(ops: GpuRowOps, values: Tensor, quant: Quant | None, counts: Tensor) -> Activations:
    """For rows that are laid out as in `activate` with `counts`."""
    if quant is None:
        return Activations(values)
    count, width = values.shape
    out = ops.empty_activations(count, width, quant)
    ops.launch(
        _activate, (min(count // len(counts), 16), ceil_div(width, CHUNK), len(counts)), values, counts,
        count // len(counts), out.data, out.scale, PARTS=1, WIDTH=width, BLOCK=CHUNK, LIMIT=None, GATED=False,
        **quant_options(quant),
    )
    return out
