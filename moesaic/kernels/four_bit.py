"""The one layout of 4-bit weights in memory, whatever form the checkpoint had them in.

A matrix is cut into tiles of 32 rows by 128 columns, padded with zeros. A tile is one run of bytes, so one copy brings
all that is needed to multiply by it: the codes, the scales, then any zero points, then any factors. A row's codes are
16 words, ordered so that each GPU thread finds its operands for the tensor cores in four of them: column
32c + 8j + 2t + e is nibble j + 4e of word 4t + c. E2M1's bits then move within their word.

NVFP4's scales are held as E5M3, without a sign or subnormal values, so that one multiply-add makes them BF16.
Weights for FP8 activations have another order within each 32 columns, and each code's top bit apart from the rest.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.arithmetic import ceil_div

TILE_ROWS, TILE_COLUMNS = 32, 128
CODE_BYTES = TILE_ROWS * TILE_COLUMNS // 2
SMALLEST_GROUP = 16  # the depth of one tensor-core instruction
FACTOR_ROWS = 8  # share a factor
E8M0 = torch.uint8  # 2 ** (byte - 127)
E5M3_BIAS = 15
E2M1_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
# Which bits of a word move, and how far up. A shift and a mask then put two codes where BF16 has their sign, exponent
# and mantissa; see four_bit.cuh.
E2M1_MOVES = ((0x00880088, 6), (0x17001700, 2), (0x60006000, -6), (0x00000800, 8), (0x08000000, -24))
E2M1_STAYING = ~sum(bits for bits, _ in E2M1_MOVES)
# Of each of 32 places in the usual order, the column whose magnitude it holds for FP8, and the column whose sign.
# Nibble n has the magnitude of a thread's n-th column. Byte i has the signs of its i-th, above, and of its (i + 4)-th.
_PLACES = tuple((place // 8 + 4 * (place % 2), place % 8 // 2) for place in range(32))  # as nibbles and threads
FP8_MAGNITUDES = tuple(16 * (nibble // 4) + 4 * thread + nibble % 4 for nibble, thread in _PLACES)
FP8_SIGNS = tuple(16 * (1 - nibble % 2) + 4 * thread + nibble // 2 for nibble, thread in _PLACES)


def _reordered(codes: Tensor, back: bool) -> Tensor:
    """To the order for FP8, or back from it."""
    runs = codes.unflatten(-1, (-1, 32))
    magnitudes, signs = (torch.tensor(order) for order in (FP8_MAGNITUDES, FP8_SIGNS))
    magnitudes, signs = (magnitudes.argsort(), signs.argsort()) if back else (magnitudes, signs)
    return (runs[..., magnitudes] & 7 | runs[..., signs] & 8).flatten(-2)


def _shifted(words: Tensor, up: int) -> Tensor:
    return words << up if up > 0 else words >> -up


def _spread(words: Tensor) -> Tensor:
    return sum((_shifted(words & bits, up) for bits, up in E2M1_MOVES), words & E2M1_STAYING)


def _gathered(words: Tensor) -> Tensor:
    return sum((_shifted(words, -up) & bits for bits, up in E2M1_MOVES), words & E2M1_STAYING)


class Codes(NamedTuple):
    """A matrix before it is packed. A weight is `(code - zero point) * scale` or `E2M1(code) * scale * factor`."""

    codes: Tensor  # [rows, columns] uint8
    scales: Tensor  # [rows, groups]
    zero_points: Tensor | None = None  # [rows, groups] uint8; by default 8
    factors: Tensor | None = None  # [rows / FACTOR_ROWS] fp32


def _with_e5m3_scales(matrix: Codes, group: int) -> Codes:
    """E5M3 has no zero, so a group whose scale is zero gets codes of zero."""
    scales = matrix.scales.view(torch.float8_e4m3fn).float()
    codes = matrix.codes * (scales != 0).repeat_interleave(group, 1)[:, : matrix.codes.shape[1]]
    widened = (scales.view(torch.int32) >> 20) - (127 - E5M3_BIAS << 3)
    return matrix._replace(codes=codes, scales=widened.clamp(0, 255).to(torch.uint8))


class Packing(NamedTuple):
    rows: int
    columns: int
    group: int  # the columns that share a scale: a power of two from SMALLEST_GROUP to TILE_COLUMNS
    scale_dtype: torch.dtype  # E8M0 for MXFP4, e4m3 for NVFP4, and any wider float for INT4
    zero_points: bool = False
    for_fp8: bool = False  # whether it multiplies FP8 activations: MXFP4, or INT4 in groups of TILE_COLUMNS

    @property
    def e2m1(self) -> bool:
        return self.scale_dtype.itemsize == 1

    @property
    def factors(self) -> bool:
        return self.scale_dtype == torch.float8_e4m3fn

    @property
    def has_fp8_form(self) -> bool:
        """Whether block-scaled FP8 can hold its values, since its scales are powers of two."""
        return self.for_fp8 and self.e2m1 and self.group == 32 and not (self.rows % 256 or self.columns % TILE_COLUMNS)

    @property
    def section_bytes(self) -> tuple[int, int, int, int]:
        """Of a tile's codes, scales, zero points and factors."""
        groups = TILE_ROWS * TILE_COLUMNS // self.group
        factors = 4 * TILE_ROWS // FACTOR_ROWS * self.factors
        return CODE_BYTES, groups * self.scale_dtype.itemsize, groups * self.zero_points, factors

    @property
    def data_shape(self) -> tuple[int, int, int]:
        return ceil_div(self.rows, TILE_ROWS), ceil_div(self.columns, TILE_COLUMNS), sum(self.section_bytes)

    def pack(self, matrix: Codes, data: Tensor) -> None:
        bands, depth, _ = data.shape
        matrix = _with_e5m3_scales(matrix, self.group) if self.factors else matrix
        codes, scales, zero_points, factors = data.split(self.section_bytes, 2)

        def tiled(values: Tensor, width: int) -> Tensor:
            """[bands, depth, TILE_ROWS, width]"""
            spare = 0, depth * width - values.shape[1], 0, bands * TILE_ROWS - len(values)
            padded = functional.pad(values, spare) if any(spare) else values
            return padded.reshape(bands, TILE_ROWS, depth, width).transpose(1, 2)

        nibbles = tiled(matrix.codes, TILE_COLUMNS)
        nibbles = _reordered(nibbles, back=False) if self.for_fp8 else nibbles
        nibbles = nibbles.unflatten(3, (4, 2, 2, 4, 2))  # c, j // 2, j % 2, t, e
        pairs = torch.add(nibbles.select(5, 0), nibbles.select(5, 1), alpha=16)
        codes.unflatten(2, (TILE_ROWS, 4, 4, 2, 2)).copy_(pairs.permute(0, 1, 2, 5, 3, 6, 4))
        if self.e2m1 and not self.for_fp8:
            codes.view(torch.int32).copy_(_spread(codes.view(torch.int32)))
        for target, values in ((scales, matrix.scales), (zero_points, matrix.zero_points)):
            if values is not None:
                rows = target.unflatten(2, (TILE_ROWS, -1))
                rows.copy_(tiled(values.contiguous().flatten().view(torch.uint8).view(len(values), -1), rows.shape[3]))
        if matrix.factors is not None:
            spare_factors = bands * TILE_ROWS // FACTOR_ROWS - len(matrix.factors)
            factors.copy_(functional.pad(matrix.factors, (0, spare_factors)).view(torch.uint8).view(bands, 1, -1))

    def dequantized(self, data: Tensor) -> Tensor:
        """[rows, columns] fp32."""
        codes, scales, zero_points, factors = data.split(self.section_bytes, 2)
        if self.e2m1 and not self.for_fp8:
            codes = _gathered(codes.view(torch.int32)).view(torch.uint8)
        pairs = codes.unflatten(2, (TILE_ROWS, 4, 4, 2, 2)).permute(0, 2, 1, 4, 6, 3, 5)
        nibbles = torch.stack([pairs & 15, pairs >> 4], 5).flatten(3)
        nibbles = (_reordered(nibbles, back=True) if self.for_fp8 else nibbles).unflatten(3, (-1, self.group))

        def by_group(section: Tensor) -> Tensor:
            return section.unflatten(2, (TILE_ROWS, -1, 1)).transpose(1, 2).float()

        if self.factors:
            scale = by_group((scales.int() + (127 - E5M3_BIAS << 3) << 20).view(torch.float32))
        else:
            scale = by_group(scales.view(self.scale_dtype))
        if self.e2m1:
            values = scale.new_tensor(E2M1_VALUES)[nibbles.int()]
        else:
            values = nibbles.float() - (by_group(zero_points) if self.zero_points else 8)
        values *= (scale - 127).exp2() if self.scale_dtype == E8M0 else scale
        if self.factors:
            values *= factors[:, 0].view(torch.float32).repeat_interleave(FACTOR_ROWS, 1)[..., None, None, None]
        return values.flatten(2).flatten(0, 1)[: self.rows, : self.columns].contiguous()
