"""How a checkpoint stores a module's weight, and how that becomes a `Weight`. Values are never requantised."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.config.errors import ConfigError
from moesaic.config.quantization import Fp8Spec, Quantization
from moesaic.kernels.operands import FP8, Quant, Weight, WeightFormat
from moesaic.weights.four_bit import FourBit
from moesaic.weights.source import Piece, Source
from moesaic.weights.stored import block_of

SMALLEST_GPU_GROUP = 32  # the depth of one FP8 tensor-core instruction

Allocate: TypeAlias = Callable[[tuple[int, ...], torch.dtype], Tensor]


class StoredFormat(Protocol):
    @property
    def name(self) -> str: ...

    def allocate(self, shape: tuple[int, ...], matrices: Sequence[Sequence[Piece]], allocate: Allocate) -> Weight:
        """Room for any of these matrices in each of the shape's. A matrix is its pieces, one below the other."""

    def fill(self, source: Source, pieces: Sequence[Piece], matrix: Weight) -> None: ...


@dataclass(frozen=True)
class Unquantized:
    dtype: torch.dtype  # in memory
    name = "unquantised"

    def allocate(self, shape: tuple[int, ...], matrices: Sequence[Sequence[Piece]], allocate: Allocate) -> Weight:
        return Weight(allocate(shape, self.dtype))

    def fill(self, source: Source, pieces: Sequence[Piece], matrix: Weight) -> None:
        for piece, rows in zip(pieces, matrix.data.split([len(piece.rows) for piece in pieces]), strict=True):
            source.read_into(piece.name(), piece.shape, piece.where(), rows)


@dataclass(frozen=True)
class BlockFp8:
    """FP8 values with an fp32 scale for each block. A piece that starts inside a block gets a finer grid of scales,
    as does a checkpoint with a scale for each row or tensor."""

    spec: Fp8Spec
    quantizes_inputs: bool
    name = "FP8"

    def allocate(self, shape: tuple[int, ...], matrices: Sequence[Sequence[Piece]], allocate: Allocate) -> Weight:
        block = self._common_block(matrices)
        quant = Quant(block[1], self.spec.power_of_two_scales) if self.quantizes_inputs else None
        scale = allocate((*shape[:-2], *map(ceil_div, shape[-2:], block)), torch.float32)
        return Weight(allocate(shape, FP8), scale, WeightFormat(block, quant))

    def fill(self, source: Source, pieces: Sequence[Piece], matrix: Weight) -> None:
        assert matrix.scale is not None
        top, block = 0, matrix.format.block
        for piece in pieces:
            bottom = top + len(piece.rows)
            source.read_into(piece.name(), piece.shape, piece.where(), matrix.data[top:bottom])
            self._fill_scales(source, piece, block, matrix.scale[top // block[0] : ceil_div(bottom, block[0])])
            top = bottom

    def _fill_scales(self, source: Source, piece: Piece, block: tuple[int, int], target: Tensor) -> None:
        scheme, tensors = source.module(piece)
        assert scheme is not None
        stored_block = block_of(scheme, *piece.shape[-2:])
        stored = tensors["scales"].name, tensors["scales"].shape, piece.where(stored_block)
        if block == stored_block and tensors["scales"].dtype == target.dtype:
            return source.read_into(*stored, target)
        scale = source.read(*stored).flatten(0, -2).float()
        rows, columns = (
            torch.arange(span.start, span.stop, new, device=scale.device) // old - span.start // old
            for span, new, old in zip((piece.rows, piece.columns), block, stored_block, strict=True)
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

    def __init__(self, quantization: Quantization, dtype: torch.dtype, quantizes_inputs: bool) -> None:
        self.unquantized = Unquantized(dtype)
        self._quantizes_inputs = quantizes_inputs
        widths = [each.fp8.block[1] if each.fp8 else math.lcm(32, each.block[1] or 1) for each in quantization.schemes]
        self.cut_unit = math.lcm(*widths) if widths else 32  # cuts at multiples of this keep a weight's scales whole

    def of(self, source: Source, piece: Piece, quantizable: bool = True) -> StoredFormat:
        """Raises ConfigError unless the source has every tensor of the piece's module."""
        scheme, tensors = source.module(piece, quantizable)
        if scheme is None:
            return self.unquantized
        if (fp8 := scheme.fp8) is not None:
            return BlockFp8(fp8, self._quantizes_inputs)
        return FourBit(scheme, tensors["scales"].dtype, self._quantizes_inputs)
