"""Choosing tokens by the Gumbel-max rule, with noise that depends on (seed, position, token) alone."""

import torch
from torch import Tensor

from moesaic.kernels.operands import SamplingMetadata

# A 32-bit mixing function: multiplications by odd constants between xor-shifts.
MIX_FIRST, MIX_SECOND = 0x21F0AAAD, 0x735A2D97
WORD = 0xFFFFFFFF


def _mixed(words: Tensor) -> Tensor:
    words = words & WORD
    words = ((words ^ (words >> 16)) * MIX_FIRST) & WORD
    words = ((words ^ (words >> 15)) * MIX_SECOND) & WORD
    return words ^ (words >> 15)


def _gumbel(seed_low: Tensor, seed_high: Tensor, position: Tensor, vocabulary: int) -> Tensor:
    first = _mixed(_mixed(seed_low) + position)
    second = _mixed(_mixed(seed_high + first) ^ seed_low)
    words = _mixed(_mixed(torch.arange(vocabulary, device=position.device) + first) ^ second)
    uniform = ((words.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _truncated(scaled: Tensor, top_k: int, top_p: float, min_p: float) -> Tensor:
    """Top-k, then top-p of what is left, then min-p. Tokens that tie are kept or dropped together."""
    if 0 < top_k < len(scaled):
        scaled = scaled.masked_fill(scaled < scaled.topk(top_k).values[-1], -torch.inf)
    if top_p < 1:
        ranked = scaled.sort(descending=True).values
        kept = int((ranked.softmax(0).double().cumsum(0)[:-1] < top_p).sum())
        scaled = scaled.masked_fill(scaled < ranked[kept], -torch.inf)
    return scaled.masked_fill(scaled.exp() < min_p, -torch.inf)


class SamplingOps:
    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def likeliest(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Each row's largest values, and their tokens."""
        values, tokens = logprobs.topk(count, dim=1)
        return values, tokens

    def sample(self, logits: Tensor, sampling: SamplingMetadata, token_table: Tensor) -> Tensor:
        """Draw a token for each row of fp32 logits and put it in the token table.

        Returns the tokens. A row with a NaN, or with no finite maximum, returns -1 and puts 0 in the table.
        """
        peaks, tokens = logits.max(1)
        finite = peaks.isfinite()
        rows, positions, top_ks, seed_lows, seed_highs = sampling.integers.long().unbind(1)
        for draw, (temperature, top_p, min_p) in enumerate(sampling.floats.tolist()):
            if temperature > 0 and finite[draw]:
                scaled = _truncated((logits[draw] - peaks[draw]) / temperature, int(top_ks[draw]), top_p, min_p)
                noise = _gumbel(seed_lows[draw], seed_highs[draw], positions[draw], len(scaled))
                tokens[draw] = (scaled + noise).argmax()
        token_table[rows, positions] = (tokens * finite).int()
        return tokens.masked_fill(~finite, -1).int()
