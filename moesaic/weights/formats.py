"""How a checkpoint stores a module's weight, and how that becomes a `Weight`. Values are never requantised."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.config.errors import ConfigError
from moesaic.config.model import Fp8Spec
from moesaic.kernels.operands import FP8, Quant, Weight, WeightFormat
from moesaic.weights.source import SCALE_SUFFIX, Piece, Source

SMALLEST_GPU_GROUP = 32  # the depth of one FP8 tensor-core instruction

Allocate: TypeAlias = Callable[[tuple[int, ...], torch.dtype], Tensor]


class StoredFormat(Protocol):
    @property
    def name(self) -> str: ...

    def allocate(self, shape: tuple[int, ...], matrices: Sequence[Sequence[Piece]], allocate: Allocate) -> Weight:
        """Room for any of these matrices in each of the shape's. A matrix is its pieces, one below the other."""

    def fill(self, source: Source, piece: Piece, matrix: Weight, top: int) -> None:
        """Read the piece into the matrix, from row `top` down."""


@dataclass(frozen=True)
class Unquantized:
    dtype: torch.dtype  # in memory
    name = "unquantised"

    def allocate(self, shape: tuple[int, ...], matrices: Sequence[Sequence[Piece]], allocate: Allocate) -> Weight:
        return Weight(allocate(shape, self.dtype))

    def fill(self, source: Source, piece: Piece, matrix: Weight, top: int) -> None:
        source.read_into(piece.name, piece.shape, piece.where(), matrix.data[top : top + len(piece.rows)])


@dataclass(frozen=True)
class BlockFp8:
    """FP8 values with an fp32 scale for each block. A piece that starts inside a block gets a finer grid of scales."""

    spec: Fp8Spec
    quantizes_inputs: bool
    name = "FP8"

    def scale_shape(self, shape: tuple[int, ...], block: tuple[int, int] | None = None) -> tuple[int, ...]:
        *stacked, rows, columns = shape
        height, width = block or self.spec.block
        return *stacked, ceil_div(rows, height), ceil_div(columns, width)

    def allocate(self, shape: tuple[int, ...], matrices: Sequence[Sequence[Piece]], allocate: Allocate) -> Weight:
        block = self._common_block(matrices)
        quant = Quant(block[1], self.spec.power_of_two_scales) if self.quantizes_inputs else None
        scale = allocate(self.scale_shape(shape, block), torch.float32)
        return Weight(allocate(shape, FP8), scale, WeightFormat(block, quant))

    def fill(self, source: Source, piece: Piece, matrix: Weight, top: int) -> None:
        assert matrix.scale is not None
        source.read_into(piece.name, piece.shape, piece.where(), matrix.data[top : top + len(piece.rows)])
        stored = piece.name + SCALE_SUFFIX, self.scale_shape(piece.shape), piece.where(self.spec.block)
        block = matrix.format.block
        target = matrix.scale[top // block[0] : ceil_div(top + len(piece.rows), block[0])]
        if block == self.spec.block:
            return source.read_into(*stored, target)
        scale = source.read(*stored).flatten(0, -2)
        rows, columns = (
            torch.arange(span.start, span.stop, new, device=scale.device) // old - span.start // old
            for span, new, old in zip((piece.rows, piece.columns), block, self.spec.block, strict=True)
        )
        target.copy_(scale[rows][:, columns])

    def _common_block(self, matrices: Sequence[Sequence[Piece]]) -> tuple[int, int]:
        """The largest block on whose grid every piece starts, both where it was stored and where it goes."""
        height, width = self.spec.block
        for pieces in matrices:
            height = math.gcd(height, *(piece.rows.start for piece in pieces), *(len(p.rows) for p in pieces[:-1]))
            width = math.gcd(width, *(piece.columns.start for piece in pieces))
        if self.quantizes_inputs and (width < SMALLEST_GPU_GROUP or width.bit_count() != 1):
            raise ConfigError(
                f"This layout leaves {matrices[0][0].module} with FP8 blocks {width} columns wide, but the GPU needs a "
                f"power of two from {SMALLEST_GPU_GROUP} up. Raise --attn-dp-size, or use wider blocks."
            )
        return height, width


class Formats:
    """Those that a checkpoint's config allows. Each module has its own."""

    def __init__(self, fp8: Fp8Spec | None, dtype: torch.dtype, quantizes_inputs: bool) -> None:
        self.unquantized = Unquantized(dtype)
        self._fp8 = None if fp8 is None else BlockFp8(fp8, quantizes_inputs)
        self.cut_unit = 32 if fp8 is None else fp8.block[1]  # cuts at multiples of this keep a weight's scales whole

    def of(self, source: Source, piece: Piece, quantizable: bool = True) -> StoredFormat:
        """Raises ConfigError unless the source has every tensor of the piece's module."""
        fp8 = self._fp8 if quantizable else None
        if source.expect(piece.name, piece.shape, fp8 is not None) != FP8 or fp8 is None:
            return self.unquantized
        source.expect(piece.name + SCALE_SUFFIX, fp8.scale_shape(piece.shape), False)
        return fp8
