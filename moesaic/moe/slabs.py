"""Running the experts on what a dispatch brought, or slab by slab where that would have been too much for a rank."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.operands import Activations, PartialSum, Routing
from moesaic.moe.dispatch import Arrived, Overflow

# From what has arrived, about how many tokens all ranks sent, and whether this layer's experts may have run before,
# to what `Arrived.combine` takes.
Experts: TypeAlias = Callable[[Arrived, int, bool], Any]


def start_combine(
    dispatched: Arrived | Overflow, experts: Experts, job_tokens: int, again: bool = False
) -> Callable[[], PartialSum]:
    if not isinstance(dispatched, Overflow):
        return dispatched.combine(experts(dispatched, job_tokens, again))
    kernels, dispatch, count = dispatched.kernels, dispatched.dispatcher.dispatch, dispatched.slabs
    results: list[Any] = []
    for first in range(count):  # every n-th token, since neighbours tend to choose alike
        plain, data, scale, slots, weights = (
            _every(each, first, count) for each in (dispatched.plain, *dispatched.rows[:2], *dispatched.routing[:2])
        )
        rows, routing = Activations(data, scale, dispatched.rows.quant), Routing(slots, weights)
        # A slab that is still too large is cut again. One token from each rank always fits.
        slab = start_combine(dispatch(plain, rows, routing)(), experts, ceil_div(job_tokens, count), True)()
        results.append(slab if kernels.invariant else kernels.reduce(slab))
    whole = _joined_terms(results) if kernels.invariant else PartialSum(_interleaved(results)[None])
    return lambda: whole


def _every(tensor: Tensor | None, first: int, count: int) -> Any:
    return None if tensor is None else tensor[first::count].clone(memory_format=torch.contiguous_format)


def _interleaved(parts: list[Any]) -> Tensor:
    whole = parts[0].new_empty(sum(map(len, parts)), *parts[0].shape[1:])
    for first, part in enumerate(parts):
        whole[first :: len(parts)] = part
    return whole


def _joined_terms(slabs: list[Any]) -> PartialSum:
    """The terms stay apart, so that a token's sum has the bits that it has without slabs."""
    places, before = [], 0
    for slab in slabs:
        places.append(slab.places + before)
        before += len(slab.rows)
    rows, weights = torch.cat([slab.rows for slab in slabs]), _interleaved([slab.weights for slab in slabs])
    return PartialSum(rows, weights, _interleaved(places))
