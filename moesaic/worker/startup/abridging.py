"""A step that only readies kernels need not run the layers that are like earlier ones."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor

from moesaic.attention.kv_cache import KvCache
from moesaic.models.decoder import Decoder
from moesaic.models.layer import Layer


def _outline(part: object) -> object:
    """All that can decide which kernels it launches. Triton compiles anew for an address off a multiple of 16."""
    if isinstance(part, Tensor):
        return part.shape, part.dtype, part.storage_offset() * part.itemsize % 16 == 0
    if dataclasses.is_dataclass(part):
        return type(part), *(_outline(getattr(part, field.name)) for field in dataclasses.fields(part))
    if isinstance(part, Mapping):
        return _outline(tuple(part.items()))
    return tuple(map(_outline, part)) if isinstance(part, tuple | list) else part


def distinct_layers(decoder: Decoder, kv_cache: KvCache) -> list[Layer]:
    """A layer's first norm adds up the results of the layer before, so it is pairs of neighbours that must differ."""
    layers = decoder.layers
    if decoder.dspark is not None:  # it reads the outputs of certain layers
        return layers
    outlines = [_outline((dataclasses.replace(each, index=0), kv_cache.layer(each.index))) for each in layers]
    firsts: dict[object, int] = {}
    for place in range(1, len(layers)):
        firsts.setdefault((outlines[place - 1], outlines[place]), place)
    kept = {0, *firsts.values(), *(place - 1 for place in firsts.values())}
    return [layers[place] for place in sorted(kept)]


@contextmanager
def running_only(decoder: Decoder, layers: list[Layer]) -> Iterator[None]:
    whole, decoder.layers = decoder.layers, layers
    try:
        yield
    finally:
        decoder.layers = whole
