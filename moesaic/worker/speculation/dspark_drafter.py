"""Drafting with the checkpoint's DSpark stages: one pass, with a whole block for each request in it."""

from bisect import bisect_left
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from moesaic.attention.runs import Runs
from moesaic.kernels.operands import SamplingMetadata
from moesaic.models.dspark import BlockPredictor
from moesaic.protocol.steps import StepHeader, pack
from moesaic.worker.batches import BatchBuilder, StepInput
from moesaic.worker.sampling.sampler import Sampler
from moesaic.worker.sampling.verifier import DraftVerifier
from moesaic.worker.speculation.drafter import Drafter


class DsparkDrafter(Drafter):
    """The pass has one graph for each bucket, and the draws after it one for each number of drafts."""

    predictor: BlockPredictor

    def __init__(
        self, batches: BatchBuilder, sampler: Sampler, verifier: DraftVerifier, graph_inputs: Tensor, most_drafts: int
    ) -> None:
        super().__init__(batches, sampler, verifier, graph_inputs)
        self.predictor = BlockPredictor(self._decoder, self._state.token_table, self._state.kv_cache)
        self._block, self._most_drafts = self.predictor.spec.block, most_drafts

    def draft(self, header: StepHeader, runs: Runs, drafts: int) -> None:
        step, draws = self._prepare(header, runs)
        hidden = self.graphs.run("draft pass", header, partial(self._pass, step))
        self.graphs.run(f"draw of {drafts} drafts", header, partial(self._draw, step, hidden, draws, drafts))

    def dummy_run(self, header: StepHeader, runs: Runs) -> None:
        if fitted := self._fitted(header, runs):
            self.draft(*fitted, 1)

    def capture_pass(self, header: StepHeader, runs: Runs) -> None:
        buckets = self._batches.limits.graph_buckets
        most_tokens = min(self._batches.limits.rows * self._block, buckets[-1])
        fitted = header.graph_bucket <= buckets[bisect_left(buckets, most_tokens)] and self._fitted(header, runs)
        if not fitted or self.graphs.holds("draft pass", fitted[0]):  # a split step and an unsplit one share a pass
            return
        header, runs = fitted
        step, draws = self._prepare(header, runs)
        every_count, hidden = range(self._most_drafts, 0, -1), self._pass(step)
        for drafts in every_count:  # whatever is set up on first use must not be met in a capture
            self._draw(step, hidden, draws, drafts)
        hidden = self.graphs.capture("draft pass", header, partial(self._pass, step))
        for drafts in every_count:
            self.graphs.capture(f"draw of {drafts} drafts", header, partial(self._draw, step, hidden, draws, drafts))
        self.draft(header, runs, self._most_drafts)  # the first replay uploads the graphs

    def _fitted(self, header: StepHeader, runs: Runs) -> tuple[StepHeader, Runs] | None:
        """A pass for as many of a warm-up step's requests as a real one can hold, on every group."""
        requests = min(len(runs.rows), (header.graph_bucket or self._batches.limits.step_tokens) // self._block)
        tokens = pack([requests * self._block] * self._decoder.groups.layout.attn_dp_size)
        return (replace(header, group_tokens=tokens, split=False), runs.take(np.arange(requests))) if requests else None

    def _prepare(self, header: StepHeader, runs: Runs) -> tuple[StepInput, SamplingMetadata]:
        requests = len(runs.rows)
        step = self._build(header, runs._replace(counts=np.full_like(runs.counts, self._block)))
        return step, self._draws(header, header.graph_bucket // self._block or requests, np.arange(requests), runs.rows)

    def _pass(self, step: StepInput) -> Tensor:
        (batch,), stages = step.batches, [stage.index for stage in self.predictor.decoder.layers]
        return step.dispatcher.drive(self._tracer.staged([self.predictor.forward(batch)], stages))[0]

    def _draw(self, step: StepInput, hidden: Tensor, draws: SamplingMetadata, drafts: int) -> None:
        if not (requests := len(draws.rows)):
            return
        block, token_table = self._block, self._state.token_table
        wanted = hidden[: requests * block].unflatten(0, (requests, block))[:, :drafts]
        logits = self._decoder.logits(wanted.flatten(0, 1).contiguous()).unflatten(0, (requests, drafts))
        newest = step.batches[0].attention.tokens.positions[: requests * block : block]
        for done in range(drafts):
            torch.add(newest, done + 1, out=draws.positions)
            bias = self.predictor.markov_bias(token_table[draws.rows, newest + done])
            # The model's own draw at that position will have the same noise, which makes the two likelier to agree.
            self._decoder.kernels.sample(logits[:, done] + bias, draws, token_table)
