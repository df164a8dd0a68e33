"""Speculative decoding's bookkeeping, which stays on the device so that the host never waits to hear which drafts were
accepted."""

import torch
from torch import Tensor

from moesaic.kernels.operands import SPAN_END, KvSplits, SamplingMetadata, Tokens

NO_DRAFT = -2  # in the token table. It embeds as zeros, and no draw equals it, not even a NaN's -1
SHORTEST_NGRAM, LONGEST_NGRAM = 2, 8


class SpeculationOps:
    def shift_tokens(self, tokens: Tokens, kv_splits: KvSplits, shifts: Tensor) -> None:
        """Move each token on by its row's entry in `shifts`, and lengthen its last split to match. In place."""
        amounts = shifts[tokens.rows]
        tokens.positions.add_(amounts)
        paged = (kv_splits.of_token[1:] > kv_splits.of_token[:-1]).nonzero()[:, 0]
        kv_splits.spans[kv_splits.of_token[paged + 1] - 1, SPAN_END] += amounts[paged]

    def draft_ngrams(self, token_table: Tensor, newest: Tensor, shifts: Tensor, drafts: int) -> None:
        """Append to rows what followed the longest, and then the latest, earlier occurrence of their last tokens.

        `newest` is [requests, 2]: the row, and the position of its last token before the shift. A continuation that
        reaches that token repeats.
        """
        for row, position in newest.tolist():
            last = position + int(shifts[row])
            text = token_table[row, : last + 1]
            matching, lengths = torch.ones_like(text[:-1], dtype=torch.bool), torch.zeros_like(text[:-1])
            for back in range(min(LONGEST_NGRAM, last)):
                matching[:back] = False
                matching[back:] &= text[: last - back] == text[last - back]
                lengths += matching
            continuation = text.new_full((drafts,), NO_DRAFT)
            if last and lengths.max() >= SHORTEST_NGRAM:
                end = int((lengths == lengths.max()).nonzero()[-1])
                continuation = text[end + 1 + torch.arange(drafts) % (last - end)]
            token_table[row, last + 1 : last + 1 + drafts] = continuation

    def accept_drafts(
        self, tokens: Tensor, drafts: Tensor, runs: Tensor, sampling: SamplingMetadata, cursors: Tensor
    ) -> Tensor:
        """Returns each run's last draw that stands: the first that differs from the draft it replaced, or its last.

        `runs` is [runs, 2]: the first draw, and how many. That draw's position goes to its row's entry in `cursors`.
        """
        lasts = []
        for first, count in runs.tolist():
            span = range(first, first + count - 1)
            lasts.append(next((draw for draw in span if tokens[draw] != drafts[draw]), span.stop))
        cursors[sampling.rows[lasts]] = sampling.positions[lasts]
        return tokens.new_tensor(lasts)
