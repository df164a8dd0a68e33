"""DeepSeek-V4's attention, over a sliding window and compressed entries.

No shape here depends on a tensor's values, and the host reads none. Whatever is masked may hold NaNs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm

from moesaic.arithmetic import ceil_div, round_up
from moesaic.kernels.operands import FP8, Activations, Norm, Quant, Rotary, Tokens
from moesaic.kernels.reference.rows import RowOps, added, dequantized, normalized, quantized

SLAB_VALUES = 1 << 24  # tokens score and attend a slab at a time, which holds about this many values or one token
SCORED_TOKENS = 128  # the fewest in a GPU's slab of the indexer's scores, so that a decode step fills its SMs at once
ENTRY_QUANT = Quant(64, power_of_two=True)
E8M0_BIAS = 127


class RunTokens(NamedTuple):
    """A step's tokens, with each run's side by side. A row has at most one run."""

    tokens: Tokens
    before: Tensor  # [tokens] how many of its run come before each
    after: Tensor  # [tokens]
    shared: Tensor  # [tokens] the position up to which the request's pages are another's, and so are not written


class EntryFormat(NamedTuple):
    """How the cache holds a vector. Packed, it is bytes: FP8 values, the `exact` last ones in bfloat16, E8M0 scales."""

    size: int
    exact: int
    dtype: torch.dtype  # uint8 if packed

    @property
    def width(self) -> int:
        if self.dtype != torch.uint8:
            return self.size
        # Triton may load 16 bytes at a time even from entries that stand a multiple of 8 apart.
        return round_up(self.size + self.exact + ceil_div(self.size - self.exact, ENTRY_QUANT.group), 16)

    def encode(self, values: Tensor) -> Tensor:
        """Of [rows, size]."""
        if self.dtype != torch.uint8:
            return values.to(self.dtype)
        rounded, exact = values.split([self.size - self.exact, self.exact], 1)
        data, scale, _ = quantized(rounded, ENTRY_QUANT)
        assert scale is not None
        parts = data.view(torch.uint8), exact.bfloat16().contiguous().view(torch.uint8), scale.log2() + E8M0_BIAS
        packed = torch.cat([part.to(torch.uint8) for part in parts], 1)
        return pad(packed, (0, self.width - packed.shape[1]))

    def decode(self, stored: Tensor) -> Tensor:
        """In fp32, with any leading axes."""
        if self.dtype != torch.uint8:
            return stored.float()
        rows, rounded, end = stored.flatten(0, -2), self.size - self.exact, self.size + self.exact
        scale = (rows[:, end:].float() - E8M0_BIAS).exp2()
        values = dequantized(Activations(rows[:, :rounded].view(FP8), scale, ENTRY_QUANT))
        if self.exact:
            values = torch.cat([values, rows[:, rounded:end].contiguous().view(torch.bfloat16)], 1)
        return values.unflatten(0, stored.shape[:-1])


class Entries(NamedTuple):
    """Compressed entries in the paged cache. Entry n stands for positions n * ratio up to the next entry's."""

    cache: Tensor  # [pages * entries in a page, width]
    ratio: int
    format: EntryFormat

    def slots(self, tokens: Tokens, rows: Tensor, numbers: Tensor) -> Tensor:
        per_page = tokens.page_size // self.ratio
        pages = tokens.page_table[rows, (numbers // per_page).clamp(0, tokens.page_table.shape[1] - 1)]
        return pages.long() * per_page + numbers % per_page


class Recent(NamedTuple):
    """A vector for each of a request's latest positions. Position p is at p modulo the ring's length."""

    ring: Tensor  # [rows, length, width] from earlier steps. The last row takes the writes of padding
    fresh: Tensor  # [tokens, width] from this one. Its rows may stand apart

    def up_to(self, runs: RunTokens, ends: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The `count` vectors that end at each of the tokens `ends`, and which of them exist."""
        back = torch.arange(count - 1, -1, -1, device=ends.device)
        positions = runs.tokens.positions[ends, None] - back
        earlier = self.ring[runs.tokens.rows[ends, None], positions % self.ring.shape[1]]
        own = self.fresh[(ends[:, None] - back).clamp(min=0)]
        return torch.where((back <= runs.before[ends, None])[..., None], own, earlier), positions >= 0


class Span(NamedTuple):
    """The latest positions that a token attends to."""

    positions: int
    to_run_end: bool  # they end with its run, and not with itself


class Heads(NamedTuple):
    """What attention knows of a rank's heads."""

    eps: float  # of each query's RMSNorm, which has no weight
    sinks: Tensor  # [heads] fp32
    groups: int  # each has its own output projection
    quant: Quant | None  # the form in which that wants its input


class Pooling(NamedTuple):
    """A compressor's weights after its projection."""

    position_bias: Tensor  # [ratio, size, or twice that where groups overlap] fp32
    norm: Norm


class Compression(NamedTuple):
    """What one compressor does in a step. A token's projection is its values, then their logits."""

    projected: Recent
    pooling: Pooling
    entries: Entries


def _turned(heads: Tensor, rotary: Rotary, positions: Tensor, sign: int = 1) -> Tensor:
    """Rotate the neighbouring pairs of the last columns of [tokens, heads, size]."""
    dim = rotary.table.shape[1]
    cos, sin = rotary.table[positions, None].chunk(2, dim=2)
    even, odd, sin = heads[..., -dim::2], heads[..., 1 - dim :: 2], sign * sin
    pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], 3)
    return torch.cat([heads[..., :-dim], pairs.flatten(2)], 2)


def _slabs(tokens: Tensor, values_per_token: int) -> Iterator[Tensor]:
    yield from torch.arange(len(tokens), device=tokens.device).split(max(SLAB_VALUES // values_per_token, 1))


class CompressedOps(RowOps):
    def latent_and_key(
        self,
        parts: Tensor,
        norms: tuple[Norm, Norm],
        rotary: Rotary,
        positions: Tensor,
        format: EntryFormat,
        quant: Quant | None,
    ) -> tuple[Activations, Tensor]:
        """From their joint projection: the queries' normed latent, and the key (also the value) as it is cached."""
        latent, key = added(parts).split([len(norm.weight) for norm in norms], 1)
        key = _turned(normalized(key, norms[1])[:, None], rotary, positions)[:, 0]
        return self.quantize(normalized(latent, norms[0]), quant), format.encode(key)

    def turn_queries(self, queries: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
        """Rotate [tokens, heads, size]."""
        return _turned(queries.float(), rotary, positions).to(self.dtype)

    def write_ring(self, recent: Recent, runs: RunTokens) -> None:
        """Comes after all that reads the ring in this step."""
        (padding, length), tokens = (len(recent.ring) - 1, recent.ring.shape[1]), runs.tokens
        recent.ring[torch.where(runs.after < length, tokens.rows, padding), tokens.positions % length] = recent.fresh

    def compress(self, compressions: Sequence[Compression], runs: RunTokens, leads: Tensor, rotary: Rotary) -> None:
        """Cache an entry for each group that ends in this step, and write the rings, for one or two of one ratio.

        `leads` is every `ratio`-th token of each run, from its first. A group ends within `ratio` tokens of each,
        unless the run ends first. Only the device knows where, since accepted drafts move a run.
        """
        for each in compressions:
            self._compress(each, runs, leads, rotary)
            self.write_ring(each.projected, runs)

    def _compress(self, compression: Compression, runs: RunTokens, leads: Tensor, rotary: Rotary) -> None:
        projected, pooling, entries = compression
        tokens, ratio, size = runs.tokens, entries.ratio, entries.format.size
        overlaps = pooling.position_bias.shape[1] > size
        ahead = ratio - 1 - tokens.positions[leads] % ratio
        ending = ahead <= runs.after[leads]
        ends = leads + ahead * ending
        rows, exist = projected.up_to(runs, ends, ratio * (1 + overlaps))
        values, logits = rows.masked_fill(~exist[..., None], 0).chunk(2, dim=2)
        logits = (logits + pooling.position_bias.repeat(1 + overlaps, 1)).masked_fill(~exist[..., None], -torch.inf)
        if overlaps:  # the first half of the group before, and the second half of its own
            values, logits = (torch.cat([x[:, :ratio, :size], x[:, ratio:, size:]], 1) for x in (values, logits))
        pooled = normalized((values * logits.softmax(1)).sum(1), pooling.norm)
        numbers = tokens.positions[ends] // ratio
        slots = entries.slots(tokens, tokens.rows[ends], numbers) * (ending & (numbers * ratio >= runs.shared[ends]))
        entries.cache[slots] = entries.format.encode(_turned(pooled[:, None], rotary, numbers * ratio)[:, 0])

    def select_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, tokens: Tokens, columns: int, top_k: int
    ) -> Tensor:
        """[tokens, up to top_k]: the finished entries, among the first `columns`, that each token scores highest.

        A score is the sum over heads of `weights` times the positive part of a query's product with the key. The lower
        number wins a tie. A token with fewer entries gets them first, and then numbers that are not finished.
        """
        numbers = torch.arange(columns, device=self.device)
        chosen = tokens.rows.new_empty(len(queries), min(top_k, columns))
        for slab in _slabs(queries, columns * (keys.format.size + queries.shape[1])):
            held = keys.format.decode(keys.cache[keys.slots(tokens, tokens.rows[slab, None], numbers)])
            scores = (weights[slab, None].float() @ (queries[slab].float() @ held.mT).relu_())[:, 0]
            scores.masked_fill_(numbers >= (tokens.positions[slab, None] + 1) // keys.ratio, -torch.inf)
            chosen[slab] = scores.argsort(dim=1, descending=True, stable=True)[:, :top_k].int()
        return chosen

    def attend_compressed(
        self,
        queries: Tensor,
        heads: Heads,
        window: Recent,
        span: Span,
        format: EntryFormat,
        runs: RunTokens,
        rotary: Rotary,
        entries: Entries | None,
        chosen: Tensor | None,
    ) -> Activations:
        """One softmax over each head's sink, the `span` of the window, and the finished ones of the `chosen` entries.

        It norms and rotates the queries, [tokens, heads, size]. Keys are also values, so the result has its rotation
        undone. That has all tokens' rows for one group of heads, and then those for the next.
        """
        tokens, (_, count, size) = runs.tokens, queries.shape
        results = torch.empty_like(queries)
        for slab in _slabs(queries, (span.positions + (0 if chosen is None else chosen.shape[1])) * (size + count)):
            stored, seen = window.up_to(runs, slab + runs.after[slab] * span.to_run_end, span.positions)
            if entries is not None and chosen is not None:
                slots = entries.slots(tokens, tokens.rows[slab, None], chosen[slab])
                stored = torch.cat([stored, entries.cache[slots]], 1)
                seen = torch.cat([seen, chosen[slab] < (tokens.positions[slab, None] + 1) // entries.ratio], 1)
            keys = format.decode(stored).masked_fill_(~seen[..., None], 0)
            own = _turned(rms_norm(queries[slab].float(), (size,), eps=heads.eps), rotary, tokens.positions[slab])
            logits = (own @ keys.mT * size**-0.5).masked_fill_(~seen[:, None], -torch.inf)
            shares = torch.cat([logits, heads.sinks.expand(len(slab), -1)[..., None]], 2).softmax(2)[..., :-1]
            results[slab] = _turned(shares @ keys, rotary, tokens.positions[slab], -1).to(self.dtype)
        return self.quantize(torch.cat(results.flatten(1).chunk(heads.groups, 1)), heads.quant)
