"""Kernels that choose experts and sort tokens by them. They are bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.gpu.launcher import await_inputs, let_pass
from moesaic.kernels.gpu.pieces import LOWEST_KEY, load_parts, ordered
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Buckets, Replicas, RouterRule, Routing
from moesaic.kernels.reference.routing import RoutingOps


@triton.jit
def _enter(
    slots: tensor, ids: tensor, mask: tensor, counts: tensor, pairs: tensor, places: tensor, tokens: tensor
) -> None:
    """Add pairs to their slots' buckets. A token picks a slot at most once, so a bucket of `tokens` cannot overflow."""
    if counts is not None:
        if tokens == 1:  # it has the buckets to itself, and need not wait for an atomic's answer
            place = tl.zeros_like(slots)
            tl.store(counts + slots, 1, mask)
        else:
            place = tl.atomic_add(counts + slots, 1, mask, sem="relaxed")
        tl.store(pairs + slots * tokens + place, ids, mask)
        tl.store(places + ids, place, mask)


@triton.jit
def _in_best_groups(biased_scores: tensor, GROUPS: constexpr, TOP_GROUPS: constexpr, BY_TWO: constexpr) -> tensor:
    worth, best = tl.max(biased_scores, 1, return_indices=True)
    if BY_TWO:
        worth += tl.max(
            tl.where(tl.arange(0, biased_scores.shape[1])[None, :] == best[:, None], -float("inf"), biased_scores), 1
        )
    groups = tl.arange(0, biased_scores.shape[0])
    keys = tl.where(groups < GROUPS, ordered(worth), LOWEST_KEY)
    earlier = groups[None, :] < groups[:, None]
    beaten_by = (keys[None, :] > keys[:, None]) | ((keys[None, :] == keys[:, None]) & earlier)
    return (tl.sum(beaten_by.to(tl.int32), 1) < TOP_GROUPS)[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tensor, bias: tensor, present: tensor, slots: tensor, weights: tensor, counts: tensor, pairs: tensor,
    places: tensor, expert_load: tensor, starts: tensor, turns: tensor, near: tensor, tokens: tensor, scale: tensor,
    PARTS: constexpr, EXPERTS: constexpr, ROUTED: constexpr, GROUPS: constexpr, TOP_GROUPS: constexpr,
    TOP_K: constexpr, ALWAYS: constexpr, SIGMOID: constexpr, NORMALIZE: constexpr, PDL: constexpr,
) -> None:
    SIZE: constexpr = EXPERTS // GROUPS
    CHOICES: constexpr = TOP_K + ALWAYS
    let_pass(PDL)
    token = tl.program_id(0)
    groups, within = tl.arange(0, triton.next_power_of_2(GROUPS)), tl.arange(0, triton.next_power_of_2(SIZE))
    experts = groups[:, None] * SIZE + within[None, :]
    real = (groups < GROUPS)[:, None] & (within < SIZE)[None, :]
    lift = 0.0 if bias is None else tl.load(bias + experts, real, 0.0)
    homes = experts
    if starts is not None:
        # Every expert's slot is looked up here, where the wait for the logits hides it.
        first = tl.load(starts + experts, real, 0)
        turn_of = first + token % (tl.load(starts + experts + 1, real, 1) - first)
        homes = tl.load(turns + tl.load(near) * ROUTED + turn_of, real, 0)
    await_inputs(PDL)
    live = tl.load(present + token) != 0
    values = load_parts(logits + token * EXPERTS + experts, real, tokens * EXPERTS, PARTS)
    if SIGMOID:
        scores = tl.sigmoid(values)
    else:
        values = tl.where(real, values, -float("inf"))
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
    biased_scores = tl.where(real, scores + lift, -float("inf"))
    if TOP_GROUPS < GROUPS:
        real &= _in_best_groups(biased_scores, GROUPS, TOP_GROUPS, SIGMOID and SIZE > 1)

    keys, experts, scores = (
        tl.ravel(tl.where(real, ordered(biased_scores), LOWEST_KEY)), tl.ravel(experts), tl.ravel(scores),
    )
    lanes = tl.arange(0, keys.shape[0])
    choice = tl.full(keys.shape, -1, tl.int32)
    for turn in range(TOP_K):
        won = lanes == tl.min(tl.where(keys == tl.max(keys), lanes, keys.shape[0]))
        choice, keys = tl.where(won, turn, choice), tl.where(won, LOWEST_KEY, keys)
    chosen = choice >= 0
    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    scores *= scale
    homes = tl.ravel(homes)
    if expert_load is not None:
        tl.atomic_add(expert_load + experts, 1, chosen & live, sem="relaxed")
    if ALWAYS > 0:
        # Lanes that were not chosen carry the slots that take every token, so that one round of atomics does for all.
        spare = tl.cumsum(1 - chosen.to(tl.int32), 0) - 1
        homes, scores = tl.where(chosen, homes, ROUTED + spare), tl.where(chosen, scores, 1.0)
        choice = tl.where(chosen, choice, TOP_K + spare)
        chosen = choice < CHOICES
    ids = token * CHOICES + choice
    tl.store(slots + ids, tl.where(live, homes, -1), chosen)
    tl.store(weights + ids, tl.where(live, scores, 0.0), chosen)
    _enter(homes, ids, chosen & live, counts, pairs, places, tokens)


@triton.jit
def _sqrt_softplus(logits: tensor) -> tensor:
    grown = tl.exp(tl.minimum(logits, 20.0))
    rounded = (1.0 + grown) - 1.0  # the quotient undoes this rounding, which would ruin a small score
    softplus = tl.where(rounded == 0, grown, tl.log(1.0 + grown) * (grown / tl.maximum(rounded, 1e-30)))
    return tl.sqrt(tl.where(logits <= 20.0, softplus, logits))


@triton.jit(do_not_specialize=["tokens"])
def _route_softplus(
    logits: tensor, bias: tensor, given: tensor, present: tensor, slots: tensor, weights: tensor, counts: tensor,
    pairs: tensor, places: tensor, expert_load: tensor, starts: tensor, turns: tensor, near: tensor, tokens: tensor,
    scale: tensor, PARTS: constexpr, EXPERTS: constexpr, ROUTED: constexpr, TOP_K: constexpr, ALWAYS: constexpr,
    NORMALIZE: constexpr, PDL: constexpr,
) -> None:
    CHOICES: constexpr = TOP_K + ALWAYS
    let_pass(PDL)
    token, lanes = tl.program_id(0), tl.arange(0, triton.next_power_of_2(CHOICES))
    routed, own = lanes < TOP_K, logits + token * EXPERTS
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    real = experts < EXPERTS
    lift = 0.0 if bias is None else tl.load(bias + experts, real, 0.0)
    await_inputs(PDL)
    live = tl.load(present + token) != 0
    if given is None:
        every = _sqrt_softplus(load_parts(own + experts, real, tokens * EXPERTS, PARTS))
        keys = tl.where(real, ordered(every + lift), LOWEST_KEY)
        chosen, scores = tl.zeros_like(lanes), tl.zeros(lanes.shape, tl.float32)
        for turn in tl.static_range(TOP_K):
            best = tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS - 1))
            chosen, keys = tl.where(lanes == turn, best, chosen), tl.where(experts == best, LOWEST_KEY, keys)
            scores = tl.where(lanes == turn, tl.sum(tl.where(experts == best, every, 0.0)), scores)
    else:
        chosen = tl.load(given + token * TOP_K + lanes, routed, 0).to(tl.int32)
        scores = tl.where(routed, _sqrt_softplus(load_parts(own + chosen, routed, tokens * EXPERTS, PARTS)), 0.0)
    if NORMALIZE:
        scores /= tl.sum(scores) + 1e-20
    if expert_load is not None:
        tl.atomic_add(expert_load + chosen, 1, routed & live, sem="relaxed")
    if starts is not None:
        first = tl.load(starts + chosen)
        chosen = tl.load(turns + tl.load(near) * ROUTED + first + token % (tl.load(starts + chosen + 1) - first))
    ids, homes = token * CHOICES + lanes, tl.where(routed, chosen, ROUTED + lanes - TOP_K)
    tl.store(slots + ids, tl.where(live, homes, -1), lanes < CHOICES)
    tl.store(weights + ids, tl.where(live, tl.where(routed, scores * scale, 1.0), 0.0), lanes < CHOICES)
    _enter(homes, ids, (lanes < CHOICES) & live, counts, pairs, places, tokens)


@triton.jit(do_not_specialize=["tokens"])
def _sort_pairs(
    slots: tensor, counts: tensor, pairs: tensor, places: tensor, tokens: tensor, CHOICES: constexpr, BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    let_pass(PDL)
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    chosen = tl.load(slots + ids, ids < tokens * CHOICES, -1)
    _enter(chosen, ids, chosen >= 0, counts, pairs, places, tokens)


class GpuRoutingOps(GpuRowOps, RoutingOps):
    def _integers(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    def _buckets(self, counts: Tensor, slots: Tensor) -> Buckets:
        return Buckets(counts, self._integers(len(counts), len(slots)), torch.empty_like(slots))

    def route(
        self, logit_parts: Tensor, bias: Tensor | None, rule: RouterRule, present: Tensor, counts: Tensor | None,
        expert_load: Tensor | None = None, replicas: Replicas | None = None,
    ) -> Routing:
        parts, tokens, experts = logit_parts.shape
        slots = self._integers(tokens, rule.top_k + rule.always)
        weights = torch.empty_like(slots, dtype=torch.float32)
        buckets = None if counts is None else self._buckets(counts, slots)
        self.launch(
            _route, (tokens,), logit_parts, bias, present, slots, weights, *(buckets or (None, None, None)),
            expert_load, *(replicas or (None, None, None)), tokens, float(rule.scale), PARTS=parts, EXPERTS=experts,
            ROUTED=experts if replicas is None else replicas.slots.shape[1],
            GROUPS=rule.groups if rule.top_groups < rule.groups else 1, TOP_GROUPS=rule.top_groups, TOP_K=rule.top_k,
            ALWAYS=rule.always, SIGMOID=rule.sigmoid, NORMALIZE=rule.normalize, num_warps=1,
        )
        return Routing(slots, weights, buckets)

    def route_softplus(
        self, logit_parts: Tensor, bias: Tensor | None, chosen: Tensor | None, rule: RouterRule, present: Tensor,
        counts: Tensor | None, expert_load: Tensor | None = None, replicas: Replicas | None = None,
    ) -> Routing:
        parts, tokens, experts = logit_parts.shape
        slots = self._integers(tokens, rule.top_k + rule.always)
        weights = torch.empty_like(slots, dtype=torch.float32)
        buckets = None if counts is None else self._buckets(counts, slots)
        self.launch(
            _route_softplus, (tokens,), logit_parts, bias, chosen, present, slots, weights,
            *(buckets or (None, None, None)), expert_load, *(replicas or (None, None, None)), tokens, float(rule.scale),
            PARTS=parts, EXPERTS=experts, ROUTED=experts if replicas is None else replicas.slots.shape[1],
            TOP_K=rule.top_k, ALWAYS=rule.always, NORMALIZE=rule.normalize, num_warps=1, leaves_room=True,
        )
        return Routing(slots, weights, buckets)

    def sort_pairs(self, routing: Routing, counts: Tensor) -> Routing:
        buckets, (tokens, choices) = self._buckets(counts, routing.topk_ids), routing.topk_ids.shape
        grid = (ceil_div(tokens * choices, 128),)
        self.launch(_sort_pairs, grid, routing.topk_ids, *buckets, tokens, CHOICES=choices, BLOCK=128)
        return routing._replace(buckets=buckets)
