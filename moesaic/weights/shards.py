"""Cutting stored tensors into one rank's shards. FP8 values are never requantised: only their scales are re-gridded."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.config.errors import ConfigError
from moesaic.config.model import Fp8Spec
from moesaic.kernels.operands import FP8, Quant, Weight
from moesaic.weights.dummy import SCALE_SUFFIX

SMALLEST_GPU_GROUP = 32  # the depth of one FP8 tensor-core instruction


class Source(Protocol):
    def expect(self, name: str, shape: tuple[int, ...], quantizable: bool) -> torch.dtype:
        """The stored type of a tensor that the model needs. Raises ConfigError if it is absent or misshapen."""

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor: ...


class Piece(NamedTuple):
    """A rectangle of a stored matrix."""

    module: str
    shape: tuple[int, ...]
    rows: range
    columns: range
    layer: int | None = None  # which matrix, where one tensor holds a stack of them

    @staticmethod
    def of(module: str, height: int, width: int, rows: range | None = None, columns: range | None = None) -> "Piece":
        rows, columns = range(height) if rows is None else rows, range(width) if columns is None else columns
        return Piece(module, (height, width), rows, columns)

    def where(self, block: tuple[int, int] = (1, 1)) -> tuple[slice, ...]:
        spans = zip((self.rows, self.columns), block, strict=True)
        within = tuple(slice(span.start // size, ceil_div(span.stop, size)) for span, size in spans)
        return within if self.layer is None else (slice(self.layer, self.layer + 1), *within)


@dataclass
class ShardReader:
    """On the meta device it reads nothing, but still checks every name and shape and counts the bytes."""

    source: Source
    fp8: Fp8Spec | None
    dtype: torch.dtype
    device: torch.device
    quantizes: bool
    progress: Callable[[int], object] = lambda nbytes: None
    held_bytes: int = 0

    def vector(self, name: str, size: int, part: range | None = None, dtype: torch.dtype | None = None) -> Tensor:
        self.source.expect(name, (size,), False)
        part = range(size) if part is None else part
        result = self.allocate((len(part),), dtype or self.dtype)
        if self.device.type != "meta":
            result.copy_(self.source.read(name, (size,), (slice(part.start, part.stop),)))
        return result

    def check(self, piece: Piece, quantizable: bool = True) -> bool:
        """Make sure that the piece's tensors are there, and tell whether it is FP8."""
        quantizable = quantizable and self.fp8 is not None
        quantized = self.source.expect(f"{piece.module}.weight", piece.shape, quantizable) == FP8
        if quantized:
            self.source.expect(f"{piece.module}.weight{SCALE_SUFFIX}", self._scale_shape(piece), False)
        return quantized

    def matrix(self, *pieces: Piece, quantizable: bool = True) -> Weight:
        """The pieces, one below the other."""
        stack = self.stack([pieces], 1, quantizable)
        return stack._replace(data=stack.data[0], scale=None if stack.scale is None else stack.scale[0])

    def stack(self, matrices: Sequence[Sequence[Piece]], slots: int, quantizable: bool = True) -> Weight:
        """[slots, rows, columns] from matrices of one shape. Slots left over hold zeros."""
        kinds = {self.check(piece, quantizable): piece.module for pieces in matrices for piece in pieces}
        if len(kinds) > 1:
            raise ConfigError(
                f"{kinds[True]} is FP8 and {kinds[False]} is not, but they run as one product. "
                "Use a checkpoint that quantises both or neither."
            )
        rows, columns = sum(len(piece.rows) for piece in matrices[0]), len(matrices[0][0].columns)
        if True in kinds and self.fp8 is not None:
            block = self._common_block(matrices, self.fp8.block)
            scale = self.allocate((slots, ceil_div(rows, block[0]), ceil_div(columns, block[1])), torch.float32)
            quant = Quant(block[1], self.fp8.power_of_two_scales) if self.quantizes else None
            weight = Weight(self.allocate((slots, rows, columns), FP8), scale, block, quant)
        else:
            weight = Weight(self.allocate((slots, rows, columns), self.dtype))
        if self.device.type != "meta":
            for slot, pieces in enumerate(matrices):
                top = 0
                for piece in pieces:
                    self._fill(weight, slot, top, piece)
                    top += len(piece.rows)
        return weight

    def _common_block(self, matrices: Sequence[Sequence[Piece]], stored: tuple[int, int]) -> tuple[int, int]:
        """The largest block on whose grid every piece starts, both where it was stored and where it goes."""
        height, width = stored
        for pieces in matrices:
            height = math.gcd(height, *(piece.rows.start for piece in pieces), *(len(p.rows) for p in pieces[:-1]))
            width = math.gcd(width, *(piece.columns.start for piece in pieces))
        if self.quantizes and (width < SMALLEST_GPU_GROUP or width.bit_count() != 1):
            raise ConfigError(
                f"This layout leaves {matrices[0][0].module} with FP8 blocks {width} columns wide, but the GPU needs a "
                f"power of two from {SMALLEST_GPU_GROUP} up. Raise --attn-dp-size, or use wider blocks."
            )
        return height, width

    def _fill(self, weight: Weight, slot: int, top: int, piece: Piece) -> None:
        height, width, name = len(piece.rows), len(piece.columns), f"{piece.module}.weight"
        if not height or not width:
            return
        weight.data[slot, top : top + height] = self.source.read(name, piece.shape, piece.where()).view(height, width)
        if weight.scale is not None and self.fp8 is not None:
            scale = self.source.read(name + SCALE_SUFFIX, self._scale_shape(piece), piece.where(self.fp8.block))
            rows, columns = (
                torch.arange(span.start, span.stop, new, device=scale.device) // old - span.start // old
                for span, new, old in zip((piece.rows, piece.columns), weight.block, self.fp8.block, strict=True)
            )
            first = top // weight.block[0]
            weight.scale[slot, first : first + len(rows)] = scale.flatten(0, -2)[rows][:, columns]

    def _scale_shape(self, piece: Piece) -> tuple[int, ...]:
        assert self.fp8 is not None
        *stacked, height, width = piece.shape
        return (*stacked, ceil_div(height, self.fp8.block[0]), ceil_div(width, self.fp8.block[1]))

    def allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        self.held_bytes += tensor.nbytes
        self.progress(tensor.nbytes)
        return tensor
