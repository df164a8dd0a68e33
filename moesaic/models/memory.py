"""What a rank's shard of the model needs of memory, as its layers state it."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from moesaic.config.job import Job
from moesaic.config.workspace import StepBounds
from moesaic.kernels.reference import Kernels
from moesaic.models.build import DecoderBuilder
from moesaic.models.decoder import Decoder
from moesaic.models.layer import Layer
from moesaic.parallel.groups import Groups
from moesaic.weights.dummy import RandomWeights

RESIDUAL_COPIES = 6  # the stream, its norms, and the updates on their way to it


class MemoryNeeds(NamedTuple):
    weight_bytes: int
    layers: Sequence[Layer]  # on any device, the meta device too
    hidden_size: int
    dtype: torch.dtype

    @classmethod
    def of(cls, decoder: Decoder) -> Self:
        return cls(decoder.weights.nbytes, decoder.all_layers, decoder.spec.hidden_size, decoder.kernels.dtype)

    @classmethod
    def from_config(cls, job: Job, kernels: Kernels, rank: int) -> Self:
        """With no checkpoint to look at. Layers with one spec are then alike, so one of each is built."""
        meta, specs = torch.device("meta"), job.model.layers
        builder = DecoderBuilder(
            job, Groups.unconnected(job.layout, rank), kernels, RandomWeights(job.model, meta), meta
        )
        layers, repeated_bytes = [], 0
        for spec, count in Counter(specs).items():
            before = builder.weights.nbytes
            layers += [builder.layer(specs.index(spec))] * count
            repeated_bytes += (count - 1) * (builder.weights.nbytes - before)
        needs = cls.of(builder.decoder(layers))
        return needs._replace(weight_bytes=needs.weight_bytes + repeated_bytes)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(spec.bytes_per_token for layer in self.layers for spec in layer.attention.cache_specs())

    def workspace_bytes(self, step: StepBounds) -> int:
        """The most that a forward pass holds at once."""
        attention = [layer.attention.workspace(step) for layer in self.layers]
        mlp = [layer.mlp.workspace(step) for layer in self.layers]
        held = max(each.held for each in attention) + max(each.held for each in mlp)
        residual = RESIDUAL_COPIES * step.tokens * self.hidden_size * self.dtype.itemsize
        return max(each.scratch for each in attention + mlp) + held + residual
