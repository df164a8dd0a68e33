"""Drafting with the checkpoint's DSpark stages: one eager pass, with a whole block for each request in it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from moesaic.attention.runs import Runs
from moesaic.kernels.operands import SamplingMetadata
from moesaic.models.dspark import BlockPredictor
from moesaic.protocol.steps import StepHeader, pack
from moesaic.worker.batches import BatchBuilder, StepInput
from moesaic.worker.sampling.sampler import Sampler
from moesaic.worker.sampling.verifier import DraftVerifier
from moesaic.worker.staging import upload


class DsparkDrafter:
    def __init__(self, batches: BatchBuilder, sampler: Sampler, verifier: DraftVerifier) -> None:
        self._batches, self._sampler, self._verifier = replace(batches, drafts=True), sampler, verifier
        self._decoder, self._token_table = batches.decoder, batches.state.token_table
        self.predictor = BlockPredictor(self._decoder, self._token_table, batches.state.kv_cache)

    def draft(self, header: StepHeader, runs: Runs, drafts: int) -> None:
        """Each run starts at its request's newest token. Idle groups take part, for their experts."""
        block, kernels, requests = self.predictor.spec.block, self._decoder.kernels, len(runs.rows)
        step = self._batches.build(header, runs._replace(counts=np.full_like(runs.counts, block)), [], None)
        (batch,) = step.batches
        self._verifier.shift(batch.attention)
        stages = [stage.index for stage in self.predictor.decoder.layers]
        (hidden,) = step.dispatcher.drive(
            self._decoder.groups.world.tracer.staged([self.predictor.forward(batch)], stages)
        )
        if not requests:
            return
        wanted = hidden[: requests * block].unflatten(0, (requests, block))[:, :drafts]
        logits = self._decoder.logits(wanted.flatten(0, 1).contiguous()).unflatten(0, (requests, drafts))
        draws = SamplingMetadata(*upload(self._sampler.rules(runs.rows), kernels.device))
        newest = batch.attention.tokens.positions[: requests * block : block]
        for done in range(drafts):
            torch.add(newest, done + 1, out=draws.positions)
            bias = self.predictor.markov_bias(self._token_table[draws.rows, newest + done])
            # The model's own draw at that position will have the same noise, which makes the two likelier to agree.
            kernels.sample(logits[:, done] + bias, draws, self._token_table)

    def dummy_run(self, header: StepHeader, runs: Runs) -> None:
        """Draft for as many of a warm-up step's requests as a real pass can hold, on every group."""
        block, groups = self.predictor.spec.block, self._decoder.groups.layout.attn_dp_size
        if requests := min(len(runs.rows), self._batches.limits.step_tokens // block):
            header = StepHeader(step=header.step, group_tokens=pack([requests * block] * groups))
            self.draft(header, Runs(*(column[:requests] for column in runs)), 1)

    def draft_extend(self, step: StepInput, hidden: Tensor) -> None:
        """Every position of a step enters the stages' windows, whether or not the step drafted."""
        sizes = [len(batch.attention.tokens.rows) for batch in step.batches]
        for batch, states in zip(step.batches, hidden.split(sizes), strict=True):
            if len(states):
                self.predictor.store(batch.attention, states)
