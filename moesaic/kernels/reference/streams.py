"""DeepSeek-V4's hyper-connections: several residual streams, mixed around each half of a layer."""

from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant
from moesaic.kernels.reference.rows import RowOps, normalized


class Mixer(NamedTuple):
    """Makes a token's gates from its streams, in fp32: those of the block's input, of its output, and between streams.

    The mixer before the LM head has the first kind alone.
    """

    weight: Tensor  # [gates, streams * hidden size]
    bias: Tensor  # [gates]
    scales: Tensor  # one for each kind of gate
    sinkhorn_rounds: int
    eps: float


class StreamOps(RowOps):
    def mix_streams(
        self,
        streams: Tensor,
        update: PartialSum | None,
        gates: Tensor | None,
        mixer: Mixer,
        norm: Norm,
        quant: Quant | None,
    ) -> tuple[Tensor, Activations, Tensor | None]:
        """Write a block's update into the streams, [tokens, streams, hidden size], in place. Then read the next input.

        `gates` is [tokens, 1 + streams, streams]: how much of the update, and then of each old stream, goes to each new
        one. Returns the normed input, plain and in the form that `quant` names, and the gates for the next update.
        """
        if update is not None:
            assert gates is not None
            streams.copy_(gates.mT @ torch.cat([self.reduce(update)[:, None], streams], 1).float())
        values, count = streams.float(), streams.shape[1]
        flat = values.flatten(1)
        logits = flat @ mixer.weight.T * torch.rsqrt(flat.square().mean(1, keepdim=True) + norm.eps)
        shares = (logits[:, :count] * mixer.scales[0] + mixer.bias[:count]).sigmoid() + mixer.eps
        normed = normalized((shares[..., None] * values).sum(1).to(self.dtype), norm)
        following = None if len(mixer.bias) == count else _write_gates(logits[:, count:], mixer, count)
        return normed.to(self.dtype), self.quantize(normed, quant), following


def _write_gates(logits: Tensor, mixer: Mixer, count: int) -> Tensor:
    logits, bias = logits.unflatten(1, (1 + count, count)), mixer.bias[count:].view(1 + count, count)
    of_update = 2 * (logits[:, :1] * mixer.scales[1] + bias[:1]).sigmoid()
    between = (logits[:, 1:] * mixer.scales[2] + bias[1:]).softmax(2) + mixer.eps
    for axis in (1, *(2, 1) * (mixer.sinkhorn_rounds - 1)):  # towards rows and columns that all add up to one
        between = between / (between.sum(axis, keepdim=True) + mixer.eps)
    return torch.cat([of_update, between], 1)
