"""The CPU's operations for deterministic inference, for one thread.

BLAS picks its order of summation by the shape, and torch's vector loops round differently in their scalar tails. So
no call here has a shape that depends on the batch: products and attention take one token at a time, and the rest
takes tiles of a fixed size that leaves no tail across rows.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.kernels.operands import (
    Activations,
    ContextChunk,
    KvSplits,
    Norm,
    PartialSum,
    PrefillHeads,
    Quant,
    Replicas,
    Rotary,
    RouterRule,
    Routing,
    RoutingEstimate,
    SoftmaxState,
    Tokens,
    Weight,
)
from moesaic.kernels.reference import Kernels
from moesaic.kernels.reference.gemm import swiglu
from moesaic.kernels.reference.rows import normalized

TILE = 64  # rows; a multiple of what the widest vector loop takes in a turn
ALIGNMENT = 64  # bytes, as torch allocates; BLAS has other code for operands that are less aligned


def _in_tiles(operation: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> list[Tensor]:
    """Run an operation on the rows of its inputs, a tile at a time."""
    count = len(inputs[0])
    spare = -count % TILE if count else TILE
    tiles = [torch.cat([each, each.new_zeros(spare, *each.shape[1:])]).split(TILE) for each in inputs]
    return [torch.cat(results)[:count] for results in zip(*map(operation, *tiles), strict=True)]


def _by_row(x: Tensor, weight: Tensor) -> Tensor:
    weight = weight.clone() if weight.data_ptr() % ALIGNMENT else weight
    if not (len(x) and weight.numel()):
        return x.new_zeros(len(x), len(weight))
    aligned = functional.pad(x, (0, -x.shape[1] % ALIGNMENT)).contiguous()[:, : x.shape[1]]
    return torch.stack([torch.mv(weight, row) for row in aligned])


def _padded_paging(tokens: Tokens) -> Callable[[Tensor, Tensor], Tokens]:
    """For rows counted from 1. A tile's padding is in row 0, whose pages are all page 0."""
    table = functional.pad(tokens.page_table, (0, 0, 1, 0))
    return lambda rows, positions: Tokens(rows, positions, table, tokens.page_size)


def _singly(tokens: Tokens) -> list[Tokens]:
    pairs = zip(tokens.rows.split(1), tokens.positions.split(1), strict=True)
    return [tokens._replace(rows=row, positions=position) for row, position in pairs]


def _activated(gate_up: Tensor) -> Tensor:
    return _in_tiles(lambda tile: [swiglu(tile)], gate_up)[0]


def _in_order(terms: PartialSum) -> Tensor:
    total = torch.zeros(terms.tokens, terms.rows.shape[-1])
    if terms.weights is None:
        for part in terms.rows:
            total += part
    else:
        places = torch.arange(terms.weights.numel()).view_as(terms.weights) if terms.places is None else terms.places
        for weights, index in zip(terms.weights.T, places.T, strict=True):
            used = weights != 0
            total[used] += terms.rows[index[used]] * weights[used, None]
    return total if terms.plus is None else total + terms.plus


def likeliest_in_order(logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` orders ties as suits the shape. Here the lower token comes first."""
    if not count:
        return logprobs[:, :0], logprobs.new_empty(len(logprobs), 0, dtype=torch.long)
    bits = logprobs.view(torch.int32)
    keys = torch.where(bits < 0, -(bits & 0x7FFFFFFF), bits).long().bitwise_left_shift_(32)
    tokens = keys.sub_(torch.arange(keys.shape[1], device=keys.device)).topk(count, dim=1).indices
    return logprobs.gather(1, tokens), tokens


class InvariantKernels(Kernels):
    invariant = True

    def reduce(self, terms: PartialSum, dtype: torch.dtype | None = None) -> Tensor:
        return _in_order(terms).to(dtype or self.dtype)

    def fused_add_rms_norm(
        self,
        residual: Tensor,
        update: PartialSum | None,
        update_scale: float,
        norm: Norm,
        quant: Quant | None,
        wants_plain: bool = True,
    ) -> tuple[Tensor, Activations]:
        if update is not None:
            residual.copy_(residual + _in_order(update) * update_scale)
        (normed,) = _in_tiles(lambda tile: [normalized(tile, norm)], residual)
        return normed.to(self.dtype), self.quantize(normed, quant)

    def linear(self, x: Activations, weight: Weight, dtype: torch.dtype | None = None) -> Tensor:
        return _by_row(x.data.to(dtype or self.dtype), weight.dequantized(dtype or self.dtype))

    def gated(self, x: Activations, gate_up: Weight, quant: Quant | None) -> Activations:
        return self.quantize(_activated(self.linear(x, gate_up)), quant)

    def route(
        self,
        logit_parts: Tensor,
        bias: Tensor | None,
        rule: RouterRule,
        present: Tensor,
        counts: Tensor | None,
        expert_load: Tensor | None = None,
        replicas: Replicas | None = None,
    ) -> Routing:
        route = super().route
        slots, weights = _in_tiles(
            lambda logits, live: route(logits[None], bias, rule, live, None, expert_load, replicas)[:2],
            logit_parts[0],
            present,
        )
        return Routing(slots, weights)

    def experts(
        self, x: Activations, routing: Routing, gate_up: Weight, down: Weight, estimate: RoutingEstimate
    ) -> PartialSum:
        slots, choices = routing.topk_ids.flatten(), routing.topk_ids.shape[1]
        outputs = x.data.new_zeros(len(slots), x.data.shape[1])
        for slot in slots[slots >= 0].unique().tolist():
            (pairs,) = (slots == slot).nonzero(as_tuple=True)
            first, second = gate_up.of_slot(slot), down.of_slot(slot)
            outputs[pairs] = self.linear(self.gated(Activations(x.data[pairs // choices]), first, None), second)
        return PartialSum(outputs, routing.topk_weights)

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
        store, paging = super().mla_store, _padded_paging(tokens)

        def store_tile(tile: Tensor, rows: Tensor, positions: Tensor) -> list[Tensor]:
            query = store(tile[None], query_norm, latent_norm, rotary, paging(rows, positions), kv_cache, quant)
            return [] if query is None else [query.data]

        queries = _in_tiles(store_tile, parts[0], tokens.rows + 1, tokens.positions)
        return Activations(queries[0]) if queries else None

    def gqa_store(
        self,
        parts: Tensor,
        bias: Tensor | None,
        norms: tuple[Norm, Norm] | None,
        rotary: Rotary,
        tokens: Tokens,
        kv_cache: Tensor,
    ) -> Tensor:
        store, paging = super().gqa_store, _padded_paging(tokens)

        def store_tile(tile: Tensor, rows: Tensor, positions: Tensor) -> list[Tensor]:
            return [store(tile[None], bias, norms, rotary, paging(rows, positions), kv_cache)]

        return _in_tiles(store_tile, parts[0], tokens.rows + 1, tokens.positions)[0]

    def mla_absorb(
        self, query_parts: Tensor, kv_b_proj: Weight, rotary: Rotary, positions: Tensor, of_token: Tensor | None = None
    ) -> Tensor:
        absorb, kv_b_proj = super().mla_absorb, Weight(kv_b_proj.dequantized(torch.float32))
        tokens = zip(query_parts.split(1, 1), positions.split(1), strict=True)
        return torch.cat([absorb(query.clone(), kv_b_proj, rotary, position) for query, position in tokens])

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
        kv_b_proj = None if kv_b_proj is None else Weight(kv_b_proj.dequantized(torch.float32))
        for index in range(len(queries)):
            one = slice(index, index + 1)
            token = tokens._replace(rows=tokens.rows[one], positions=tokens.positions[one])
            super().attend_paged(
                queries[one].clone(), kv_cache, token, kv_splits, scale, kv_b_proj, Activations(out.data[one])
            )

    def index_store(
        self, parts: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, tokens: Tokens, keys: Activations
    ) -> Tensor:
        store, each = super().index_store, zip(parts.split(1, 1), _singly(tokens), strict=True)
        return torch.cat([store(part.clone(), norm, bias, rotary, token, keys) for part, token in each])

    def index_queries(
        self, parts: Tensor, weights: Tensor, rotary: Rotary, positions: Tensor, keys: Activations
    ) -> tuple[Tensor, Tensor]:
        form, each = super().index_queries, zip(parts.split(1, 1), weights.split(1), positions.split(1), strict=True)
        queries, scaled = zip(*(form(part.clone(), own, rotary, at, keys) for part, own, at in each), strict=True)
        return torch.cat(queries), torch.cat(scaled)

    def index_scores(
        self, queries: Tensor, weights: Tensor, keys: Activations, tokens: Tokens, top_k: int, longest: int
    ) -> Tensor:
        score, each = super().index_scores, zip(queries.split(1), weights.split(1), _singly(tokens), strict=True)
        return torch.cat([score(query, own, keys, token, top_k, longest) for query, own, token in each])

    def attend_prefill(
        self, heads: PrefillHeads, context: ContextChunk, scale: float, softmax_state: SoftmaxState, out: Activations
    ) -> None:
        for first, count, lead, first_key, keys, resumes, ends, begin in context.tiles.tolist():
            for index in range(count):
                one = slice(first + index, first + index + 1)
                rotary = None if heads.rotary_queries is None else heads.rotary_queries[one].clone()
                tile = 0, 1, lead + index, first_key, min(keys, lead + index + 1), resumes, ends, begin
                mask = None if heads.mask is None else heads.mask[one]
                super().attend_prefill(
                    heads._replace(queries=heads.queries[one].clone(), rotary_queries=rotary, mask=mask),
                    context._replace(tiles=torch.tensor([tile])),
                    scale,
                    SoftmaxState(softmax_state.values[one], softmax_state.lse[one]),
                    Activations(out.data[one]),
                )

    def log_softmax(self, logits: Tensor) -> Tensor:
        return torch.stack([row.log_softmax(0) for row in logits])

    def likeliest(self, logprobs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        return likeliest_in_order(logprobs, count)
