"""Repacking each quantiser's 4-bit tensors into the one layout that kernels read. No code or scale changes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.config.errors import ConfigError
from moesaic.config.quantization import Scheme
from moesaic.kernels.four_bit import E8M0, FACTOR_ROWS, SMALLEST_GROUP, TILE_COLUMNS, Codes, Packing
from moesaic.kernels.operands import Quant, Weight, WeightFormat
from moesaic.weights.source import Piece, Source
from moesaic.weights.stored import Role, StoredModule, block_of

AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # where a word has each of its eight rows


def packed_format(packing: Packing) -> WeightFormat:
    """With MXFP4, FP8 activations have scales that are powers of two, as in DeepSeek's own code."""
    return WeightFormat(input_quant=Quant(TILE_COLUMNS, packing.e2m1) if packing.for_fp8 else None, packing=packing)


@dataclass(frozen=True)
class FourBit:
    """A piece that starts inside a group gets smaller groups, with the same scales."""

    scheme: Scheme
    scale_dtype: torch.dtype
    quantizes_inputs: bool  # where the format is meant for that

    @property
    def name(self) -> str:
        return self.scheme.name

    def allocate(
        self,
        shape: tuple[int, ...],
        matrices: Sequence[Sequence[Piece]],
        allocate: Callable[[tuple[int, ...], torch.dtype], Tensor],
    ) -> Weight:
        group = math.gcd(TILE_COLUMNS, self.scheme.block[1], *(each.columns.start for row in matrices for each in row))
        scale_dtype = E8M0 if self.name == "MXFP4" else self.scale_dtype
        # INT4's scale is applied to a tile's sum of FP8 products, so smaller groups keep the activations' dtype.
        scalable = scale_dtype == E8M0 or group == TILE_COLUMNS
        for_fp8 = self.quantizes_inputs and self.scheme.wants_fp8_inputs and scalable
        packing = Packing(shape[-2], shape[-1], group, scale_dtype, self.scheme.zero_points, for_fp8)
        if group < SMALLEST_GROUP or (packing.factors and any(len(p.rows) % FACTOR_ROWS for p in matrices[0][:-1])):
            raise ConfigError(
                f"This layout cuts {matrices[0][0].module} off the grid of {FACTOR_ROWS} rows and {SMALLEST_GROUP} "
                "columns that 4-bit weights need. Raise --attn-dp-size."
            )
        return Weight(allocate((*shape[:-2], *packing.data_shape), torch.uint8), None, packed_format(packing))

    def fill(self, source: Source, pieces: Sequence[Piece], matrix: Weight) -> None:
        packing = matrix.format.packing
        assert packing is not None
        parts = [_Reader(source, piece, source.module(piece), matrix.data.device).codes(packing) for piece in pieces]
        joined = [
            each[0] if len(each) == 1 or each[0] is None else torch.cat(each) for each in zip(*parts, strict=True)
        ]
        packing.pack(Codes(*joined), matrix.data)


@dataclass(frozen=True)
class _Reader:
    """Everything comes back with a row for each output, on the device, where repacking is fast."""

    source: Source
    piece: Piece
    module: StoredModule
    device: torch.device

    @property
    def _storage(self) -> str:
        assert self.module.scheme is not None
        return self.module.scheme.storage

    def codes(self, packing: Packing) -> Codes:
        piece, storage, tensors = self.piece, self._storage, self.module.tensors
        assert self.module.scheme is not None
        width = block_of(self.module.scheme, *piece.shape[-2:])[1]

        def regrouped(by_group: Tensor) -> Tensor:
            if width == packing.group:
                return by_group
            starts = torch.arange(piece.columns.start, piece.columns.stop, packing.group, device=self.device)
            return by_group[:, starts // width - piece.columns.start // width]

        if storage == "awq":
            codes = self._down_rows(self._read("values", (8, 1)))
        else:
            per_element = 2 * tensors["values"].dtype.itemsize
            pairs = self._read("values", (1, per_element)).contiguous().view(torch.uint8)
            codes = torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)[:, : len(piece.columns)]
        scales = self._read("scales", (1, width))
        zero_points = factors = None
        if packing.zero_points:
            words = self._read("zero_points", (8, width))
            zero_points = regrouped(self._down_rows(words + 0x11111111 if storage == "gptq" else words))
        if packing.factors:
            factor = self._read("factor", (piece.shape[-2], piece.shape[-1])).float().view(1)
            factors = (1 / factor if storage == "ct_nvfp4" else factor).repeat(ceil_div(len(piece.rows), FACTOR_ROWS))
        if "groups" in tensors:
            self._check_order(width)
        codes = codes ^ 8 if storage == "w4afp8" else codes  # which are in two's complement
        return Codes(codes, regrouped(scales.view(torch.uint8) if packing.e2m1 else scales), zero_points, factors)

    def _read(self, role: Role, block: tuple[int, int]) -> Tensor:
        """The elements that the piece touches, where each stands for a block of the matrix."""
        tensor, (*stack, rows, columns) = self.module.tensors[role], self.piece.where(block)
        transposed = self._storage in ("awq", "gptq", "gptq_v2")
        where = (*stack, columns, rows) if transposed else (*stack, rows, columns)
        part = self.source.read(tensor.name, tensor.shape, where).to(self.device).flatten(0, -2)
        return part.T if transposed else part

    def _down_rows(self, words: Tensor) -> Tensor:
        """The nibbles of words that each span eight rows."""
        nibbles = torch.tensor(AWQ_NIBBLES if self._storage == "awq" else range(8), dtype=torch.int32)
        rows = (words[:, None] >> 4 * nibbles.to(self.device)[:, None]).to(torch.uint8).flatten(0, 1) & 15
        return rows[self.piece.rows.start % 8 :][: len(self.piece.rows)]

    def _check_order(self, width: int) -> None:
        tensor = self.module.tensors["groups"]
        groups = self.source.read(tensor.name, tensor.shape, (slice(None),))
        if (groups != torch.arange(tensor.shape[-1], device=groups.device) // width).any():
            raise ConfigError(
                f"{tensor.name} reorders the inputs (activation order), which is not supported, though config.json "
                "does not say desc_act. Use a checkpoint that was quantised without it."
            )
