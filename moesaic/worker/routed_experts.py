"""`--enable-return-routed-experts`: the experts that each token chose, for a trainer that replays the routing."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from moesaic.arithmetic import ceil_div
from moesaic.kernels.operands import Routing
from moesaic.models.layer import ForwardBatch
from moesaic.protocol.steps import RoutedRun, StepPlan, pack, unpack
from moesaic.worker.batches import runs_of
from moesaic.worker.runner import ModelRunner
from moesaic.worker.staging import download

Collected: TypeAlias = Callable[[], dict[int, RoutedRun]]  # by row; it waits for the device

ROW, POSITION, SLOTS = range(3)  # a token's columns; the last is the first of [MoE layers, top k]


class _Pass:
    """Writes one forward pass into `table`, whose address a graph may hold."""

    def __init__(self, table: Tensor, top_k: int) -> None:
        self._layers, self._top_k = iter(table[:, SLOTS:].split(top_k, 1)), top_k

    def residual(self, stream: Tensor) -> None:
        pass

    def routing(self, routing: Routing) -> None:
        next(self._layers).copy_(routing.topk_ids[:, : self._top_k])


class RoutedExperts:
    """Make it before graphs are captured."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._model, self._group = runner, runner.job.model, runner.decoder.token_group
        limits, columns = runner.limits, SLOTS + len(self._model.moe_layers) * self._model.moe.top_k
        tokens = max(limits.step_tokens, *limits.graph_buckets, *(graph.tokens for graph in limits.mixed_graphs), 1)
        shape = 2, ceil_div(tokens, self._group.size), columns  # by micro-batch, for this rank's share of the tokens
        self._table = torch.zeros(shape, dtype=torch.int32, device=runner.decoder.kernels.device)
        self._asking = np.zeros(limits.rows + 1, bool)
        runner.decoder.observer, runner.decoder.routes_every_token = self._observe, True

    def _observe(self, batch: ForwardBatch) -> _Pass:
        tokens, count = batch.attention.tokens, len(batch.read)
        own, table = slice(count * self._group.rank, count * (self._group.rank + 1)), self._table[batch.micro_batch]
        table[:, ROW] = -1
        table[:count, ROW] = torch.where(batch.moe.present != 0, tokens.rows[own], -1)
        table[:count, POSITION] = tokens.positions[own]
        return _Pass(table[:count], self._model.moe.top_k)

    def collect(self, plan: StepPlan) -> Collected | None:
        """Call once the step is queued. It is a collective of the DP group, if any of the step's requests asks."""
        for admission in plan.group.admitted:
            self._asking[admission.row] = admission.sampling.return_routed_experts
        runs = runs_of(plan.group)
        if not len((runs := runs.take(self._asking[runs.rows])).rows):
            return None
        header, model = plan.header, self._model
        most = ceil_div(max(header.graph_bucket, int(unpack(header.group_tokens).max())), self._group.size)
        own = self._table[: 1 + header.split, :most].flatten(0, 1).clone()
        on_host = download(self._group.all_gather(own, "routed experts").wait())
        arrived = torch.cuda.current_stream().record_event() if own.is_cuda else None
        layers = np.array(model.moe_layers, np.intp)
        expert_in_slot = self._runner.experts.placement.table  # as it is for this step

        def by_row() -> dict[int, RoutedRun]:
            if arrived is not None:
                arrived.synchronize()
            table, found = on_host.numpy(), {}
            for row, start, count in zip(runs.rows.tolist(), runs.starts.tolist(), runs.counts.tolist(), strict=True):
                tokens = table[table[:, ROW] == row]
                slots = tokens[tokens[:, POSITION].argsort(), SLOTS:].reshape(count, len(layers), model.moe.top_k)
                experts = np.zeros((count, len(model.layers), model.moe.top_k), np.int32)
                experts[:, layers] = expert_in_slot[layers[:, None], slots]
                found[row] = RoutedRun(start, pack(experts))
            return found

        return by_row
