"""What a rank's shard of the model needs of memory, as its layers state it."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from moesaic.attention.kv_cache import RingRoom
from moesaic.config.job import Job
from moesaic.config.model import LayerSpec
from moesaic.config.workspace import StepBounds, Workspace
from moesaic.kernels.reference import Kernels
from moesaic.models.build import DecoderBuilder
from moesaic.models.decoder import Decoder
from moesaic.models.layer import Layer
from moesaic.moe.block import Moe
from moesaic.parallel.groups import Groups
from moesaic.weights.dummy import RandomWeights

RESIDUAL_COPIES = 6  # the stream, its norms, and the updates on their way to it
STREAM_COPIES = 4  # of each further stream, which is updated in place: itself, and what a drafter makes of it


class MemoryNeeds(NamedTuple):
    weight_bytes: int
    layers: Sequence[Layer]  # on any device, the meta device too
    residual_values: int  # held for a token
    dtype: torch.dtype
    pool_bytes: int = 0  # see `WeightStore`

    @classmethod
    def of(cls, decoder: Decoder) -> Self:
        streams = decoder.spec.streams.count if decoder.spec.streams else 1
        width = decoder.spec.hidden_size * (RESIDUAL_COPIES + STREAM_COPIES * (streams - 1))
        return cls(decoder.weights.nbytes, decoder.all_layers, width, decoder.kernels.dtype, decoder.weights.pool_bytes)

    @classmethod
    def from_config(cls, job: Job, kernels: Kernels, rank: int) -> Self:
        """With no checkpoint to look at. Of layers with one spec and the same formats, only one is built."""
        meta, quantization = torch.device("meta"), job.model.quantization
        source = RandomWeights(job.model, meta)
        builder = DecoderBuilder(job, Groups.unconnected(job.layout, rank), kernels, source, meta)
        modules: dict[LayerSpec, list[str]] = {}  # below the layer; one expert stands for all
        built: dict[object, tuple[Layer, int]] = {}
        layers, repeated_bytes = [], 0

        def kind(index: int, spec: LayerSpec) -> object:
            prefix = job.model.layer_name(index)
            return spec, *(quantization.scheme_of(prefix + name) for name in modules.get(spec, ()))

        for index, spec in enumerate(job.model.layers):
            if kind(index, spec) in built:
                layer, nbytes = built[kind(index, spec)]
                repeated_bytes += nbytes
            else:
                before, known = builder.weights.nbytes, len(source.modules)
                layer, names = builder.layer(index), list(source.modules)[known:]
                names = [name.removeprefix(job.model.layer_name(index)) for name in names]
                modules[spec] = [name for name in names if not re.search(r"experts\.[1-9]", name)]
                built[kind(index, spec)] = layer, builder.weights.nbytes - before
            layers.append(layer)
        needs = cls.of(builder.decoder(layers))
        return needs._replace(weight_bytes=needs.weight_bytes + repeated_bytes, pool_bytes=0)

    @property
    def kv_bytes_per_token(self) -> int:
        return math.ceil(sum(spec.bytes_per_token for layer in self.layers for spec in layer.attention.cache_specs()))

    def ring_bytes(self, room: RingRoom) -> int:
        return sum(spec.nbytes(room) for layer in self.layers for spec in layer.attention.ring_specs())

    def workspace_bytes(self, step: StepBounds, routed_experts: bool = True) -> int:
        """The most that a forward pass holds at once."""
        attention = [layer.attention.workspace(step) for layer in self.layers]
        blocks = [layer.mlp for layer in self.layers if routed_experts or not isinstance(layer.mlp, Moe)]
        mlp = [Workspace(0), *(block.workspace(step) for block in blocks)]
        held = max(each.held for each in attention) + max(each.held for each in mlp)
        residual = step.tokens * self.residual_values * self.dtype.itemsize
        return max(each.scratch for each in attention + mlp) + held + residual
