"""DeepSeek-V4's mathematics, in the manner of `Reference`. A state is a token's residual streams, side by side.

There is no cache: every token gets the entry of the group that would end with it, and only true ends are attended to.
"""

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.config.model import CompressedSpec, MoeSpec, Rope
from moesaic.verify.reference import FP8, Reference, rope_angles
from moesaic.weights.moe_names import moe_names


class CompressedReference(Reference):
    def embedding(self, token_ids: Tensor) -> Tensor:
        return super().embedding(token_ids).repeat(1, 1, 1, self._streams)

    def logprobs(self, state: Tensor, token_ids: Tensor) -> Tensor:
        return super().logprobs(self._read_streams("hc_head", state, kinds=1), token_ids)

    def selectable(self, layer: int) -> Tensor:
        return self.visible & ((self.positions + 1) % self._spec(layer).ratio == 0)

    def index_scores(self, layer: int, state: Tensor) -> Tensor:
        spec, block, x = self._spec(layer), f"layers.{layer}.attn.indexer", self._attention_input(layer, state)
        assert spec.indexer is not None
        heads, size = spec.indexer.heads, spec.indexer.head_dim
        queries = self._linear(self._latent(layer, x), f"{block}.wq_b", heads * size).unflatten(-1, (heads, size))
        queries, keys = self._turn(queries, spec.rope, self.positions), self._entries(block, x, spec, size, exact=0)
        weights = self._linear(x, f"{block}.weights_proj", heads) * (heads * size) ** -0.5
        scores = x.new_zeros(*x.shape[:-1], x.shape[-2])
        for head in range(heads):
            scores += (queries[..., head, :] @ keys.mT).relu() * weights[..., head, None]
        return scores

    def after_attention(self, layer: int, state: Tensor, selected: Tensor | None = None) -> Tensor:
        spec, block, x = self._spec(layer), f"layers.{layer}.attn", self._attention_input(layer, state)
        size, positions = spec.head_dim, self.positions
        queries = self._linear(self._latent(layer, x), f"{block}.wq_b", spec.heads * size).unflatten(-1, (-1, size))
        queries = self._turn(functional.rms_norm(queries, (size,), eps=self.spec.norm_eps), spec.rope, positions)
        keys = self._norm(self._linear(x, f"{block}.wkv", size), f"{block}.kv_norm")
        keys = self._cached(keys, spec.rope, positions, spec.rope.dim)
        seen = (self.visible & (positions[:, None] - positions < spec.window)).expand(x.shape[1], -1, -1)
        if spec.ratio:
            keys = torch.cat([keys, self._entries(block, x, spec, size, spec.rope.dim)], -2)
            seen = torch.cat([seen, self.selectable(layer).expand_as(seen) if selected is None else selected], -1)
        scores = (
            torch.einsum("bgqhd,bgkd->bgqhk", queries, keys).masked_fill(~seen[:, :, None], -torch.inf) * size**-0.5
        )
        total = torch.logaddexp(scores.logsumexp(-1), self._read(f"{block}.attn_sink", (spec.heads,)))
        mixed = torch.einsum("bgqhk,bgkd->bgqhd", self._round((scores - total[..., None]).exp()), keys)
        groups = self._turn(mixed, spec.rope, -positions).flatten(-2).unflatten(-1, (spec.groups, -1))
        # Every group meets all of `wo_a`, and keeps what its own rows gave.
        lowered = self._linear(groups, f"{block}.wo_a", spec.groups * spec.o_rank).unflatten(-1, (spec.groups, -1))
        update = self._linear(lowered.diagonal(0, -3, -2).mT.flatten(-2), f"{block}.wo_b", self.spec.hidden_size)
        return self._write_streams(f"layers.{layer}.hc_attn", state, update)

    def route(self, layer: int, state: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        moe = self.spec.layers[layer].mlp
        assert isinstance(moe, MoeSpec) and token_ids is not None
        names = moe_names(self.source, f"layers.{layer}", moe)
        weight = self._read(f"{names.router}.weight", (moe.experts, self.spec.hidden_size))
        scores = functional.softplus(self._product(self._mlp_input(layer, state), weight)).sqrt()
        if not moe.hashed:
            return scores, scores + self._read(names.bias, (moe.experts,))
        listed = self._read(f"{names.router}.tid2eid", (self.spec.vocab_size, moe.top_k))[token_ids].long()
        return scores, functional.one_hot(listed, moe.experts).sum(-2).float().expand_as(scores)

    @property
    def _streams(self) -> int:
        assert self.spec.streams is not None
        return self.spec.streams.count

    def _spec(self, layer: int) -> CompressedSpec:
        spec = self.spec.layers[layer].attention
        assert isinstance(spec, CompressedSpec)
        return spec

    def _attention_input(self, layer: int, state: Tensor) -> Tensor:
        return self._norm(self._read_streams(f"layers.{layer}.hc_attn", state), f"layers.{layer}.attn_norm")

    def _mlp_input(self, layer: int, state: Tensor) -> Tensor:
        return self._norm(self._read_streams(f"layers.{layer}.hc_ffn", state), f"layers.{layer}.ffn_norm")

    def _add_experts(self, layer: int, state: Tensor, update: Tensor) -> Tensor:
        return self._write_streams(f"layers.{layer}.hc_ffn", state, update)

    def _gate_logits(self, name: str, state: Tensor, kinds: int = 3) -> tuple[Tensor, ...]:
        """Those of the block's input, of its output, and between the streams."""
        sizes = [self._streams, self._streams, self._streams**2][:kinds]
        scales = self._read(f"{name}_scale", (kinds,)).repeat_interleave(torch.tensor(sizes, device=state.device))
        weight, bias = (
            self._read(f"{name}_fn", (sum(sizes), state.shape[-1])),
            self._read(f"{name}_base", (sum(sizes),)),
        )
        logits = functional.rms_norm(state, state.shape[-1:], eps=self.spec.norm_eps) @ weight.T
        return tuple((logits * scales + bias).split(sizes, -1))

    def _read_streams(self, name: str, state: Tensor, kinds: int = 3) -> Tensor:
        assert self.spec.streams is not None
        shares = self._gate_logits(name, state, kinds)[0].sigmoid() + self.spec.streams.eps
        return self._round(torch.einsum("...s,...sd->...d", shares, state.unflatten(-1, (self._streams, -1))))

    def _write_streams(self, name: str, state: Tensor, update: Tensor) -> Tensor:
        spec = self.spec.streams
        assert spec is not None
        _, of_update, between = self._gate_logits(name, state)
        between = between.unflatten(-1, (spec.count, -1)).softmax(-1) + spec.eps
        for done in range(spec.sinkhorn_rounds):
            if done:
                between = between / (between.sum(-1, keepdim=True) + spec.eps)
            between = between / (between.sum(-2, keepdim=True) + spec.eps)
        kept = torch.einsum("...st,...sd->...td", between, state.unflatten(-1, (spec.count, -1)))
        return self._round((kept + 2 * of_update.sigmoid()[..., None] * self._round(update)[..., None, :]).flatten(-2))

    def _latent(self, layer: int, x: Tensor) -> Tensor:
        block = f"layers.{layer}.attn"
        return self._norm(self._linear(x, f"{block}.wq_a", self._spec(layer).q_rank), f"{block}.q_norm")

    def _entries(self, owner: str, x: Tensor, spec: CompressedSpec, size: int, exact: int) -> Tensor:
        block, ratio, halves = f"{owner}.compressor", spec.ratio, 1 if spec.indexer is None else 2
        values, logits = (self._linear(x, f"{block}.{name}", halves * size) for name in ("wkv", "wgate"))
        logits = logits + self._read(f"{block}.ape", (ratio, halves * size))[self.positions % ratio]
        entries = x.new_zeros(*x.shape[:-1], size)
        for end in ((self.positions + 1) % ratio == 0).nonzero()[:, 0].tolist():
            groups_back = (self.positions[end] - self.positions) // ratio
            members = [self.visible[end] & (groups_back == halves - 1 - half) for half in range(halves)]
            pooled, shares = (
                torch.cat([part[:, :, among] for part, among in zip(each.chunk(halves, -1), members, strict=True)], 2)
                for each in (values, logits)
            )
            entries[:, :, end] = (pooled * shares.softmax(2)).sum(2)
        return self._cached(self._norm(entries, f"{block}.norm"), spec.rope, self.positions + 1 - ratio, exact)

    def _turn(self, heads: Tensor, rope: Rope, positions: Tensor) -> Tensor:
        angles = rope_angles(rope, positions)[:, None]
        turn = torch.polar(torch.full_like(angles, rope.yarn.amplitude if rope.yarn else 1), angles)
        turned = torch.complex(*heads[..., -rope.dim :].unflatten(-1, (-1, 2)).unbind(-1)) * turn
        return self._round(torch.cat([heads[..., : -rope.dim], torch.view_as_real(turned).flatten(-2)], -1))

    def _cached(self, keys: Tensor, rope: Rope, positions: Tensor, exact: int) -> Tensor:
        """An FP8 cache keeps the `exact` last values in bfloat16."""
        keys = self._turn(keys[..., None, :], rope, positions)[..., 0, :]
        if self.cache_dtype != FP8:
            return keys
        leading, last = keys[1].split([keys.shape[-1] - exact, exact], -1)
        parts = []
        for group in leading.split(64, -1):
            step = 2 ** (group.abs().amax(-1, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8).max).log2().ceil()
            parts.append((group / step).to(FP8).float() * step)
        return torch.stack([keys[0], torch.cat([*parts, last.bfloat16().float()], -1)])
