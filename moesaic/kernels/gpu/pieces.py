"""Device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from moesaic.kernels import operands
from moesaic.kernels.operands import Quant

FP8_MAX = constexpr(operands.FP8_MAX)
SMALLEST_AMAX = constexpr(operands.SMALLEST_AMAX)
LOWEST_KEY = constexpr(-(2**31))
SPAN_ROW, SPAN_BEGIN, SPAN_END = map(constexpr, (operands.SPAN_ROW, operands.SPAN_BEGIN, operands.SPAN_END))
# The columns of a `QueryTile` and of a `ContextBlock`, after the first of each.
TILE_QUERIES, TILE_LEAD, TILE_FIRST_KEY, TILE_KEYS, TILE_RESUMES, TILE_ENDS, TILE_KEY_POSITION = (
    constexpr(operands.QueryTile._fields.index(name))
    for name in ("queries", "lead", "first_key", "keys", "resumes", "ends", "key_position")
)
BLOCK_POSITION, BLOCK_TOKENS = (constexpr(operands.ContextBlock._fields.index(name)) for name in ("position", "tokens"))
LOG2_E = 1.4426950408889634


def quant_options(quant: Quant | None) -> dict[str, int]:
    return {"GROUP": quant.group if quant else 0, "POWER_OF_TWO": bool(quant and quant.power_of_two)}


@triton.jit
def fp8_scale(amax: tensor, POWER_OF_TWO: constexpr) -> tensor:
    scale = tl.maximum(amax, SMALLEST_AMAX) / FP8_MAX
    if POWER_OF_TWO:
        scale = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return scale


@triton.jit
def store_rows(
    values: tensor, data: tensor, scales: tensor, rows: tensor, present: tensor, first: tensor, count: tensor,
    width: tensor, GROUP: constexpr, POWER_OF_TWO: constexpr,
) -> None:
    """Put the first `count` columns of fp32 `values` at column `first` of a `Activations`, quantised unless GROUP is
    0."""
    ROWS: constexpr = values.shape[0]
    COLUMNS: constexpr = values.shape[1]
    columns = tl.arange(0, COLUMNS)
    inside = present[:, None] & (columns < count)[None, :]
    if GROUP == COLUMNS:
        scale = fp8_scale(tl.max(tl.where(inside, tl.abs(values), 0.0), 1), POWER_OF_TWO)
        tl.store(scales + rows * tl.cdiv(width, GROUP) + first // GROUP, scale, present)
        values *= (1.0 / scale)[:, None]
    elif GROUP > 0:
        groups = tl.reshape(tl.where(inside, values, 0.0), (ROWS, COLUMNS // GROUP, GROUP))
        scale = fp8_scale(tl.max(tl.abs(groups), 2), POWER_OF_TWO)
        values = tl.reshape(groups * (1.0 / scale)[:, :, None], (ROWS, COLUMNS))
        index = tl.arange(0, COLUMNS // GROUP)
        places = rows[:, None] * tl.cdiv(width, GROUP) + first // GROUP + index[None, :]
        tl.store(scales + places, scale, present[:, None] & (index * GROUP < count)[None, :])
    tl.store(data + rows.to(tl.int64)[:, None] * width + first + columns[None, :], values, inside)


@triton.jit
def folded_columns(first: tensor, BLOCK: constexpr, GROUP: constexpr) -> tensor:
    """BLOCK columns of one row, folded so that each line is a quantisation group."""
    LINE: constexpr = GROUP if GROUP > 0 else min(BLOCK, 128)
    return first + tl.arange(0, BLOCK // LINE)[:, None] * LINE + tl.arange(0, LINE)[None, :]


@triton.jit
def store_folded(
    values: tensor, data: tensor, scales: tensor, row: tensor, first: tensor, WIDTH: constexpr, GROUP: constexpr,
    POWER_OF_TWO: constexpr,
) -> None:
    """Put fp32 values for `folded_columns`, zero past WIDTH, in a `Activations`; quantised unless GROUP is 0."""
    columns = folded_columns(first, values.shape[0] * values.shape[1], GROUP)
    if GROUP > 0:
        scale = fp8_scale(tl.max(tl.abs(values), 1), POWER_OF_TWO)
        groups = first // GROUP + tl.arange(0, values.shape[0])
        tl.store(scales + row * tl.cdiv(WIDTH, GROUP) + groups, scale, groups * GROUP < WIDTH)
        values *= (1.0 / scale)[:, None]
    # Eight to a thread, as 16-bit values are loaded. A wider FP8 store would send the row through shared memory.
    tl.store(tl.max_contiguous(data + row * WIDTH + columns, [1, 8]), values, columns < WIDTH)


@triton.jit
def load_parts(pointers: tensor, mask: tensor, stride: tensor, PARTS: constexpr) -> tensor:
    total = tl.load(pointers, mask, 0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(pointers + part * stride, mask, 0.0).to(tl.float32)
    return total


@triton.jit
def inverse_rms(values: tensor, size: tensor, eps: tensor) -> tensor:
    """Of one folded row."""
    return tl.rsqrt(tl.sum(tl.sum(values * values, 1), 0) / size + eps)


@triton.jit
def silu(gate: tensor) -> tensor:
    return gate / (1.0 + tl.exp(-gate))


@triton.jit
def swiglu(gate: tensor, up: tensor, LIMIT: constexpr) -> tensor:
    if LIMIT is not None:  # a NaN stays one
        gate, up = tl.where(gate > LIMIT, LIMIT, gate), tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return silu(gate) * up


@triton.jit
def ordered(values: tensor) -> tensor:
    """Integers that compare as the floats do, all above LOWEST_KEY. Their maximum takes one instruction a warp."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit
def dot(a: tensor, b: tensor, total: tensor) -> tensor:
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def widened(values: tensor, DTYPE: constexpr) -> tensor:
    # The direct cast from FP8 to bfloat16 runs on the slow conversion unit, and the way through fp32 does not.
    if values.dtype == DTYPE or tl.float16 == DTYPE:
        return values.to(DTYPE)
    else:
        return values.to(tl.float32).to(DTYPE)


@triton.jit
def mask_place(positions: tensor) -> tuple[tensor, tensor]:
    """As `operands.mask_place`."""
    return (positions >> 7 << 2) + (positions >> 1 & 3), (positions >> 2 & 30) + (positions & 1)
