"""DeepSeek-V4's residual: several streams, of which each block reads a mixture and to which it adds by gates."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant
from moesaic.kernels.reference.streams import Mixer
from moesaic.models.residual import ReplicatedResidual, Residual


@dataclass(kw_only=True)
class StreamResidual(Residual):
    """`stream` is [this rank's tokens, streams, hidden size]. What a drafter reads follows each token's final state."""

    mixers: Sequence[Mixer]  # one for each norm that will read the streams
    keeps_streams: bool  # the last layer's, for the MTP layer
    tapped: Collection[int]  # the layers after which DSpark wants the streams' mean
    _reads: int = 0
    _gates: Tensor | None = None
    _kept: list[Tensor] = field(default_factory=list)

    def _add_rms_norm(
        self, update: PartialSum | None, norm: Norm, quant: Quant | None, wants_plain: bool
    ) -> tuple[Tensor, Activations]:
        mixer = self.mixers[self._reads]
        plain, x, self._gates = self.kernels.mix_streams(self.stream, update, self._gates, mixer, norm, quant)
        if self._reads % 2 == 0 and self._reads // 2 - 1 in self.tapped:
            self._kept.append(self.stream.mean(1))
        self._reads += 1
        return plain, x

    def _final(self, norm: Norm) -> Tensor:
        hidden = super()._final(norm)
        kept = [self.stream.flatten(1)] if self.keeps_streams else self._kept
        if not len(hidden):  # attention's norms were skipped, and so were some of the taps
            kept = kept if self.keeps_streams else [hidden] * len(self.tapped)
        return torch.cat([hidden, *kept], 1) if kept else hidden


class ReplicatedStreamResidual(ReplicatedResidual, StreamResidual):
    """For plain TP."""
