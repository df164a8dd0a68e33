"""The owner of a rank's weights: it allocates them, remembers where each comes from, and loads them in place."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from moesaic.arithmetic import round_up
from moesaic.config.errors import ConfigError
from moesaic.kernels.operands import Weight
from moesaic.weights.formats import Allocate, Formats, StoredFormat
from moesaic.weights.seals import Seals
from moesaic.weights.source import Piece, Source

HeldExperts: TypeAlias = Mapping[int, Sequence[int]]  # by layer: the expert in each of this rank's slots
Slots: TypeAlias = Mapping[
    int, Collection[int]
]  # by the number of a declared weight. All but experts have slot 0 alone
Progress: TypeAlias = Callable[[int, int], object]  # is told the bytes done, and how many there are in all

ALIGNMENT = 512  # of a tensor in a pool, as in torch's allocator


class VectorPiece(NamedTuple):
    name: str
    size: int
    part: range


class _Read(NamedTuple):
    run: Callable[[], None]
    nbytes: int
    slot: int = 0


class _Declared(Protocol):
    def reads(self, source: Source, held: HeldExperts) -> Iterator[_Read]:
        """Raises ConfigError if the source does not fit."""


class _Entry(NamedTuple):
    declared: _Declared
    layer: int | None  # of experts
    seals: Seals | None


def _contents(layer: int | None, held: HeldExperts) -> Sequence[int]:
    return [0] if layer is None else held[layer]


@dataclass(frozen=True)
class _Vector:
    tensor: Tensor
    pieces: Sequence[VectorPiece]

    def reads(self, source: Source, held: HeldExperts) -> Iterator[_Read]:
        targets = self.tensor.split([len(piece.part) for piece in self.pieces])
        for (name, size, part), target in zip(self.pieces, targets, strict=True):
            source.expect(name, (size,))
            yield _Read(
                partial(source.read_into, name, (size,), (slice(part.start, part.stop),), target), target.nbytes
            )


@dataclass(frozen=True)
class _Table:
    tensor: Tensor
    name: str
    bound: int | None

    def reads(self, source: Source, held: HeldExperts) -> Iterator[_Read]:
        shape = tuple(self.tensor.shape)
        source.expect(self.name, shape, self.bound is not None)
        if self.bound is not None and (
            (values := source.read(self.name, shape, ())).min() < 0 or values.max() >= self.bound
        ):
            raise ConfigError(
                f"{self.name} must hold numbers from 0 to {self.bound - 1}. Check that config.json belongs to it."
            )
        yield _Read(partial(source.read_into, self.name, shape, (), self.tensor), self.tensor.nbytes)


@dataclass(frozen=True)
class _Matrices:
    """One matrix, or a layer's slots for experts."""

    weight: Weight
    formats: Formats
    format: StoredFormat
    choices: Sequence[Sequence[Piece]]
    layer: int | None
    quantizable: bool

    def reads(self, source: Source, held: HeldExperts) -> Iterator[_Read]:
        if (found := _common_format(self.formats, source, self.choices, self.quantizable)) != self.format:
            raise ConfigError(
                f"{self.choices[0][0].module} is {found.name} in these weights, but was {self.format.name} in those "
                "that the model was built for."
            )
        for slot, choice in enumerate(_contents(self.layer, held)):
            matrix = self.weight if self.layer is None else self.weight.of_slot(slot)
            if matrix.data.numel():
                yield _Read(partial(self.format.fill, source, self.choices[choice], matrix), matrix.nbytes, slot)


@dataclass(frozen=True)
class _Dequantized:
    target: Tensor
    formats: Formats
    piece: Piece

    def reads(self, source: Source, held: HeldExperts) -> Iterator[_Read]:
        yield _Read(partial(self._fill, source, self.formats.of(source, self.piece)), self.target.nbytes)

    def _fill(self, source: Source, format: StoredFormat) -> None:
        target = self.target
        stored = format.allocate(
            target.shape, [[self.piece]], lambda shape, dtype: target.new_empty(shape, dtype=dtype)
        )
        format.fill(source, [self.piece], stored)
        target.copy_(stored.dequantized(target.dtype))


def _common_format(
    formats: Formats, source: Source, matrices: Sequence[Sequence[Piece]], quantizable: bool
) -> StoredFormat:
    found = {formats.of(source, piece, quantizable): piece.module for pieces in matrices for piece in pieces}
    if len(found) > 1:
        modules = " and ".join(f"{module} is {format.name}" for format, module in found.items())
        raise ConfigError(f"{modules}, but they run as one GEMM. Use a checkpoint that stores them alike.")
    return next(iter(found))


class WeightStore:
    """Declaring a weight checks its tensors' names and shapes in `catalog`, and reads none of them.

    On the meta device that is all, which is how a model is checked and measured before it takes any memory.
    Weights that come from a `pool` are sealed, since its memory may be older than the store, or have been taken away.
    """

    def __init__(self, catalog: Source, formats: Formats, device: torch.device, pool: Allocate | None = None) -> None:
        self.formats, self.device = formats, device
        self.nbytes = self.loaded_bytes = 0  # with and without the buffers
        self.pool_bytes = 0  # that a pool must have
        self._pool = pool
        self.catalog = catalog
        self._declared: list[_Entry] = []

    def buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeros that count as part of the model, and that no source holds."""
        tensor = torch.zeros(shape, dtype=dtype, device=self.device)
        self.nbytes += tensor.nbytes
        return tensor

    def format_of(self, piece: Piece) -> StoredFormat:
        return self.formats.of(self.catalog, piece)

    def vector(self, name: str, size: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.joined_vector(VectorPiece(name, size, range(size)), dtype=dtype)

    def joined_vector(self, *pieces: VectorPiece, dtype: torch.dtype | None = None) -> Tensor:
        for piece in pieces:
            self.catalog.expect(piece.name, (piece.size,))
        tensor = self._room((sum(len(piece.part) for piece in pieces),), dtype or self.formats.unquantized.dtype)
        self._add(_Vector(tensor, pieces), [tensor])
        return tensor

    def table(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, bound: int | None = None) -> Tensor:
        """A whole tensor that is never quantised. With a `bound`, it holds indices below that."""
        self.catalog.expect(name, shape, bound is not None)
        self._add(_Table(tensor := self._room(shape, dtype), name, bound), [tensor])
        return tensor

    def matrix(self, *pieces: Piece, quantizable: bool = True) -> Weight:
        """The pieces, one below the other."""
        return self._declare((), [pieces], None, quantizable)

    def stack(self, *pieces: Piece) -> Weight:
        """[pieces, rows, columns]"""
        choices = [[piece] for piece in pieces]
        format = _common_format(self.formats, self.catalog, choices, True)
        weight = format.allocate((len(pieces), len(pieces[0].rows), len(pieces[0].columns)), choices, self._room)
        for slot, choice in enumerate(choices):
            matrix = weight.of_slot(slot)
            self._add(_Matrices(matrix, self.formats, format, [choice], None, True), matrix.tensors)
        return weight

    def experts(self, layer: int, slots: int, experts: Sequence[Sequence[Piece]]) -> Weight:
        """[slots, rows, columns]. Which of the experts are in the slots is decided by each `load`."""
        return self._declare((slots,), experts, layer, True)

    def dequantized_matrix(self, *pieces: Piece) -> Weight:
        """As `matrix`, but unquantised in memory, so the pieces' formats may differ."""
        heights = [len(piece.rows) for piece in pieces]
        data = self._room((sum(heights), len(pieces[0].columns)), self.formats.unquantized.dtype)
        for piece, target in zip(pieces, data.split(heights), strict=True):
            self.format_of(piece)
            self._add(_Dequantized(target, self.formats, piece), [target])
        return Weight(data)

    def matrix_in_any_formats(self, *pieces: Piece) -> Weight:
        """As `matrix` if the pieces are stored alike, and otherwise as `dequantized_matrix`."""
        alike = len(set(map(self.format_of, pieces))) == 1
        return self.matrix(*pieces) if alike else self.dequantized_matrix(*pieces)

    def check(self, source: Source) -> None:
        """Raises ConfigError unless `load` would accept the source. It reads no weight."""
        for entry in self._declared:
            list(entry.declared.reads(source, defaultdict(list)))

    def stale(self, held: HeldExperts, version: str) -> Slots:
        """What memory does not hold as a `load` of that version would leave it. Without seals, that is everything."""
        stale = {}
        for number, (_, layer, seals) in enumerate(self._declared):
            contents = _contents(layer, held)
            if slots := range(len(contents)) if seals is None else seals.broken(version, contents):
                stale[number] = frozenset(slots)
        return stale

    def expert_seals(self, layer: int) -> list[Tensor]:
        """Each is [slots, 1], and must move with the layer's experts."""
        return [each.seals.values[:, None] for each in self._declared if each.layer == layer and each.seals]

    def load(
        self,
        source: Source,
        held: HeldExperts,
        progress: Progress | None = None,
        version: str = "",
        only: Slots | None = None,
    ) -> int:
        """Overwrite weights where they are, so CUDA graphs stay valid. A source that does not fit changes nothing.

        Returns the bytes that it wrote.
        """
        numbers = range(len(self._declared)) if only is None else only
        reads = [
            (read, self._declared[number].seals)
            for number in numbers
            for read in self._declared[number].declared.reads(source, held)
            if only is None or read.slot in only[number]
        ]
        done, total = 0, sum(read.nbytes for read, _ in reads)
        # One thread's copies from the page cache are several times slower than PCIe.
        with ThreadPoolExecutor(torch.get_num_threads(), "load", self._enter_thread) as pool:
            for nbytes in pool.map(_run, reads):
                done += nbytes
                if progress is not None:
                    progress(done, total)
        for _, layer, seals in map(self._declared.__getitem__, numbers):
            if seals is not None:
                seals.renew(version, _contents(layer, held))
        return total

    def _room(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For what a source fills."""
        tensor = torch.zeros(shape, dtype=dtype, device=self.device) if self._pool is None else self._pool(shape, dtype)
        self.nbytes += tensor.nbytes
        self.loaded_bytes += tensor.nbytes
        self.pool_bytes += round_up(tensor.nbytes, ALIGNMENT)
        return tensor

    def _add(self, declared: _Declared, tensors: Sequence[Tensor], layer: int | None = None) -> None:
        slots = 1 if layer is None else len(tensors[0])
        self.pool_bytes += round_up(slots * torch.int64.itemsize, ALIGNMENT)
        seals = None if self._pool is None else Seals(self._pool((slots,), torch.int64), tensors)
        self._declared.append(_Entry(declared, layer, seals))

    def _enter_thread(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)

    def _declare(
        self, leading: tuple[int, ...], choices: Sequence[Sequence[Piece]], layer: int | None, quantizable: bool
    ) -> Weight:
        # Looking every expert up again would make a restart's pause grow with the model.
        looked_up = choices[:1] if self.catalog.checked else choices
        format = _common_format(self.formats, self.catalog, looked_up, quantizable)
        shape = *leading, sum(len(piece.rows) for piece in choices[0]), len(choices[0][0].columns)
        weight = format.allocate(shape, choices, self._room)
        self._add(_Matrices(weight, self.formats, format, choices, layer, quantizable), weight.tensors, layer)
        return weight


@torch.inference_mode()  # which is a property of the thread
def _run(sealed: tuple[_Read, Seals | None]) -> int:
    read, seals = sealed
    if seals is not None:
        seals.values[read.slot].zero_()  # a sum might not tell the new bytes from the old
    read.run()
    return read.nbytes
