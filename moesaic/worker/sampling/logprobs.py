"""Log-probabilities of chosen or given tokens, with those of the likeliest tokens."""

from typing import NamedTuple

from torch import Tensor

from moesaic.kernels.reference import Kernels
from moesaic.protocol.sampling import TokenLogprobs
from moesaic.worker.staging import download


class Scores(NamedTuple):
    """On their way to the host."""

    rows: list[int]  # the request that each entry belongs to
    num_top_logprobs: list[int]  # how many each asked for
    own: Tensor
    top_ids: Tensor
    top_logprobs: Tensor

    @staticmethod
    def start(
        kernels: Kernels, logprobs: Tensor, tokens: Tensor, rows: list[int], num_top_logprobs: list[int]
    ) -> "Scores":
        own = logprobs.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0]
        top_logprobs, top_ids = kernels.likeliest(logprobs, max(num_top_logprobs))
        return Scores(rows, num_top_logprobs, download(own), download(top_ids), download(top_logprobs))


def by_row(batches: list[Scores]) -> dict[int, list[TokenLogprobs]]:
    found: dict[int, list[TokenLogprobs]] = {}
    for scores in batches:
        columns = (
            scores.rows,
            scores.num_top_logprobs,
            scores.own.tolist(),
            scores.top_ids.tolist(),
            scores.top_logprobs.tolist(),
        )
        for row, num_top_logprobs, own, ids, logprobs in zip(*columns, strict=True):
            found.setdefault(row, []).append(TokenLogprobs(own, ids[:num_top_logprobs], logprobs[:num_top_logprobs]))
    return found
