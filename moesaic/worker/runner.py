"""One step, top to bottom. Nothing here waits for the device."""

import torch
from torch import Tensor

from moesaic.config.job import Job
from moesaic.kernels.operands import MAX_FIXED_KV_SPLITS
from moesaic.models.decoder import Decoder
from moesaic.moe.dispatch import Dispatchers, LocalDispatcher
from moesaic.protocol.steps import StepPlan, unpack
from moesaic.worker.batches import BatchBuilder, StepInput, runs_of
from moesaic.worker.experts import EplbWorker
from moesaic.worker.graphs import Graphs
from moesaic.worker.limits import Limits
from moesaic.worker.sampling.sampler import Sampled, Sampler
from moesaic.worker.speculation.speculator import Speculation
from moesaic.worker.state import DeviceState


class ModelRunner:
    def __init__(
        self,
        job: Job,
        decoder: Decoder,
        state: DeviceState,
        limits: Limits,
        dispatchers: Dispatchers,
        collectives: str = "",
    ) -> None:
        self.collectives = collectives  # as `/server_info` describes them
        self.job = job
        self.decoder = decoder
        self.state = state
        self.limits = limits
        self.batches = BatchBuilder(decoder, state, limits, dispatchers, job.piecewise_graphs)
        self.tracer = decoder.groups.world.tracer
        self.experts = EplbWorker(decoder)
        self._moe_layers = job.model.moe_layers
        self._graphs = Graphs(self.tracer)
        self.sampler = Sampler(decoder, state.token_table, job.model_dir, self._graphs)
        self.grammars = self.sampler.grammars
        # Room for each token's words and splits, and for the splits of far more workers than a GPU has.
        words = (8 + 4 * MAX_FIXED_KV_SPLITS) * max(limits.graph_buckets, default=0) + (1 << 15)
        # Sparse attention has splits for each slab too, and a long context makes for many slabs.
        words += (64 if job.model.indexer else 8) * max((graph.tokens for graph in limits.mixed_graphs), default=0)
        self._graph_inputs = torch.empty(2, words, dtype=torch.int32, device=decoder.kernels.device)
        drafts = job.settings.drafts
        self.speculation = Speculation(self.batches, self.sampler, self._graph_inputs, drafts) if drafts else None

    def run(self, plan: StepPlan) -> Sampled:
        header, runs = plan.header, runs_of(plan.group)
        self.state.apply(plan.group)
        self.experts.begin(header)
        self.grammars.begin(plan)
        for admission in plan.group.admitted:
            self.sampler.admit(admission)
        if speculation := self.speculation:
            speculation.draft(plan, runs)
        into = self._graph_inputs if header.graph_bucket else None
        step = self.batches.build(header, runs, self.sampler.scored_runs(runs), into)
        if speculation:
            speculation.locate(plan, step)
        if header.graph_bucket:  # a graph cannot wait between its layers
            self.state.kv_cache.finish_load()
        if header.graph_bucket or unpack(header.group_tokens).any():
            hidden = self._graphs.run("forward pass", header, lambda: self._forward(step), step.batches[0].moe)
        else:  # the step only carries a command
            hidden = self.decoder.embedding[:0]
        self.state.kv_cache.finish_load()
        sampled = self.sampler.sample(header, hidden, runs, step.places, plan.group.decodes)
        if speculation:
            speculation.draft_extend(plan, step, hidden)
        return sampled

    def capture(self, plan: StepPlan) -> None:
        """Record the forward pass of the plan's bucket. Take the largest first."""
        step = self.batches.build(plan.header, runs_of(plan.group), [], self._graph_inputs)
        if plan.header.mixed and self.job.piecewise_graphs:
            (batch,) = step.batches
            batch = batch._replace(moe=batch.moe._replace(leave_graph=self._graphs.leave))
            step = StepInput([batch], LocalDispatcher(), step.places)  # the real one drives each replay
        hidden = self._graphs.capture("forward pass", plan.header, lambda: self._forward(step))
        self.sampler.capture(plan.header, hidden)
        if self.speculation:
            self.speculation.capture(plan, step, hidden)

    def end_captures(self) -> None:
        """From now on, a step whose graph is missing is reported."""
        self._graphs.complete = True
        if self.speculation and self.speculation.drafter:
            self.speculation.drafter.graphs.complete = True

    def _forward(self, step: StepInput) -> Tensor:
        passes = [self.decoder.forward(batch, self.state.token_table, self.state.kv_cache) for batch in step.batches]
        states = step.dispatcher.drive(self.tracer.staged(passes, self._moe_layers))
        return states[0] if len(states) == 1 else torch.cat(states)
