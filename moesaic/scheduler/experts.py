"""The experts' loads and placement. They are kept here because the scheduler outlives the workers.

Every so many steps the workers hand in their counts, the balancer reviews them in a process of its own, and its plan
goes out a few layers at a time. Each of these answers later, so nothing here waits.
"""

import logging
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from moesaic.config.job import Job
from moesaic.protocol import experts as calls
from moesaic.protocol.commands import Answer, CountExperts, MoveExperts
from moesaic.protocol.experts import ExpertCall, Task
from moesaic.protocol.steps import Int32s, pack, unpack
from moesaic.scheduler.commands import CommandQueue, Done

logger = logging.getLogger(__name__)

MEMORY = 0.5  # the weight of a period's loads against the next one's
COUNTERS = ("eplb_rebalances", "eplb_skipped_rebalances", "eplb_experts_moved", "eplb_pause_seconds")


class EplbController:
    def __init__(self, job: Job, commands: CommandQueue, ask_balancer: Callable[[Task], None]) -> None:
        self.counters: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self.gauges = {"eplb_longest_pause_seconds": 0.0}
        self._settings, self._model, self._commands, self._ask_balancer = (
            job.settings,
            job.model,
            commands,
            ask_balancer,
        )
        self._table = np.empty((len(job.model.layers), 0), np.int32)  # what all workers have confirmed
        self._first_table, self._nodes = b"", 1
        self._recent = np.zeros((len(job.model.layers), job.model.moe.experts))
        self._record = np.zeros_like(self._recent)
        self._recording = False
        self._steps = 0  # since the last review began
        self._reviewing = False
        self._awaited: deque[Done] = deque()  # from the balancer

    @property
    def table(self) -> Int32s:
        """Empty until the first workers have loaded."""
        return pack(self._table)

    def adopt(self, table: Int32s, nodes: int) -> None:
        self._table = unpack(table).reshape(len(self._table), -1).copy()
        self._first_table, self._nodes = self._first_table or table, nodes

    def stepped(self) -> None:
        """A step with tokens has been planned."""
        self._steps += 1
        if self._steps >= self._settings.eplb_rebalance_num_iterations and self._first_table and not self._reviewing:
            self._steps, self._reviewing = 0, True
            self._count(self._review, self._end_review)

    def hear_balancer(self, answer: Answer) -> None:
        self._awaited.popleft()(answer)

    def call(self, call: ExpertCall, reply: Done) -> None:
        if not self._first_table:
            reply(Answer(error="The model is still loading."))
        elif isinstance(call, calls.FetchPlacement):
            reply(Answer({"physical_to_logical_map": self._table.tolist()}))
        else:
            self._count(lambda: self._answer(call, reply), reply)

    def _count(self, then: Callable[[], None], failed: Done) -> None:
        def counted(answer: Answer) -> None:
            if answer.error is not None:
                return failed(answer)
            counts = np.frombuffer(answer.result["counts"], np.int64).reshape(-1, self._model.moe.experts)
            for loads in (self._recent, self._record) if self._recording else (self._recent,):
                loads[list(self._model.moe_layers)] += counts
            then()

        self._commands.send(CountExperts(), counted)

    def _ask(self, kind: Any, loads: np.ndarray, done: Done) -> None:
        self._awaited.append(done)
        self._ask_balancer(
            Task(kind=kind, loads=loads.tobytes(), table=self.table, first_table=self._first_table, nodes=self._nodes)
        )

    def _answer(self, call: ExpertCall, reply: Done) -> None:
        match call:
            case calls.StartRecord() if self._recording:
                reply(Answer({"message": "The recording that had begun goes on."}))
            case calls.StartRecord():
                self._recording = True
                self._record.fill(0)
                reply(Answer({"message": "Recording."}))
            case calls.StopRecord():
                reply(Answer({"message": "Stopped." if self._recording else "Nothing was being recorded."}))
                self._recording = False
            case calls.DumpRecord() if not self._record.any():
                way_out = "Send requests" if self._recording else "Call /start_expert_distribution_record"
                reply(Answer(error=f"The record is empty: no token was counted, or all were dumped. {way_out} first."))
            case calls.DumpRecord():
                self._dump(call.format, reply)
            case calls.FetchReport() if not self._recent.any():
                reply(Answer(error="No token has reached an expert yet. Send requests first."))
            case calls.FetchReport():
                self._ask("report", self._recent, reply)

    def _dump(self, kind: str, reply: Done) -> None:
        loads, self._record = self._record, np.zeros_like(self._record)

        def written(answer: Answer) -> None:
            if answer.error is not None:
                self._record += loads
            reply(answer)

        self._ask(kind, loads, written)

    def _review(self) -> None:
        self._ask("review", self._recent, self._reviewed)
        self._recent *= MEMORY

    def _reviewed(self, answer: Answer) -> None:
        if answer.error is not None:
            return self._end_review(answer)
        self.gauges["eplb_balance"] = answer.result["balance"]
        target = unpack(answer.result["table"]).reshape(self._table.shape)
        if moved := int((target != self._table).sum()):
            balances = answer.result["balance"], answer.result["planned"]
            logger.info("Moving %d experts, to take the balance from %.3f to %.3f.", moved, *balances)
            return self._move_towards(target)
        self.counters["eplb_skipped_rebalances"] += self._settings.enable_eplb
        self._end_review(answer)

    def _move_towards(self, target: np.ndarray) -> None:
        layers = np.flatnonzero((target != self._table).any(1))[: self._settings.eplb_rebalance_layers_per_chunk]

        def moved(answer: Answer) -> None:
            if answer.error is not None:  # the new workers load the layers as they were, and the next review goes on
                return self._end_review(answer)
            gauges, seconds = self.gauges, answer.result["seconds"]
            gauges["eplb_longest_pause_seconds"] = max(gauges["eplb_longest_pause_seconds"], seconds)
            self.counters["eplb_pause_seconds"] += seconds
            self.counters["eplb_experts_moved"] += int((target[layers] != self._table[layers]).sum())
            self._table[layers] = target[layers]
            if (target != self._table).any():
                return self._move_towards(target)
            self.counters["eplb_rebalances"] += 1
            self._end_review(answer)

        self._commands.send(MoveExperts(layers.tolist(), target[layers].tolist()), moved)

    def _end_review(self, _: Answer) -> None:
        self._reviewing = False
