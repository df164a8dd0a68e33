"""Drafting with the checkpoint's MTP layer: one pass for each draft, with one token of each request in it."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.runs import Runs
from moesaic.kernels.operands import SamplingMetadata
from moesaic.models.mtp import Predictor
from moesaic.protocol.steps import StepHeader
from moesaic.worker.batches import BatchBuilder, StepInput
from moesaic.worker.sampling.sampler import Sampler
from moesaic.worker.sampling.verifier import DraftVerifier
from moesaic.worker.speculation.drafter import Drafter, by_batch


class MtpDrafter(Drafter):
    predictor: Predictor

    def __init__(self, batches: BatchBuilder, sampler: Sampler, verifier: DraftVerifier, graph_inputs: Tensor) -> None:
        super().__init__(batches, sampler, verifier, graph_inputs)
        self.predictor = Predictor(self._decoder, self._state.token_table, self._state.kv_cache)

    def draft(self, header: StepHeader, runs: Runs, drafts: int) -> None:
        for done in range(drafts):  # the first pass is of the position before the newest token
            self._run_pass(header, Runs(runs.rows, runs.starts - 1 + done, np.ones_like(runs.counts)))

    def dummy_run(self, header: StepHeader, runs: Runs) -> None:
        self._run_pass(header, runs)

    def capture_pass(self, header: StepHeader, runs: Runs) -> None:
        # A request that drafts has two tokens or more in the step's graph, so the larger buckets need no pass.
        buckets, rows = self._batches.limits.graph_buckets, self._batches.limits.rows
        if header.graph_bucket <= buckets[bisect_left(buckets, min(rows, buckets[-1] // 2))]:
            self._run_pass(header, runs)  # whatever is set up on first use must not be met in a capture
            self.graphs.capture("draft pass", header, partial(self._pass, *self._prepare(header, runs)))
            self._run_pass(header, runs)  # the first replay uploads the graph

    def _run_pass(self, header: StepHeader, runs: Runs) -> None:
        self.graphs.run("draft pass", header, partial(self._pass, *self._prepare(header, runs)))

    def _prepare(self, header: StepHeader, runs: Runs) -> tuple[StepInput, SamplingMetadata]:
        step = self._build(header, runs)
        tokens = sum(len(batch.attention.tokens.rows) for batch in step.batches)
        return step, self._draws(header, tokens, step.places, runs.rows)

    def _pass(self, step: StepInput, draws: SamplingMetadata) -> None:
        states, rows = self._verifier.states, draws.rows
        inputs = zip(step.batches, by_batch(step, states.index_select(0, rows)), strict=True)
        passes = [self.predictor.forward(*each) for each in inputs]
        results = step.dispatcher.drive(self._tracer.staged(passes, (len(self._decoder.spec.layers),)))
        if not len(rows):
            return
        hidden = results[0] if len(results) == 1 else torch.cat(results)
        states[rows] = hidden
        for batch, positions in zip(step.batches, by_batch(step, draws.positions), strict=True):
            torch.add(batch.attention.tokens.positions, 2, out=positions)
        # The model's own draw at that position will have the same noise, which makes the two likelier to agree.
        self._decoder.kernels.sample(self._decoder.logits(hidden), draws, self._state.token_table)
