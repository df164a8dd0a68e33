"""Choosing each token's experts."""

import torch
from torch import Tensor
from torch.nn import functional

from moesaic.kernels.operands import Replicas, RouterRule, Routing
from moesaic.kernels.reference.rows import RowOps, added


def _best(scores: Tensor, count: int) -> Tensor:
    # Exact ties occur. The lower index wins, on every device.
    return scores.argsort(dim=1, descending=True, stable=True)[:, :count]


class RoutingOps(RowOps):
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
        """Choose experts for the tokens whose `present` is not zero; the others become padding.

        `counts` is zeros, one for each slot. With it, a GPU also sorts the pairs by slot, as `sort_pairs` would.
        Each expert's tokens are added to `expert_load`. Without `replicas`, an expert's slot is its own number.
        """
        logits = added(logit_parts)
        scores = logits.sigmoid() if rule.sigmoid else logits.softmax(1)
        biased_scores = scores if bias is None else scores + bias
        if rule.top_groups < rule.groups:
            grouped = biased_scores.unflatten(1, (rule.groups, -1))
            group_scores = grouped.topk(min(1 + rule.sigmoid, grouped.shape[2]), dim=2).values.sum(2)
            barred = torch.ones_like(group_scores, dtype=torch.bool)
            barred.scatter_(1, _best(group_scores, rule.top_groups), False)
            biased_scores = grouped.masked_fill(barred[..., None], -torch.inf).flatten(1)
        return self._placed(scores, _best(biased_scores, rule.top_k), rule, present, expert_load, replicas)

    def route_softplus(
        self,
        logit_parts: Tensor,
        bias: Tensor | None,
        chosen: Tensor | None,
        rule: RouterRule,
        present: Tensor,
        counts: Tensor | None,
        expert_load: Tensor | None = None,
        replicas: Replicas | None = None,
    ) -> Routing:
        """As `route`, where a score is sqrt(softplus(logit)). There is either a `bias`, or each token's `chosen`."""
        scores = functional.softplus(added(logit_parts)).sqrt()
        if chosen is None:
            assert bias is not None
            chosen = _best(scores + bias, rule.top_k)
        return self._placed(scores, chosen.long(), rule, present, expert_load, replicas)

    def _placed(
        self,
        scores: Tensor,
        slots: Tensor,
        rule: RouterRule,
        present: Tensor,
        expert_load: Tensor | None,
        replicas: Replicas | None,
    ) -> Routing:
        tokens, experts = scores.shape
        weights = scores.gather(1, slots)
        if rule.normalize:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        padding = present[:, None] == 0
        if expert_load is not None:
            expert_load.index_add_(0, slots.flatten(), (~padding).expand_as(slots).flatten().to(expert_load.dtype))
        if replicas is not None:
            turns = torch.arange(tokens, device=self.device)[:, None] % replicas.starts.diff()[slots]
            slots = replicas.slots[replicas.near, replicas.starts[slots] + turns]
        routed = experts if replicas is None else replicas.slots.shape[1]
        always = torch.arange(routed, routed + rule.always, device=self.device).expand(tokens, -1)
        slots = torch.cat([slots, always], 1).int()
        weights = functional.pad(weights * rule.scale, (0, rule.always), value=1.0)
        return Routing(slots.masked_fill(padding, -1), weights.masked_fill(padding, 0.0))

    def sort_pairs(self, routing: Routing, counts: Tensor) -> Routing:
        """Ready a routing for `experts`. `counts` is zeros, one for each slot."""
        return routing
