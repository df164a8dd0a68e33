"""Speculative decoding's bookkeeping. All of it is bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.launcher import Launcher, await_inputs
from moesaic.kernels.gpu.pieces import SPAN_END
from moesaic.kernels.operands import KvSplits, SamplingMetadata, Tokens
from moesaic.kernels.reference import speculation

NO_DRAFT = constexpr(speculation.NO_DRAFT)
SHORTEST, LONGEST = constexpr(speculation.SHORTEST_NGRAM), constexpr(speculation.LONGEST_NGRAM)
RUN = constexpr(16)  # holds a token and its drafts
TOKEN_BLOCK, TEXT_BLOCK = constexpr(256), constexpr(4096)


@triton.jit(do_not_specialize=["count", "paged"])
def _shift(
    rows: tensor, positions: tensor, spans: tensor, of_token: tensor, shifts: tensor, count: tensor, paged: tensor,
    PDL: constexpr,
) -> None:
    tokens = tl.program_id(0) * TOKEN_BLOCK + tl.arange(0, TOKEN_BLOCK)
    await_inputs(PDL)
    amounts = tl.load(shifts + tl.load(rows + tokens, tokens < count, 0), tokens < count, 0)
    tl.store(positions + tokens, tl.load(positions + tokens, amounts != 0, 0) + amounts, amounts != 0)
    first, end = tl.load(of_token + tokens, tokens < paged, 0), tl.load(of_token + tokens + 1, tokens < paged, 0)
    last_end, lengthened = spans + 4 * (end - 1) + SPAN_END, (end > first) & (amounts != 0)
    tl.store(last_end, tl.load(last_end, lengthened, 0) + amounts, lengthened)


@triton.jit(do_not_specialize=["drafts"])
def _match(
    token_table: tensor, table_stride: tensor, newest: tensor, shifts: tensor, drafts: tensor, PDL: constexpr
) -> None:
    await_inputs(PDL)
    row = tl.load(newest + 2 * tl.program_id(0))
    last = tl.load(newest + 2 * tl.program_id(0) + 1) + tl.load(shifts + row)
    text = token_table + row.to(tl.int64) * table_stride
    # A key ranks a match by its length, and then by where it ends.
    keys = tl.zeros((TEXT_BLOCK,), tl.int64)
    for start in range(0, last, TEXT_BLOCK):
        ends = start + tl.arange(0, TEXT_BLOCK)
        matching, lengths = ends < last, tl.zeros((TEXT_BLOCK,), tl.int64)
        for back in tl.static_range(LONGEST):
            inside = (ends < last) & (ends >= back)
            wanted = tl.load(text + last - back, last >= back, 0)
            matching = matching & inside & (tl.load(text + ends - back, inside, 0) == wanted)
            lengths += matching.to(tl.int64)
        keys = tl.maximum(keys, (lengths << 32) + ends)
    best, steps = tl.max(keys), tl.arange(0, RUN)
    end, found = (best & 0x7FFFFFFF).to(tl.int32), (best >> 32) >= SHORTEST
    following = tl.load(text + end + 1 + steps % tl.maximum(last - end, 1), (steps < drafts) & found, NO_DRAFT)
    tl.store(text + last + 1 + steps, following, steps < drafts)


@triton.jit
def _accept(
    tokens: tensor, drafts: tensor, runs: tensor, integers: tensor, cursors: tensor, lasts: tensor, PDL: constexpr
) -> None:
    run, steps = tl.program_id(0), tl.arange(0, RUN)
    await_inputs(PDL)
    first, drafted = tl.load(runs + 2 * run), steps < tl.load(runs + 2 * run + 1) - 1
    agreed = drafted & (tl.load(tokens + first + steps, drafted, 0) == tl.load(drafts + first + steps, drafted, 0))
    last = first + tl.min(tl.where(agreed, RUN, steps))
    tl.store(lasts + run, last)
    tl.store(cursors + tl.load(integers + 5 * last), tl.load(integers + 5 * last + 1))


class GpuSpeculationOps(speculation.SpeculationOps):
    launch: Launcher

    def shift_tokens(self, tokens: Tokens, kv_splits: KvSplits, shifts: Tensor) -> None:
        count = len(tokens.rows)
        self.launch(
            _shift, (ceil_div(count, TOKEN_BLOCK.value),), tokens.rows, tokens.positions, kv_splits.spans,
            kv_splits.of_token, shifts, count, len(kv_splits.of_token) - 1,
        )

    def draft_ngrams(self, token_table: Tensor, newest: Tensor, shifts: Tensor, drafts: int) -> None:
        self.launch(_match, (len(newest),), token_table, token_table.stride(0), newest, shifts, drafts, num_warps=16)

    def accept_drafts(
        self, tokens: Tensor, drafts: Tensor, runs: Tensor, sampling: SamplingMetadata, cursors: Tensor
    ) -> Tensor:
        # Zeros, since a launch that only compiles must still leave indices that can be used.
        lasts = torch.zeros(len(runs), dtype=torch.int32, device=tokens.device)
        self.launch(_accept, (len(runs),), tokens, drafts, runs, sampling.integers, cursors, lasts, num_warps=1)
        return lasts
