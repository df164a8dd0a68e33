"""The KV cache. A layer names the tensors that it wants: paged ones, which all share one page table, and rings, which
belong to a request's row."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.weights.formats import Allocate

KV = "kv"  # the tensor that every layer has


class CacheSpec(NamedTuple):
    """A tensor of [KV slots, width]. A token's slot is its page times the page size, plus its place in that page."""

    name: str
    width: int
    dtype: torch.dtype
    ratio: int = 1  # tokens that share a slot
    heads: range = range(1)  # the model's KV heads that share the width equally. Ranks with the same hold the same KV

    @property
    def bytes_per_token(self) -> float:
        return self.width * self.dtype.itemsize / self.ratio


class RingSpec(NamedTuple):
    """A tensor of [rows, length, width], which has each request's position p at p modulo the length."""

    name: str
    width: int
    dtype: torch.dtype
    reach: int  # the positions that a token reads, with its own
    kept: int  # those before a page's end that later tokens read, and that a snapshot therefore holds

    def nbytes(self, room: "RingRoom") -> int:
        return (room.rows * (self.reach + room.slack) + room.snapshots * self.kept) * self.width * self.dtype.itemsize


class Stack(NamedTuple):
    """One tensor of all the layers that have it, as a copy sees it."""

    kind: str  # the same in every layout
    words: Tensor  # [layers, pages or snapshots, slots, heads, words]
    heads: range
    of_snapshots: bool
    layers: Sequence[int]  # of a paged one: which of the model's it has

    @classmethod
    def of(cls, name: str, values: Tensor, heads: range, of_snapshots: bool, layers: Sequence[int] = ()) -> "Stack":
        """From [layers, pages or snapshots, slots, width]."""
        values = values.unflatten(3, (len(heads), -1))
        depth, _, slots, _, width = values.shape
        word = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[math.gcd(width * values.itemsize, 8)]
        kind = f"{name} [{depth}, {slots}, {width}] {str(values.dtype).removeprefix('torch.')}"
        return cls(kind, values.view(word), heads, of_snapshots, layers)


class RingRoom(NamedTuple):
    rows: int = 0
    slack: int = 0  # positions that may be written beyond one that is then run again
    snapshots: int = 0


class Rings:
    """All layers' rings, and the snapshots that let another request go on from a page's end."""

    def __init__(self, layers: Sequence[Sequence[RingSpec]], room: RingRoom, device: torch.device) -> None:
        self._stacks: dict[RingSpec, tuple[Tensor, Tensor]] = {}
        for spec, count in Counter(spec for specs in layers for spec in specs).items():
            rings = torch.empty(count, room.rows, spec.reach + room.slack, spec.width, dtype=spec.dtype, device=device)
            self._stacks[spec] = rings, rings.new_empty(count, room.snapshots, spec.kept, spec.width)
        unclaimed = {spec: iter(rings) for spec, (rings, _) in self._stacks.items()}
        self.layers = [{spec.name: next(unclaimed[spec]) for spec in specs} for specs in layers]

    def copy(self, copies: Tensor, *, save: bool) -> None:
        """From rows to snapshots, or back. `copies` is [copies, 3]: the row, the snapshot, and the page's end."""
        rows, slots, ends = copies.T
        for spec, (rings, snapshots) in self._stacks.items():
            places = (ends[:, None] + torch.arange(-spec.kept, 0, device=ends.device)) % rings.shape[2]
            if save:
                snapshots[:, slots] = rings[:, rows[:, None], places]
            else:
                rings[:, rows[:, None], places] = snapshots[:, slots]

    def stacks(self) -> list[Stack]:
        return [Stack.of(spec.name, kept, range(1), True) for spec, (_, kept) in self._stacks.items() if kept.numel()]

    def tensors(self) -> list[Tensor]:
        return [tensor for pair in self._stacks.values() for tensor in pair]


class KvCache:
    """`pages` includes page 0, which takes the writes of padding."""

    def __init__(
        self,
        layers: Sequence[Sequence[CacheSpec]],
        pages: int,
        page_size: int,
        device: torch.device,
        rings: Rings,
        pool: Allocate | None = None,
    ) -> None:
        self.pages, self.page_size, self.rings = pages, page_size, rings
        allocate = pool or (lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device))
        self._owners = {spec: [n for n, own in enumerate(layers) if spec in own] for specs in layers for spec in specs}
        # Like tensors are allocated together, since the allocator rounds each allocation up.
        self._stacks = {
            spec: allocate((len(owners), pages * page_size // spec.ratio, spec.width), spec.dtype)
            for spec, owners in self._owners.items()
        }
        unclaimed = {spec: iter(stack) for spec, stack in self._stacks.items()}
        self._paged = [{spec.name: next(unclaimed[spec]) for spec in specs} for specs in layers]
        self._layers = [paged | own for paged, own in zip(self._paged, rings.layers, strict=True)]
        # While pages are being loaded, this makes the step wait for those of the layers up to one.
        self.await_load: Callable[[int], None] | None = None

    def layer(self, index: int) -> Mapping[str, Tensor]:
        if self.await_load is not None:
            self.await_load(index)
        return self._layers[index]

    def finish_load(self) -> None:
        self.layer(len(self._layers) - 1)
        self.await_load = None

    def stacks(self) -> list[Stack]:
        """All that a page or a snapshot holds, in the same order on every rank."""
        return [
            Stack.of(spec.name, stack.unflatten(1, (self.pages, -1)), spec.heads, False, self._owners[spec])
            for spec, stack in self._stacks.items()
        ] + self.rings.stacks()

    def page_views(self) -> list[Tensor]:
        """Every paged tensor, as [pages, values in a page]. Row p of each is all that page p holds."""
        return [tensor.view(self.pages, -1) for layer in self._paged for tensor in layer.values()]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.page_views(), *self.rings.tensors()))
