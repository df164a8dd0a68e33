"""Kernels that choose experts and sort tokens by them. They are bound by latency."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from moesaic.arithmetic import ceil_div, power_of_two
from moesaic.kernels.gpu.hopper import sort_pairs as hopper_sort
from moesaic.kernels.gpu.launcher import await_inputs, let_pass
from moesaic.kernels.gpu.pieces import LOWEST_KEY, load_parts, ordered
from moesaic.kernels.gpu.rows import GpuRowOps
from moesaic.kernels.operands import Buckets, Replicas, RouterRule, Routing
from moesaic.kernels.reference.routing import RoutingOps

CROWDED_LOAD = 128  # tokens for each expert, past which counting them repays a launch of its own


@triton.jit
def _claim_place(slots: tensor, mask: tensor, counts: tensor, tokens: tensor) -> tensor:
    """In each pair's bucket. A token picks a slot at most once, so a bucket of `tokens` cannot overflow."""
    if tokens == 1:  # it has the buckets to itself, and need not wait for an atomic's answer
        place = tl.zeros_like(slots)
        tl.store(counts + slots, 1, mask)
    else:
        place = tl.atomic_add(counts + slots, 1, mask, sem="relaxed")
    return place


@triton.jit
def _enter(
    slots: tensor, place: tensor, ids: tensor, mask: tensor, pairs: tensor, places: tensor, tokens: tensor
) -> None:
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


@triton.jit
def _sqrt_softplus(logits: tensor) -> tensor:
    grown = tl.exp(tl.minimum(logits, 20.0))
    rounded = (1.0 + grown) - 1.0  # the quotient undoes this rounding, which would ruin a small score
    softplus = tl.where(rounded == 0, grown, tl.log(1.0 + grown) * (grown / tl.maximum(rounded, 1e-30)))
    return tl.sqrt(tl.where(logits <= 20.0, softplus, logits))


@triton.jit
def _scores(logits: tensor, real: tensor, SCORING: constexpr) -> tensor:
    if SCORING == "softmax":
        logits = tl.where(real, logits, -float("inf"))
        scores = tl.exp(logits - tl.max(logits))
        return scores / tl.sum(scores)
    else:
        return tl.sigmoid(logits) if SCORING == "sigmoid" else _sqrt_softplus(logits)


@triton.jit
def _best_places(keys: tensor, choices: tensor, TOP_K: constexpr) -> tensor:
    """For each of `choices`, where the key of that rank is. The lower place wins a tie."""
    places, best = tl.arange(0, keys.shape[0]), tl.zeros_like(choices)
    for turn in tl.static_range(TOP_K):
        place = tl.min(tl.where(keys == tl.max(keys), places, keys.shape[0]))
        best, keys = tl.where(choices == turn, place, best), tl.where(places == place, LOWEST_KEY, keys)
    return best


@triton.jit(do_not_specialize=["tokens"])
def _route(
    logits: tensor, bias: tensor, given: tensor, present: tensor, slots: tensor, weights: tensor, counts: tensor,
    pairs: tensor, places: tensor, expert_load: tensor, uncounted: tensor, starts: tensor, turns: tensor, near: tensor,
    tokens: tensor, scale: tensor, PARTS: constexpr, EXPERTS: constexpr, ROUTED: constexpr, GROUPS: constexpr,
    TOP_GROUPS: constexpr, TOP_K: constexpr, ALWAYS: constexpr, SCORING: constexpr, NORMALIZE: constexpr,
    PDL: constexpr,
) -> None:
    """One warp has a token, so each instruction adds to the latency. Once the experts are chosen, a lane has one."""
    SIZE: constexpr = EXPERTS // GROUPS
    WIDTH: constexpr = triton.next_power_of_2(SIZE)
    CHOICES: constexpr = TOP_K + ALWAYS
    let_pass(PDL)
    token, choices = tl.program_id(0), tl.arange(0, max(triton.next_power_of_2(CHOICES), 32))
    groups, within = tl.arange(0, triton.next_power_of_2(GROUPS)), tl.arange(0, WIDTH)
    experts = groups[:, None] * SIZE + within[None, :]
    real, routed = (groups < GROUPS)[:, None] & (within < SIZE)[None, :], choices < TOP_K
    lift = 0.0 if bias is None else tl.load(bias + experts, real, 0.0)
    if starts is not None:
        # Every expert's slot is looked up here, where the wait for the logits hides it.
        first = tl.load(starts + experts, real, 0)
        turn_of = first + token % (tl.load(starts + experts + 1, real, 1) - first)
        own_slots = tl.ravel(tl.load(turns + tl.load(near) * ROUTED + turn_of, real, 0))
    live = tl.load(present + token) != 0
    await_inputs(PDL)
    scores = _scores(load_parts(logits + token * EXPERTS + experts, real, tokens * EXPERTS, PARTS), real, SCORING)
    if given is None:
        biased_scores = tl.where(real, scores + lift, -float("inf"))
        if TOP_GROUPS < GROUPS:
            real &= _in_best_groups(biased_scores, GROUPS, TOP_GROUPS, SCORING == "sigmoid" and SIZE > 1)
        best = _best_places(tl.ravel(tl.where(real, ordered(biased_scores), LOWEST_KEY)), choices, TOP_K)
    else:
        best = tl.load(given + token * TOP_K + choices, routed, 0).to(tl.int32)
    chosen, wanted = best if SIZE == WIDTH else best // WIDTH * SIZE + best % WIDTH, choices < CHOICES
    homes = tl.where(routed, chosen if starts is None else tl.gather(own_slots, best, 0), ROUTED + choices - TOP_K)
    ids = token * CHOICES + choices
    if counts is not None:  # the weights are worked out while the atomic's answer is on its way
        place = _claim_place(homes, wanted & live, counts, tokens)
    scores = tl.where(routed, tl.gather(tl.ravel(scores), best, 0), 0.0)
    if NORMALIZE:
        scores /= tl.sum(scores) + 1e-20
    tl.store(slots + ids, tl.where(live, homes, -1), wanted)
    tl.store(weights + ids, tl.where(live, tl.where(routed, scores * scale, 1.0), 0.0), wanted)
    if uncounted is not None:
        tl.store(uncounted + token * TOP_K + choices, tl.where(live, chosen, -1), routed)
    elif expert_load is not None:
        tl.atomic_add(expert_load + chosen, 1, routed & live, sem="relaxed")
    if counts is not None:
        _enter(homes, place, ids, wanted & live, pairs, places, tokens)


@triton.jit(do_not_specialize=["tokens"])
def _sort_pairs(
    slots: tensor, counts: tensor, pairs: tensor, places: tensor, tokens: tensor, CHOICES: constexpr, BLOCK: constexpr,
    PDL: constexpr,
) -> None:
    let_pass(PDL)
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    chosen = tl.load(slots + ids, ids < tokens * CHOICES, -1)
    _enter(chosen, _claim_place(chosen, chosen >= 0, counts, tokens), ids, chosen >= 0, pairs, places, tokens)


@triton.jit(do_not_specialize=["count"])
def _count_load(
    chosen: tensor, expert_load: tensor, count: tensor, BINS: constexpr, BLOCK: constexpr, PDL: constexpr
) -> None:
    """Many tokens' atomics would queue at a few cache lines, so a program first counts its own."""
    ids = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(PDL)
    experts = tl.load(chosen + ids, ids < count, -1)
    load = tl.histogram(tl.maximum(experts, 0), BINS, experts >= 0)
    tl.atomic_add(expert_load + tl.arange(0, BINS), load, load > 0, sem="relaxed")


class GpuRoutingOps(GpuRowOps, RoutingOps):
    hopper: bool

    def _sorts_by_block(self, tokens: int, counts: Tensor) -> bool:
        return self.hopper and hopper_sort.takes(tokens, len(counts))

    def _integers(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    def _buckets(self, counts: Tensor, slots: Tensor) -> Buckets:
        return Buckets(counts, self._integers(len(counts), len(slots)), torch.empty_like(slots))

    def route(
        self, logit_parts: Tensor, bias: Tensor | None, rule: RouterRule, present: Tensor, counts: Tensor | None,
        expert_load: Tensor | None = None, replicas: Replicas | None = None,
    ) -> Routing:
        scoring = "sigmoid" if rule.sigmoid else "softmax"
        return self._route_by(scoring, logit_parts, bias, None, rule, present, counts, expert_load, replicas)

    def route_softplus(
        self, logit_parts: Tensor, bias: Tensor | None, chosen: Tensor | None, rule: RouterRule, present: Tensor,
        counts: Tensor | None, expert_load: Tensor | None = None, replicas: Replicas | None = None,
    ) -> Routing:
        rule = rule._replace(groups=1, top_groups=1)
        return self._route_by("softplus", logit_parts, bias, chosen, rule, present, counts, expert_load, replicas)

    def _route_by(
        self, scoring: str, logit_parts: Tensor, bias: Tensor | None, chosen: Tensor | None, rule: RouterRule,
        present: Tensor, counts: Tensor | None, expert_load: Tensor | None, replicas: Replicas | None,
    ) -> Routing:
        parts, tokens, experts = logit_parts.shape
        slots = self._integers(tokens, rule.top_k + rule.always)
        weights = torch.empty_like(slots, dtype=torch.float32)
        buckets = None if counts is None or self._sorts_by_block(tokens, counts) else self._buckets(counts, slots)
        crowded = expert_load is not None and power_of_two(tokens) * rule.top_k > CROWDED_LOAD * experts
        uncounted = self._integers(tokens * rule.top_k) if crowded else None
        self.launch(
            _route, (tokens,), logit_parts, bias, chosen, present, slots, weights, *(buckets or (None, None, None)),
            expert_load, uncounted, *(replicas or (None, None, None)), tokens, float(rule.scale), PARTS=parts,
            EXPERTS=experts, ROUTED=experts if replicas is None else replicas.slots.shape[1],
            GROUPS=rule.groups if rule.top_groups < rule.groups else 1, TOP_GROUPS=rule.top_groups, TOP_K=rule.top_k,
            ALWAYS=rule.always, SCORING=scoring, NORMALIZE=rule.normalize, num_warps=1, leaves_room=True,
        )
        if uncounted is not None:
            self.launch(
                _count_load, (ceil_div(len(uncounted), 1024),), uncounted, expert_load, len(uncounted),
                BINS=power_of_two(experts, 32), BLOCK=1024, num_warps=8,
            )
        routing = Routing(slots, weights, buckets)
        return routing if buckets or counts is None else self.sort_pairs(routing, counts)

    def sort_pairs(self, routing: Routing, counts: Tensor) -> Routing:
        buckets, (tokens, choices) = self._buckets(counts, routing.topk_ids), routing.topk_ids.shape
        if self._sorts_by_block(tokens, counts):
            hopper_sort.sort(self.launch, routing.topk_ids, buckets)
        else:
            grid = (ceil_div(tokens * choices, 128),)
            self.launch(_sort_pairs, grid, routing.topk_ids, *buckets, tokens, CHOICES=choices, BLOCK=128)
        return routing._replace(buckets=buckets)
