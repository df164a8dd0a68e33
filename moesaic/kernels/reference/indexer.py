"""Sparse attention's indexer, which picks the tokens that each token attends to.

A layer's index keys are a `Activations` with a row for each cache slot, padded with zeros to a power of two. Where they
are FP8, keys and queries first go through a Hadamard transform, which spreads outliers and changes no product.
"""

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.kernels.operands import SPAN_END, Activations, KvSplits, Norm, Rotary, Tokens, Weight, mask_place
from moesaic.kernels.reference.attention import GATHERED_VALUES, AttentionOps, _rotated, _slots
from moesaic.kernels.reference.rows import added, dequantized


def _spread(heads: Tensor, keys: Activations) -> Tensor:
    """From [tokens, heads, size] to rows in the keys' space."""
    width = keys.data.shape[1]
    rows = functional.pad(heads, (0, width - heads.shape[2])).flatten(0, 1)
    if keys.quant is None:
        return rows
    signs = rows.new_ones(1, 1)
    while len(signs) < width:
        signs = torch.kron(signs, rows.new_tensor([[1, 1], [1, -1]]))
    return rows @ signs * width**-0.5


def _best(scores: Tensor, positions: Tensor, top_k: int) -> Tensor:
    """Ascending. A token that sees fewer gets positions past its own as well."""
    last, context = positions[:, None], torch.arange(scores.shape[1], device=scores.device)
    ranking = scores.where(last >= top_k, 0).where(context <= last, -torch.inf)
    return ranking.sort(descending=True, stable=True).indices[:, :top_k].sort().values


class IndexerOps(AttentionOps):
    invariant: bool

    def index_store(
        self, parts: Tensor, norm: Norm, bias: Tensor, rotary: Rotary, tokens: Tokens, keys: Activations
    ) -> Tensor:
        """Cache the keys of [parts, tokens, key size + heads]. Returns the other columns: each head's weight."""
        key, weights = added(parts).tensor_split([len(bias)], dim=1)
        key = functional.layer_norm(key, bias.shape, norm.weight.float(), bias.float(), norm.eps)
        stored = self.quantize(_spread(_rotated(key[:, None], rotary, tokens.positions), keys), keys.quant)
        slots = _slots(tokens, tokens.rows, tokens.positions)
        keys.data.view(torch.uint8)[slots] = stored.data.view(torch.uint8)
        if keys.scale is not None and stored.scale is not None:
            keys.scale[slots] = stored.scale
        return weights

    def index_queries(
        self, parts: Tensor, weights: Tensor, rotary: Rotary, positions: Tensor, keys: Activations
    ) -> tuple[Tensor, Tensor]:
        """Returns the queries, [parts, tokens, heads, size], in the keys' form, and the weights times their scales."""
        queries = self.quantize(_spread(_rotated(added(parts), rotary, positions), keys), keys.quant)
        scales = 1 if queries.scale is None else queries.scale.view(weights.shape)
        return queries.data.unflatten(0, weights.shape), weights * scales

    def index_scores(
        self, queries: Tensor, weights: Tensor, keys: Activations, tokens: Tokens, top_k: int, longest: int
    ) -> Tensor:
        """[tokens, longest] in fp32: the weighted sum, over heads, of the positive part of query times key.

        Scores after a token's own position are undefined, as are all of a token that sees at most `top_k`.
        `longest` is a multiple of 16.
        """
        scores, (count, heads, _) = weights.new_zeros(len(queries), longest), queries.shape
        stride = max(GATHERED_VALUES // (heads * longest), 1)
        for row in tokens.rows.unique():
            own = torch.arange(count, device=self.device)[(tokens.rows == row) & (tokens.positions >= top_k)]
            if len(own):
                slots = _slots(tokens, row, torch.arange(int(tokens.positions[own].max()) + 1, device=self.device))
                scale = None if keys.scale is None else keys.scale[slots]
                context = dequantized(Activations(keys.data.index_select(0, slots), scale, keys.quant)).float()
                for some in own.split(stride):
                    products = (queries.index_select(0, some).float() @ context.T).relu_()
                    scores[some, : len(slots)] = torch.einsum("th,thk->tk", weights[some], products)
        return scores

    def select(self, scores: Tensor, tokens: Tokens, kv_splits: KvSplits, out: Tensor) -> None:
        """Fill `out`, [tokens, top-k], with the KV cache slots of each token's best scores up to its own, and then -1.

        A tie goes to the earlier position, and the order depends on nothing but that token's scores. Each token's last
        split is made to end where its slots do, since the host may not have known its position.
        """
        top_k, last = out.shape[1], tokens.positions[:, None]
        best = _best(scores, tokens.positions, top_k)
        slots = _slots(tokens, tokens.rows[:, None], torch.minimum(best, last)).where(best <= last, -1)
        out.copy_(functional.pad(slots, (0, top_k - best.shape[1]), value=-1))
        attends = kv_splits.of_token.diff() > 0
        kv_splits.spans[kv_splits.of_token[1:][attends] - 1, SPAN_END] = (tokens.positions[attends] + 1).clamp(
            max=top_k
        )

    def select_mask(self, scores: Tensor, tokens: Tokens, top_k: int, out: Tensor) -> None:
        """The same choice, as rows of `PrefillHeads.mask`."""
        best = _best(scores, tokens.positions, top_k)
        word, bit = mask_place(best)
        out.copy_(
            torch.zeros_like(out, dtype=torch.long).scatter_add_(1, word, (best <= tokens.positions[:, None]) << bit)
        )

    def selected_cost(self, heads: int, sizes: tuple[int, int], kv_cache: Tensor) -> float:
        """What a multiplication costs in `attend_selected`, if 1 in `attend_prefill` with these key and value sizes."""
        return 1.0

    def selected_workers(self, tokens: int, heads: int, head_size: int, kv_cache: Tensor) -> int:
        """How many workers `attend_selected` wants its splits cut for."""
        return 1

    def attend_selected(
        self,
        queries: Tensor,
        kv_cache: Tensor,
        slots: Tensor,
        kv_splits: KvSplits,
        scale: float,
        kv_b_proj: Weight,
        out: Activations,
    ) -> None:
        """Absorbed MLA over each token's `slots`, as `select` leaves them."""
        rows = torch.arange(len(slots), device=self.device)
        self.attend_paged(
            queries, kv_cache, Tokens(rows, (slots >= 0).sum(1) - 1, slots, 1), kv_splits, scale, kv_b_proj, out
        )
