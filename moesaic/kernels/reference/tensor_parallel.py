"""Operations for ranks that hold the same tokens, and a share of the experts or of the vocabulary."""

import torch
from torch import Tensor

from moesaic.kernels.operands import Routing, SamplingMetadata
from moesaic.kernels.reference.sampling import _gumbel


class TensorParallelOps:
    def keep_slots(self, routing: Routing, held: range) -> Routing:
        """Slots in `held` are numbered from 0, and others become padding."""
        slots, weights, _ = routing
        elsewhere = (slots < held.start) | (slots >= held.stop)
        return Routing((slots - held.start).masked_fill(elsewhere, -1), weights.masked_fill(elsewhere, 0))

    def shard_winners(self, logits: Tensor, sampling: SamplingMetadata, first_id: int, widest: int) -> Tensor:
        """The first half of `sample`, for draws with no top-k, top-p or min-p, on the logits from `first_id` on.

        Returns [draws, blocks, 3]: a block's largest logit (infinity for a NaN), its best score, and whose that is.
        `widest` is the most logits in any rank's shard, which gives all ranks as many blocks.
        """
        scores = logits.clone()
        _, positions, _, seed_lows, seed_highs = sampling.integers.long().unbind(1)
        for draw, temperature in enumerate(sampling.floats[:, 0].tolist()):
            if temperature > 0:
                noise = _gumbel(seed_lows[draw], seed_highs[draw], positions[draw], first_id + logits.shape[1])
                scores[draw] = logits[draw] / temperature + noise[first_id:]
        best, tokens = scores.max(1)
        peaks = logits.masked_fill(logits.isnan(), torch.inf).amax(1)
        return torch.stack([peaks, best, (tokens + first_id).float()], 1)[:, None]

    def choose_winner(self, winners: Tensor, sampling: SamplingMetadata, token_table: Tensor) -> Tensor:
        """The second half, from all ranks' winners: [ranks, draws, blocks, 3]."""
        peaks, scores, ids = winners.transpose(0, 1).flatten(1, 2).unbind(2)
        tokens, finite = ids.gather(1, scores.argmax(1, keepdim=True))[:, 0].int(), peaks.amax(1).isfinite()
        token_table[sampling.rows, sampling.positions] = tokens * finite
        return tokens.masked_fill(~finite, -1)
