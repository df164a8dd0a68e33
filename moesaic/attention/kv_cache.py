"""The paged KV cache. A layer names the tensors that it wants, and all of them share one page table."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

KV = "kv"  # the tensor that every layer has


class CacheSpec(NamedTuple):
    """A tensor of [KV slots, width]. A token's slot is its page times the page size, plus its place in that page."""

    name: str
    width: int
    dtype: torch.dtype

    @property
    def bytes_per_token(self) -> int:
        return self.width * self.dtype.itemsize


class KvCache:
    """`pages` includes page 0, which takes the writes of padding."""

    def __init__(self, layers: Sequence[Sequence[CacheSpec]], pages: int, page_size: int, device: torch.device) -> None:
        self.pages, self.page_size = pages, page_size
        # Like tensors are allocated together, since the allocator rounds each allocation up.
        unclaimed = {
            spec: iter(torch.empty(count, pages * page_size, spec.width, dtype=spec.dtype, device=device))
            for spec, count in Counter(spec for specs in layers for spec in specs).items()
        }
        self._layers = [{spec.name: next(unclaimed[spec]) for spec in specs} for specs in layers]

    def layer(self, index: int) -> Mapping[str, Tensor]:
        return self._layers[index]

    def page_views(self) -> list[Tensor]:
        """Every tensor, as [pages, values in a page]. Row p of each is all that page p holds."""
        return [tensor.view(self.pages, -1) for layer in self._layers for tensor in layer.values()]

    @property
    def nbytes(self) -> int:
        return sum(view.nbytes for view in self.page_views())
