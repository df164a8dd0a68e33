"""One step, top to bottom. Nothing here waits for the device."""

import torch
from torch import Tensor

from moesaic.models.decoder import Decoder
from moesaic.protocol.steps import StepPlan
from moesaic.worker.batches import BatchBuilder, Runs
from moesaic.worker.capacity import Limits
from moesaic.worker.sampler import Sampled, Sampler
from moesaic.worker.state import DeviceState


class Runner:
    def __init__(self, decoder: Decoder, state: DeviceState, limits: Limits, model_dir: str) -> None:
        self.decoder = decoder
        self.state = state
        self.limits = limits
        self._batches = BatchBuilder(decoder, state, limits)
        self._sampler = Sampler(decoder, state.token_table, model_dir)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        # Room for nine words a token, and for the segments of far more workers than a GPU has.
        words = 9 * max(limits.graph_buckets, default=0) + (1 << 15)
        self._graph_inputs = torch.empty(words, dtype=torch.int32, device=decoder.kernels.device)

    def run(self, plan: StepPlan) -> Sampled:
        self.state.apply(plan.group)
        for admission in plan.group.admitted:
            self._sampler.admit(admission)
        runs, bucket = Runs.of(plan.group), plan.header.graph_bucket
        batch = self._batches.build(
            plan.header, runs, self._sampler.scored_runs(runs), self._graph_inputs if bucket else None
        )
        if bucket in self._graphs:
            graph, hidden = self._graphs[bucket]
            graph.replay()
        else:
            hidden = self.decoder.forward(batch, self.state.token_table, self.state.cache)
        return self._sampler.sample(hidden, runs)

    def capture(self, plan: StepPlan) -> None:
        """Record the forward pass of the plan's bucket. Graphs share their memory, so take the largest first."""
        batch = self._batches.build(plan.header, Runs.of(plan.group), [], self._graph_inputs)
        pool = next((graph.pool() for graph, _ in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog thread asks CUDA questions meanwhile, which the default mode would count as errors.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        hidden = self.decoder.forward(batch, self.state.token_table, self.state.cache)
        graph.capture_end()
        self._graphs[plan.header.graph_bucket] = graph, hidden
