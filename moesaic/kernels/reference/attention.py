"""Attention over the paged KV cache.

One layer's KV cache is [slots, width]. An MLA slot holds the normed latent and then the rotary key. A GQA slot holds
each key-value head's key and then its value.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.kernels.operands import (
    FP8,
    PREFILL_TILE,
    Activations,
    ContextChunk,
    KvSplits,
    Norm,
    PrefillHeads,
    Quant,
    Rotary,
    SoftmaxState,
    Tokens,
    Weight,
    mask_place,
)
from moesaic.kernels.reference.rows import RowOps, added, normalized, to_fp8

GATHERED_VALUES = 1 << 24  # bounds the memory of paged attention


def _rotated(heads: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    """Rotate the leading columns of [tokens, heads, size]."""
    dim = rotary.table.shape[1]
    cos, sin = rotary.table[positions, None].chunk(2, dim=2)
    halves = (slice(0, dim, 2), slice(1, dim, 2)) if rotary.interleaved else (slice(dim // 2), slice(dim // 2, dim))
    first, second = heads[..., halves[0]], heads[..., halves[1]]
    result = heads.to(torch.float32, copy=True)
    result[..., halves[0]] = first * cos - second * sin
    result[..., halves[1]] = second * cos + first * sin
    return result


def _slots(tokens: Tokens, rows: Tensor, positions: Tensor) -> Tensor:
    pages = tokens.page_table[rows, positions // tokens.page_size]
    return pages.long() * tokens.page_size + positions % tokens.page_size


def _write(kv_cache: Tensor, tokens: Tokens, entries: Tensor) -> None:
    stored = to_fp8(entries) if kv_cache.dtype == FP8 else entries.to(kv_cache.dtype)
    kv_cache.view(torch.uint8)[_slots(tokens, tokens.rows, tokens.positions)] = stored.view(torch.uint8)


def _read(kv_cache: Tensor, slots: Tensor) -> Tensor:
    return kv_cache.index_select(0, slots.flatten()).float().unflatten(0, slots.shape)


class AttentionOps(RowOps):
    def mla_store(
        self,
        parts: Tensor,
        query_norm: Norm | None,
        latent_norm: Norm,
        rotary: Rotary,
        tokens: Tokens,
        kv_cache: Tensor,
        quant: Quant | None,
    ) -> Activations | None:
        """Cache the last columns of [parts, tokens, query + cache width]. Returns the normed query latent, if any."""
        rank, dim = len(latent_norm.weight), rotary.table.shape[1]
        query, latent, key = added(parts).split([parts.shape[2] - rank - dim, rank, dim], dim=1)
        key = _rotated(key[:, None], rotary, tokens.positions)[:, 0]
        _write(kv_cache, tokens, torch.cat([normalized(latent, latent_norm), key], 1))
        return None if query_norm is None else self.quantize(normalized(query, query_norm), quant)

    def mla_absorb(
        self, query_parts: Tensor, kv_b_proj: Weight, rotary: Rotary, positions: Tensor, of_token: Tensor | None = None
    ) -> Tensor:
        """Take queries, [parts, tokens, heads, size], to the KV cache's space: [tokens, heads, cache width].

        With `KvSplits.of_token`, only the tokens that have splits are wanted.
        """
        queries = added(query_parts)
        plain = queries.shape[2] - rotary.table.shape[1]
        key_up = kv_b_proj.dequantized(torch.float32).unflatten(0, (queries.shape[1], -1))[:, :plain]
        latent = torch.einsum("thd,hdr->thr", queries[..., :plain], key_up)
        return torch.cat([latent, _rotated(queries[..., plain:], rotary, positions)], 2).to(self.dtype)

    def rotate(self, heads: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
        return _rotated(heads, rotary, positions).to(self.dtype)

    def gqa_store(
        self,
        parts: Tensor,
        bias: Tensor | None,
        norms: tuple[Norm, Norm] | None,
        rotary: Rotary,
        tokens: Tokens,
        kv_cache: Tensor,
    ) -> Tensor:
        """Cache the keys and values of [parts, tokens, query + key + value heads, size]. Returns the queries."""
        heads = added(parts) if bias is None else added(parts) + bias.view(parts.shape[2:])
        kv_heads = kv_cache.shape[1] // (2 * heads.shape[2])
        queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms is not None:
            queries, keys = normalized(queries, norms[0]), normalized(keys, norms[1])
        _write(kv_cache, tokens, torch.cat([_rotated(keys, rotary, tokens.positions), values], 2).flatten(1))
        return self.rotate(queries, rotary, tokens.positions)

    def paged_workers(self, tokens: int, heads: int, head_size: int, kv_cache: Tensor, page_size: int) -> int:
        """How many workers `attend_paged` wants its splits cut for."""
        return 1

    def attend_paged(
        self,
        queries: Tensor,
        kv_cache: Tensor,
        tokens: Tokens,
        kv_splits: KvSplits,
        scale: float,
        kv_b_proj: Weight | None,
        out: Activations,
    ) -> None:
        """Each of the leading tokens attends to its row's KV cache up to itself.

        With `kv_b_proj` this is absorbed MLA.
        """
        count, heads, size = queries.shape
        longest = int(tokens.positions[:count].max()) + 1
        stride = max(GATHERED_VALUES // (longest * kv_cache.shape[1]), 1)
        results = []
        for start in range(0, count, stride):
            chunk = slice(start, min(start + stride, count))
            last, context = tokens.positions[chunk, None], torch.arange(longest, device=self.device)
            # Slots past a token's own may hold anything, so its own stands in for them.
            entries = _read(kv_cache, _slots(tokens, tokens.rows[chunk, None], torch.minimum(context, last)))
            if kv_b_proj is None:
                keys, values = entries.unflatten(2, (-1, 2, size)).transpose(1, 2).unbind(3)
            else:
                keys = values = entries[:, None]
            grouped = queries[chunk].float().unflatten(1, (keys.shape[1], -1))
            visible = (context <= last)[:, None, None]
            mixed = functional.scaled_dot_product_attention(grouped, keys, values, visible, scale=scale)
            results.append(mixed.flatten(1, 2))
        result = torch.cat(results)
        if kv_b_proj is not None:
            value_up = kv_b_proj.dequantized(torch.float32).unflatten(0, (heads, -1))[
                :, -(out.data.shape[1] // heads) :
            ]
            result = torch.einsum("thr,hvr->thv", result[..., : value_up.shape[2]], value_up)
        self._put(out, slice(count), result.flatten(1))

    def gather_context(
        self, kv_cache: Tensor, tokens: Tokens, context: ContextChunk, columns: range, quant: Quant | None
    ) -> Activations:
        """Copy some columns of a chunk's context out of the KV cache. Rows that pad a block are zeros."""
        rows, firsts, present, _ = context.blocks[..., None].unbind(1)
        offsets = torch.arange(PREFILL_TILE, device=self.device)
        slots = _slots(tokens, rows, firsts + torch.minimum(offsets, present - 1).clamp(min=0))
        entries = _read(kv_cache[:, columns.start : columns.stop], slots)
        return self.quantize(entries.masked_fill((offsets >= present)[..., None], 0).flatten(0, 1), quant)

    def attend_prefill(
        self, heads: PrefillHeads, context: ContextChunk, scale: float, softmax_state: SoftmaxState, out: Activations
    ) -> None:
        """Causal attention over one chunk. Queries that a later chunk ends are left in `softmax_state`."""
        for first, count, lead, first_key, keys, resumes, ends, begin in context.tiles.tolist():
            if not count:
                continue
            tile, span = slice(first, first + count), slice(first_key, first_key + keys)
            queries = heads.queries[tile].float().unflatten(1, (heads.keys.shape[1], -1))
            scores = torch.einsum("qhgd,khd->hgqk", queries, heads.keys[span].float())
            if heads.rotary_queries is not None and heads.rotary_keys is not None:
                rotary = heads.rotary_queries[tile].float(), heads.rotary_keys[span].float()
                scores += torch.einsum("qhd,kd->hqk", *rotary)[:, None]
            last_visible = torch.arange(lead, lead + count, device=self.device)[:, None]
            scores = (scores * scale).masked_fill(torch.arange(keys, device=self.device) > last_visible, -torch.inf)
            if heads.mask is not None:
                word, bit = mask_place(torch.arange(begin, begin + keys, device=self.device))
                scores.masked_fill_(heads.mask[tile, word] >> bit & 1 == 0, -torch.inf)
            lse = scores.logsumexp(3).clamp(min=-1e30)  # a mask may hide a whole chunk
            if resumes:
                earlier = softmax_state.lse[tile].T.reshape(lse.shape) * math.log(2)
                lse = torch.logaddexp(lse, earlier)
            mix = (scores - lse[..., None]).exp()
            result = torch.einsum("hgqk,khd->qhgd", mix, heads.values[span].float()).flatten(1, 2)
            if resumes:
                result += softmax_state.values[tile] * (earlier - lse).exp().flatten(0, 1).T[..., None]
            if ends:
                self._put(out, tile, result.flatten(1))
            else:
                softmax_state.values[tile] = result
                softmax_state.lse[tile] = lse.flatten(0, 1).T / math.log(2)

    def _put(self, out: Activations, where: slice, values: Tensor) -> None:
        rows = self.quantize(values, out.quant)
        out.data[where] = rows.data
        if out.scale is not None and rows.scale is not None:
            out.scale[where] = rows.scale
