"""Where weights come from, and how a part of one is named."""

from typing import NamedTuple, Protocol, Self

from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.weights.stored import StoredModule


class Source(Protocol):
    """A checkpoint, or something in its place. Several threads may read at once."""

    checked: bool  # whether an earlier worker has found that it fits the model

    def holds(self, module: str) -> bool:
        """Whether it has any tensor of the module."""

    def expect(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        """Raises ConfigError unless it has this unquantised tensor."""

    def module(self, piece: "Piece", quantizable: bool = True) -> StoredModule:
        """How the piece's module is stored. Raises ConfigError if any of its tensors is absent or misshapen."""

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor: ...

    def read_into(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...], target: Tensor) -> None:
        """`target` has the shape of the part, less any leading axis of one."""


class Piece(NamedTuple):
    """A rectangle of a stored matrix."""

    module: str
    shape: tuple[int, ...]
    rows: range
    columns: range
    matrix: int | None = None  # which one, where a tensor holds a stack of them
    bare: bool = False  # the module's name is its weight's, and begins those of its other tensors

    @classmethod
    def of(cls, module: str, height: int, width: int, rows: range | None = None, columns: range | None = None) -> Self:
        rows = range(height) if rows is None else rows
        return cls(module, (height, width), rows, range(width) if columns is None else columns)

    def name(self, tensor: str = "weight") -> str:
        return self.module + tensor.removeprefix("weight") if self.bare else f"{self.module}.{tensor}"

    def where(self, block: tuple[int, int] = (1, 1)) -> tuple[slice, ...]:
        """The index of the piece, or of the blocks that it touches."""
        spans = zip((self.rows, self.columns), block, strict=True)
        within = tuple(slice(span.start // size, ceil_div(span.stop, size)) for span, size in spans)
        return within if self.matrix is None else (slice(self.matrix, self.matrix + 1), *within)
