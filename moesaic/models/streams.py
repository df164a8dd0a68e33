"""DeepSeek-V4's residual: several streams, of which each block reads a mixture and to which it adds by gates."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant
from moesaic.kernels.reference.streams import Mixer
from moesaic.models.residual import ReplicatedResidual, Residual


@dataclass(kw_only=True)
class StreamResidual(Residual):
    """`stream` is [this rank's tokens, streams, hidden size]."""

    mixers: Iterator[Mixer]  # one for each norm that will read the streams
    keeps_streams: bool  # whether they follow each final state in its row, for the MTP layer
    _gates: Tensor | None = None

    def _add_rms_norm(self, update: PartialSum | None, norm: Norm, quant: Quant | None) -> tuple[Tensor, Activations]:
        mixer = next(self.mixers)
        plain, x, self._gates = self.kernels.mix_streams(self.stream, update, self._gates, mixer, norm, quant)
        is_final = self._gates is None
        return torch.cat([plain, self.stream.flatten(1)], 1) if is_final and self.keeps_streams else plain, x


class ReplicatedStreamResidual(ReplicatedResidual, StreamResidual):
    """For plain TP."""
