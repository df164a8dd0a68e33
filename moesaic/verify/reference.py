"""The model's mathematics in plain torch, a matrix at a time. It shares no arithmetic or sharding with the engine.

Every activation has a leading axis of two. Half 0 is computed in fp32. Half 1 is rounded wherever the engine's number
formats would round it, so the gap between the halves shows how much error rounding alone explains.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from moesaic.config.model import GqaSpec, MlaSpec, ModelSpec, MoeNames, Rope
from moesaic.config.quantization import FP8_BLOCK
from moesaic.verify.decoding import decode
from moesaic.weights.moe_names import moe_names
from moesaic.weights.source import Piece, Source

FP8 = torch.float8_e4m3fn


def rope_angles(rope: Rope, positions: Tensor) -> Tensor:
    speeds = [rope.theta ** (-2 * pair / rope.dim) for pair in range(rope.dim // 2)]
    if yarn := rope.yarn:
        turns = (yarn.beta_fast, yarn.beta_slow)
        first, last = (math.log(yarn.original_context / (n * math.tau), rope.theta) * rope.dim / 2 for n in turns)
        if yarn.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rope.dim - 1)
        for pair in range(len(speeds)):
            stretched = min(max((pair - first) / max(last - first, 1e-3), 0), 1)
            speeds[pair] *= 1 - stretched + stretched / yarn.factor
    return positions[:, None] * torch.tensor(speeds, device=positions.device)


@dataclass(frozen=True)
class Reference:
    """Activations are [2, DP groups, tokens, width]. All groups' tokens have the same positions."""

    spec: ModelSpec
    source: Source
    positions: Tensor  # [tokens]
    visible: Tensor  # [tokens, tokens] which tokens each attends to
    dtype: torch.dtype
    cache_dtype: torch.dtype
    quantizes: bool  # whether the weights that are meant for FP8 inputs get them

    def embedding(self, token_ids: Tensor) -> Tensor:
        table = self._read(f"{self.spec.names.embedding}.weight", (self.spec.vocab_size, self.spec.hidden_size))
        return self._round(self._round(torch.stack([table[token_ids]] * 2)) * self.spec.embedding_scale)

    def logprobs(self, state: Tensor, token_ids: Tensor) -> Tensor:
        """Of `token_ids`, [DP groups, tokens, any number]."""
        module = self.spec.names.embedding if self.spec.tied_embeddings else self.spec.names.lm_head
        weight = self._read(f"{module}.weight", (self.spec.vocab_size, self.spec.hidden_size))
        by_group = []
        for x, ids in zip(self._norm(state, self.spec.names.norm).unbind(1), token_ids, strict=True):
            logits = self._round(self._product(x, weight)) * self.spec.logit_scale
            by_group.append(logits.log_softmax(-1).gather(-1, ids.expand(2, -1, -1)))
        return torch.stack(by_group, 1)

    def selectable(self, layer: int) -> Tensor:
        """[tokens, tokens]: among which the layer's indexer chooses."""
        return self.visible

    def index_scores(self, layer: int, state: Tensor) -> Tensor:
        """[2, DP groups, tokens, tokens]: how much sparse attention's indexer wants each token to see each other."""
        mla, block = self.spec.all_layers[layer].attention, f"model.layers.{layer}.self_attn"
        assert isinstance(mla, MlaSpec) and mla.indexer is not None and mla.q_rank is not None
        spec, size = mla.indexer, mla.indexer.head_dim
        x = self._norm(state, f"model.layers.{layer}.input_layernorm")
        latent = self._norm(self._linear(x, f"{block}.q_a_proj", mla.q_rank), f"{block}.q_a_layernorm")
        queries = self._linear(latent, f"{block}.indexer.wq_b", spec.heads * size).unflatten(-1, (spec.heads, size))
        gain, bias = (self._read(f"{block}.indexer.k_norm.{part}", (size,)) for part in ("weight", "bias"))
        keys = functional.layer_norm(self._linear(x, f"{block}.indexer.wk", size), (size,), gain, bias, eps=1e-6)
        rope = replace(mla.rope, interleaved=spec.interleaved)
        queries, keys = self._index_form(queries, rope), self._index_form(keys[..., None, :], rope)[..., 0, :]
        weights = self._linear(x, f"{block}.indexer.weights_proj", spec.heads) * (spec.heads * size) ** -0.5
        scores = x.new_zeros(*x.shape[:-1], x.shape[-2])
        for head in range(spec.heads):
            scores += (queries[..., head, :] @ keys.mT).relu() * weights[..., head, None]
        return scores

    def _index_form(self, heads: Tensor, rope: Rope) -> Tensor:
        heads = self._rotate(heads, rope)
        if self.cache_dtype != FP8 and (self.spec.fp8 is None or self.dtype != torch.bfloat16):
            return heads
        step = heads[1].abs().amax(-1, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8).max
        return torch.stack([heads[0], (heads[1] / step).to(FP8).float() * step])

    def after_attention(self, layer: int, state: Tensor, selected: Tensor | None = None) -> Tensor:
        """With sparse attention, `selected` is [DP groups, tokens, tokens] and stands in for `visible`."""
        spec, block = self.spec.all_layers[layer].attention, f"model.layers.{layer}.self_attn"
        assert isinstance(spec, MlaSpec | GqaSpec)
        x = self._norm(state, f"model.layers.{layer}.input_layernorm")
        queries, keys, values = self._mla(x, block, spec) if isinstance(spec, MlaSpec) else self._gqa(x, block, spec)
        mixed = torch.empty_like(values)
        for group in range(x.shape[1]):
            scores = torch.einsum("bqhd,bkhd->bhqk", queries[:, group], keys[:, group]) * spec.softmax_scale
            visible = self.visible if selected is None else selected[group]
            weights = self._round(scores.masked_fill(~visible, -torch.inf).softmax(-1))
            mixed[:, group] = torch.einsum("bhqk,bkhd->bqhd", weights, values[:, group])
        bias = isinstance(spec, GqaSpec) and spec.output_bias
        return self._add(state, self._linear(mixed.flatten(-2), f"{block}.o_proj", self.spec.hidden_size, bias=bias))

    def after_mlp(self, layer: int, state: Tensor) -> Tensor:
        x = self._mlp_input(layer, state)
        modules = [f"model.layers.{layer}.mlp.{name}_proj" for name in ("gate", "up", "down")]
        return self._add(state, self._mlp(x, modules, self.spec.all_layers[layer].mlp.width))

    def route(self, layer: int, state: Tensor, token_ids: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Each expert's score, which weighs its output, and its biased score, by which it is chosen."""
        moe, names = self.spec.moe, moe_names(self.source, self.spec.layer_name(layer), self.spec.moe)
        weight = self._read(f"{names.router}.weight", (moe.experts, self.spec.hidden_size))
        logits = self._product(self._mlp_input(layer, state), weight)
        if moe.scoring == "softmax":
            return logits.softmax(-1), logits.softmax(-1)
        return logits.sigmoid(), logits.sigmoid() + self._read(names.bias, (moe.experts,))

    def after_experts(self, layer: int, state: Tensor, scores: Tensor, chosen: Tensor) -> Tensor:
        """`chosen` is [DP groups, tokens, experts]: whether the token goes to the expert."""
        moe, x = self.spec.moe, self._mlp_input(layer, state)
        names, weights = moe_names(self.source, self.spec.layer_name(layer), moe), scores * chosen
        if moe.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        update = torch.zeros_like(x)
        for expert in range(moe.experts):
            if (sent := chosen[..., expert]).any():
                update[:, sent] += self._expert(x[:, sent], names, expert) * weights[:, sent][..., expert, None]
        update *= moe.routed_scale
        if moe.shared_experts:
            update += self._mlp(x, names.shared, moe.shared_experts * moe.width)
        return self._add_experts(layer, state, update)

    def _add_experts(self, layer: int, state: Tensor, update: Tensor) -> Tensor:
        return self._add(state, update)

    def _mla(self, x: Tensor, block: str, mla: MlaSpec) -> tuple[Tensor, Tensor, Tensor]:
        nope, query_width = mla.nope_dim, mla.heads * (mla.nope_dim + mla.rope.dim)
        if mla.q_rank:
            latent = self._norm(self._linear(x, f"{block}.q_a_proj", mla.q_rank), f"{block}.q_a_layernorm")
            queries = self._linear(latent, f"{block}.q_b_proj", query_width).unflatten(-1, (mla.heads, -1))
        else:
            queries = self._linear(x, f"{block}.q_proj", query_width).unflatten(-1, (mla.heads, -1))
        compressed = self._linear(x, f"{block}.kv_a_proj_with_mqa", mla.kv_rank + mla.rope.dim)
        latent = self._round(self._norm(compressed[..., : mla.kv_rank], f"{block}.kv_a_layernorm"), self.cache_dtype)
        shared_key = self._round(self._rotate(compressed[..., None, mla.kv_rank :], mla.rope), self.cache_dtype)
        heads = self._linear(latent, f"{block}.kv_b_proj", mla.heads * (nope + mla.v_dim)).unflatten(
            -1, (mla.heads, -1)
        )
        keys = torch.cat([heads[..., :nope], shared_key.expand(*heads.shape[:-1], -1)], -1)
        return (
            torch.cat([queries[..., :nope], self._rotate(queries[..., nope:], mla.rope)], -1),
            keys,
            heads[..., nope:],
        )

    def _gqa(self, x: Tensor, block: str, gqa: GqaSpec) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values = (
            self._linear(x, f"{block}.{name}_proj", heads * gqa.head_dim, bias=gqa.qkv_bias).unflatten(-1, (heads, -1))
            for name, heads in (("q", gqa.heads), ("k", gqa.kv_heads), ("v", gqa.kv_heads))
        )
        if gqa.qk_norm_spans_heads:
            queries = self._norm(queries.flatten(-2), f"{block}.q_norm").view_as(queries)
            keys = self._norm(keys.flatten(-2), f"{block}.k_norm").view_as(keys)
        elif gqa.qk_norm:
            queries, keys = self._norm(queries, f"{block}.q_norm"), self._norm(keys, f"{block}.k_norm")
        keys, values = (
            self._round(each, self.cache_dtype).repeat_interleave(gqa.heads // gqa.kv_heads, -2)
            for each in (self._rotate(keys, gqa.rope), values)
        )
        return self._rotate(queries, gqa.rope), keys, values

    def _rotate(self, heads: Tensor, rope: Rope) -> Tensor:
        angles = rope_angles(rope, self.positions)[:, None]
        turn = torch.polar(torch.full_like(angles, rope.yarn.amplitude if rope.yarn else 1), angles)
        shape, axis = ((-1, 2), -1) if rope.interleaved else ((2, -1), -2)
        turned = torch.complex(*heads[..., : rope.dim].unflatten(-1, shape).unbind(axis)) * turn
        rotated = torch.stack([turned.real, turned.imag], axis).flatten(-2)
        return self._round(torch.cat([rotated, heads[..., rope.dim :]], -1))

    def _mlp_input(self, layer: int, state: Tensor) -> Tensor:
        return self._norm(state, f"model.layers.{layer}.post_attention_layernorm")

    def _mlp(self, x: Tensor, modules: Sequence[str], width: int) -> Tensor:
        gate, up = (self._linear(x, module, width) for module in modules[:2])
        return self._linear(self._activated(gate, up), modules[2], self.spec.hidden_size)

    def _activated(self, gate: Tensor, up: Tensor) -> Tensor:
        limit = self.spec.moe.swiglu_limit or math.inf
        return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    def _expert(self, x: Tensor, names: MoeNames, expert: int) -> Tensor:
        width, hidden = self.spec.moe.width, self.spec.hidden_size
        if not names.stacked:
            return self._mlp(x, [name.format(expert) for name in names.experts], width)
        gate, up = self._linear(x, names.experts[0], 2 * width, expert=expert, bare=names.bare).chunk(2, -1)
        return self._linear(self._activated(gate, up), names.experts[1], hidden, expert=expert, bare=names.bare)

    def _norm(self, x: Tensor, module: str) -> Tensor:
        weight = self._read(f"{module}.weight", x.shape[-1:])
        scaled = functional.rms_norm(x, x.shape[-1:], eps=self.spec.norm_eps)
        return self._round(scaled * self._round(weight.expand(2, -1)).view(2, *[1] * (x.ndim - 2), -1))

    def _add(self, state: Tensor, update: Tensor) -> Tensor:
        return self._round(state + self._round(update) * self.spec.residual_scale)

    def _linear(
        self,
        x: Tensor,
        module: str,
        outputs: int,
        *,
        bias: bool = False,
        expert: int | None = None,
        bare: bool = False,
    ) -> Tensor:
        inputs, stacked = x.shape[-1], () if expert is None else (self.spec.moe.experts,)
        piece = Piece(module, (*stacked, outputs, inputs), range(outputs), range(inputs), expert, bare)
        (scheme, weight), x = decode(self.source, piece, self.positions.device), self._round(x)
        if self.quantizes and scheme is not None and scheme.wants_fp8_inputs:
            width = scheme.fp8.block[1] if scheme.fp8 else FP8_BLOCK
            groups = functional.pad(x[1], (0, -inputs % width)).unflatten(-1, (-1, width))
            step = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / torch.finfo(FP8).max
            x = torch.stack([x[0], ((groups / step).to(FP8).float() * step).flatten(-2)[..., :inputs]])
        return self._round(self._product(x, weight) + (self._read(f"{module}.bias", (outputs,)) if bias else 0))

    def _product(self, x: Tensor, weight: Tensor) -> Tensor:
        return torch.stack([x[0] @ weight.T, x[1] @ weight.to(self.dtype).float().T])

    def _round(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        largest = torch.finfo(dtype or self.dtype).max
        return torch.stack([x[0], x[1].clamp(-largest, largest).to(dtype or self.dtype).float()])

    def _read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.source.read(name, tuple(shape), (slice(None),)).to(self.positions.device).float()
