"""One suite for every dispatcher. A stand-in expert multiplies a token by gains that only its own rank and slot have,
so each rank can work out, with no exchange, what its tokens must come back as."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.config.job import Job
from moesaic.kernels.operands import Activations, PartialSum, Quant, Routing
from moesaic.moe.dispatch import Arrived, Dispatcher, Dispatchers, MaskedDispatchOutput
from moesaic.moe.slabs import start_combine
from moesaic.parallel.overlap import Pause, Pausing
from moesaic.worker.limits import Limits

LAYERS = 2  # so that buffers are used again


class Outcome(NamedTuple):
    """The same on all ranks."""

    dispatcher: str
    case: str
    fault: str | None


class Sample(NamedTuple):
    plain: Tensor
    rows: Activations
    routing: Routing

    def tensors(self) -> list[Tensor]:
        return [each for each in (self.plain, *self.rows[:2], *self.routing[:2]) if each is not None]


class Suite:
    """All ranks make the same calls."""

    def __init__(self, job: Job, dispatchers: Dispatchers) -> None:
        self.dispatchers, self.kernels, self.layout = dispatchers, dispatchers.kernels, job.layout
        self.rank, self.hidden, self.top_k = dispatchers.groups.world.rank, job.model.hidden_size, job.model.moe.top_k
        self.quant = Quant(fp8.block[1], fp8.power_of_two_scales) if (fp8 := job.model.expert_fp8) else None
        self._random = torch.Generator(self.kernels.device).manual_seed(self.rank)
        shape = self.layout.ep_size, self.layout.expert_tp_size, dispatchers.slots, math.gcd(self.hidden, 16)
        gains = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(self.kernels.device)
        self._own_gains, self._whole_gains = gains.flatten(0, 1)[self.rank], gains.sum(1).flatten(0, 1)

    def sample(self, tokens: int, real: int | None = None, one_expert: bool = False) -> Sample:
        """The tokens after the first `real` are padding."""
        device, group, slots = self.kernels.device, self.quant.group if self.quant else 16, len(self._whole_gains)

        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape, generator=self._random, device=device)

        # Whole numbers up to 7, times a power of two for each group, come through any quantisation unchanged.
        values = (uniform(tokens, ceil_div(self.hidden, group), group) * 14 - 7).round()
        values[..., 0] = 7
        values *= (uniform(*values.shape[:2], 1) * 4).floor().exp2()
        plain = values.flatten(1)[:, : self.hidden].to(self.kernels.dtype).contiguous()
        chosen = uniform(tokens, slots).argsort(1)[:, : self.top_k].int().contiguous()
        if one_expert:
            chosen[:, 0], chosen[:, 1:] = slots - 1, -1
        chosen[tokens if real is None else real :] = -1
        weights = (0.5 + uniform(tokens, self.top_k)) * (chosen >= 0)
        return Sample(plain, self.kernels.quantize(plain, self.quant), Routing(chosen, weights))

    def crowded(self, sample: Sample) -> Sample:
        """Every token chooses the first slots, which outside a graph takes slabs on any but the fewest ranks."""
        chosen = sample.routing.topk_ids
        chosen.copy_(torch.arange(self.top_k, device=chosen.device))
        return sample

    def experts(self, dispatched: Arrived, job_tokens: int = 0, again: bool = False) -> PartialSum | Tensor:
        """What `dispatched.combine` takes. It is NaN if the arrivals' own counts are wrong."""
        rows, dtype = dispatched.rows, self.kernels.dtype
        values = rows.data.float()
        if rows.scale is not None and rows.quant is not None:
            values *= rows.scale.repeat_interleave(rows.quant.group, -1)[..., : self.hidden]
        if isinstance(dispatched, MaskedDispatchOutput):
            used = torch.arange(values.shape[1], device=values.device) < dispatched.counts[:, None]
            used &= dispatched.counts.sum() <= dispatched.pairs
            return _times(values, self._own_gains[:, None]).masked_fill_(~used[..., None], torch.nan).to(dtype)
        slots, weights, _ = dispatched.routing
        if self.kernels.invariant:  # each pair's result goes home unweighted
            pairs = _times(values[:, None], self._own_gains[slots]).masked_fill_(slots[..., None] < 0, torch.nan)
            return PartialSum(pairs.flatten(0, 1).to(dtype), weights)
        totals = _times(values, (self._own_gains[slots] * weights[..., None]).sum(1))
        totals.masked_fill_((weights == 0).all(1, keepdim=True), 0)
        return PartialSum(totals.masked_fill_((slots >= 0).sum() > dispatched.pairs, torch.nan).to(dtype)[None])

    def judge(self, samples: Sequence[Sample], results: Sequence[Tensor]) -> str | None:
        """The fault of the rank that has the worst, if any has one."""
        worst = torch.zeros(1, device=self.kernels.device)
        for sample, result in zip(samples, results, strict=True):
            slots, weights, _ = sample.routing
            expected = _times(sample.plain.float(), (self._whole_gains[slots] * weights[..., None]).sum(1))
            errors = (result - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
            worst = torch.cat([worst, errors.nan_to_num(torch.inf, torch.inf)]).amax(0, keepdim=True)
        error, rank = self.dispatchers.groups.world.all_gather(worst).wait().max(0)
        if error <= (1e-5 if self.kernels.dtype == torch.float32 else 2e-2):  # a sum is rounded on each rank it passes
            return None
        return f"a token of rank {int(rank)} came back with a relative error of {float(error):.2g}"

    def check(self, dispatcher: Dispatcher, samples: Sequence[Sample], in_graph: bool = False) -> str | None:
        """Send one micro-batch or two through `dispatcher`. Returns the fault, if any."""
        layered = [sample for sample in samples for _ in range(LAYERS)]
        fault = self.judge(layered, self._run(dispatcher, samples))
        if fault or not in_graph:
            return fault
        inputs, graph = [self.sample(len(sample.plain)) for sample in samples], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = self._run(dispatcher, inputs)
        graph.replay()
        for held, sample in zip(inputs, samples, strict=True):
            for target, source in zip(held.tensors(), sample.tensors(), strict=True):
                target.copy_(source)
        graph.replay()
        return (fault := self.judge(layered, results)) and f"in a CUDA graph, {fault}"

    def _run(self, dispatcher: Dispatcher, samples: Sequence[Sample]) -> list[Tensor]:
        def forward(sample: Sample) -> Pausing[list[Tensor]]:
            results = []
            for _ in range(LAYERS):
                yield Pause.PROJECTED
                yield Pause.ROUTED
                finish_dispatch = dispatcher.dispatch(*sample)
                yield Pause.DISPATCHING
                finish_combine = start_combine(finish_dispatch(), self.experts, 0)
                del finish_dispatch
                yield Pause.COMBINING
                results.append(self.kernels.reduce(finish_combine()))
                yield Pause.COMBINED
            return results

        return [result for results in dispatcher.drive([forward(sample) for sample in samples]) for result in results]

    def _cases(self, cap: int, fixed_shapes: bool) -> Iterator[tuple[str, list[Sample]]]:
        group, groups = self.layout.dp_rank(self.rank), self.layout.attn_dp_size

        def sample(tokens: int, padding: int = 0, one_expert: bool = False) -> Sample:
            return self.sample(cap if fixed_shapes else tokens, max(tokens - padding, 0), one_expert)

        uneven = cap * (group + 1) // (groups + 1)
        yield "no tokens", [sample(0)]
        yield "one token, on one group", [sample(int(group == groups - 1))]
        yield "uneven groups, with padding", [sample(uneven, padding=2)]
        yield "all tokens to one expert", [sample(min(cap, 1024), one_expert=True)]
        yield "all tokens to one rank's experts", [self.crowded(sample(cap))]
        yield f"{cap} tokens, the cap", [sample(cap)]
        yield "two micro-batches", [sample(uneven), sample(cap - uneven)]
        yield "two micro-batches, one empty", [sample(cap * (group % 2)), sample(cap * (1 - group % 2))]

    def run(self, limits: Limits) -> Iterator[Outcome]:
        """Every case, for each dispatcher that a server with these limits would use."""
        ranks, on_gpu = self.layout.attn_tp_size, self.kernels.device.type == "cuda"
        step, small = ceil_div(limits.step_tokens, ranks), self.dispatchers.slot_capacity // self.layout.world_size
        sizes = (small, False), (small or max(limits.graph_buckets, default=0) // ranks, True), (step, False)
        chosen = {}
        for cap, fixed_shapes in sizes:
            if cap:
                dispatcher = self.dispatchers.choose(cap, fixed_shapes=fixed_shapes)
                chosen[dispatcher.name + ", padded" * fixed_shapes] = dispatcher, cap, fixed_shapes
        for name, (dispatcher, cap, fixed_shapes) in chosen.items():
            for case, samples in self._cases(cap, fixed_shapes):
                yield Outcome(name, case, self.check(dispatcher, samples, fixed_shapes and on_gpu))
        for name, (dispatcher, cap, _) in chosen.items():
            yield Outcome(name, "after another dispatcher", self.check(dispatcher, [self.sample(cap)]))


def _times(values: Tensor, gains: Tensor) -> Tensor:
    """The gains repeat along a row."""
    return (values.unflatten(-1, (-1, gains.shape[-1])) * gains[..., None, :]).flatten(-2)
