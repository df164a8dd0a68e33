"""RMSNorms that span all heads, in two steps, since the heads may be on several ranks.

`parts` is [split-K parts, tokens, queries + keys + values], and `widths` those of the queries and of the keys.
"""

import torch
from torch import Tensor

from moesaic.kernels.operands import Norm
from moesaic.kernels.reference.rows import RowOps, added


def _in_order(terms: Tensor, axis: int) -> Tensor:
    """The sum, with the same bits in any batch."""
    return terms.cumsum(axis).select(axis, -1)


class QkNormOps(RowOps):
    def qk_squares(self, parts: Tensor, widths: tuple[int, int]) -> Tensor:
        """[tokens, 2] fp32: the sums of the queries' squares and of the keys'."""
        queries, keys, _ = added(parts).split([*widths, widths[1]], 1)
        return torch.stack([_in_order(each * each, 1) for each in (queries, keys)], 1)

    def qk_normalized(
        self, parts: Tensor, widths: tuple[int, int], squares: Tensor, counts: tuple[int, int], norm: Norm
    ) -> Tensor:
        """`squares` is [ranks, tokens, 2], over `counts` values in all. The values pass through."""
        *normed, values = added(parts).split([*widths, widths[1]], 1)
        for side, gain in enumerate(norm.weight.split(list(widths))):
            mean = _in_order(squares[..., side, None], 0) / counts[side]
            normed[side] = normed[side] / (mean + norm.eps).sqrt() * gain
        return torch.cat([*normed, values], 1).to(self.dtype)
