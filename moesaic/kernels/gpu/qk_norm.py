"""RMSNorms that span all heads. Bound by latency in decode, and by memory in prefill."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.launcher import await_inputs
from moesaic.kernels.gpu.pieces import load_parts
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Norm
from moesaic.kernels.reference.qk_norm import QkNormOps

BLOCK = 1024


@triton.jit(do_not_specialize=["tokens"])
def _qk_squares(
    parts: tensor, out: tensor, tokens: tensor, PARTS: constexpr, QUERIES: constexpr, KEYS: constexpr, PDL: constexpr
) -> None:
    WIDTH: constexpr = QUERIES + 2 * KEYS
    token, columns = tl.program_id(0), tl.arange(0, triton.next_power_of_2(QUERIES + KEYS))
    await_inputs(PDL)
    values = load_parts(parts + token.to(tl.int64) * WIDTH + columns, columns < QUERIES + KEYS, tokens * WIDTH, PARTS)
    tl.store(out + 2 * token, tl.sum(tl.where(columns < QUERIES, values * values, 0.0)))
    tl.store(out + 2 * token + 1, tl.sum(tl.where(columns < QUERIES, 0.0, values * values)))


@triton.jit(do_not_specialize=["tokens"])
def _qk_normalized(
    parts: tensor, squares: tensor, gains: tensor, out: tensor, tokens: tensor, eps: tensor, PARTS: constexpr,
    RANKS: constexpr, QUERIES: constexpr, KEYS: constexpr, ALL_QUERIES: constexpr, ALL_KEYS: constexpr,
    BLOCK: constexpr, PDL: constexpr,
) -> None:
    WIDTH: constexpr = QUERIES + 2 * KEYS
    token, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_query, is_normed, places = columns < QUERIES, columns < QUERIES + KEYS, token.to(tl.int64) * WIDTH + columns
    gain = tl.load(gains + columns, is_normed, 0.0).to(tl.float32)
    await_inputs(PDL)
    total = load_parts(squares + 2 * token + tl.where(is_query, 0, 1), is_normed, 2 * tokens, RANKS)
    factor = tl.where(is_normed, tl.rsqrt(total / tl.where(is_query, ALL_QUERIES, ALL_KEYS) + eps) * gain, 1.0)
    tl.store(out + places, load_parts(parts + places, columns < WIDTH, tokens * WIDTH, PARTS) * factor, columns < WIDTH)


class GpuQkNormOps(GpuRowOps, QkNormOps):
    def qk_squares(self, parts: Tensor, widths: tuple[int, int]) -> Tensor:
        count = parts.shape[1]
        out = torch.empty(count, 2, dtype=torch.float32, device=self.device)
        self.launch(
            _qk_squares, (count,), parts, out, count, PARTS=len(parts), QUERIES=widths[0], KEYS=widths[1], num_warps=8
        )
        return out

    def qk_normalized(
        self, parts: Tensor, widths: tuple[int, int], squares: Tensor, counts: tuple[int, int], norm: Norm
    ) -> Tensor:
        _, count, width = parts.shape
        out = self.empty_activations(count, width).data
        self.launch(
            _qk_normalized, (count, ceil_div(width, BLOCK)), parts, squares, norm.weight, out, count, norm.eps,
            PARTS=len(parts), RANKS=len(squares), QUERIES=widths[0], KEYS=widths[1], ALL_QUERIES=counts[0],
            ALL_KEYS=counts[1], BLOCK=BLOCK,
        )
        return out
