"""Plans each step for all DP groups of one set of workers, and commits the tokens that come back."""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from moesaic.config.job import Job
from moesaic.protocol.commands import Command
from moesaic.protocol.steps import STEPS_IN_FLIGHT, Capacity, StepHeader, StepPlan, StepResult, pack, unpack
from moesaic.scheduler.group import Chunk, Group
from moesaic.scheduler.policy import PREFILL_GAP, should_prefill
from moesaic.scheduler.rows import Indices, RowTable, Tokens
from moesaic.scheduler.sequence import TOKEN_BYTES


@dataclass(slots=True)
class Step:
    number: int
    slots: Indices  # of its runs, group by group
    split: bool
    results: dict[int, StepResult] = field(default_factory=dict)


class Planner:
    def __init__(self, job: Job, capacity: Capacity) -> None:
        count = job.layout.attn_dp_size
        self.capacity = capacity
        self._settings = job.settings
        self.table = RowTable(count * capacity.rows, job.model.vocab_size)
        self.groups = [Group(g, capacity, self.table, not job.settings.disable_radix_cache) for g in range(count)]
        self.in_flight: deque[Step] = deque()
        self._next_step = 0
        self._last_prefill = -PREFILL_GAP - 1
        self._first_slots = np.arange(count + 1) * capacity.rows
        self._row_of_slot = np.tile(np.arange(capacity.rows, dtype=np.int32), count)

    @property
    def reported(self) -> int:
        """The last step that every group has reported."""
        return self._next_step - len(self.in_flight) - 1

    @property
    def has_room(self) -> bool:
        return len(self.in_flight) < STEPS_IN_FLIGHT

    def plan(self, command: Command | None = None) -> list[StepPlan] | None:
        """The next step, by group: every decode, then prompts up to the step's tokens. None if nothing can run."""
        slots = self._plan_decodes()
        starts, counts = self.table.planned[slots], np.ones(len(slots), np.int32)
        run_edges = slots.searchsorted(self._first_slots)
        group_tokens = run_edges[1:] - run_edges[:-1]
        chunks = self._plan_prefills(group_tokens) if self._prefills_now(len(slots)) else []
        if chunks:
            self._last_prefill = self._next_step
            chunk_slots, chunk_starts, chunk_counts = np.array(chunks, np.int32).T
            chunk_groups = chunk_slots // self.capacity.rows
            after_decodes = run_edges[chunk_groups + 1]
            slots = np.insert(slots, after_decodes, chunk_slots)
            starts = np.insert(starts, after_decodes, chunk_starts)
            counts = np.insert(counts, after_decodes, chunk_counts)
            run_edges += chunk_groups.searchsorted(np.arange(len(run_edges)))
            np.add.at(group_tokens, chunk_groups, chunk_counts)
        if not len(slots) and command is None:
            return None

        busiest = int(group_tokens.max())
        step = Step(self._next_step, slots, self._settings.splits(busiest))
        self._next_step += 1
        self.in_flight.append(step)
        self.table.planned[slots] = starts + counts
        self.table.last_step[slots] = step.number
        bucket = self._graph_bucket(busiest, max((chunk.tokens for chunk in chunks), default=0))
        header = StepHeader(
            step=step.number, group_tokens=pack(group_tokens), graph_bucket=bucket, split=step.split, command=command
        )
        all_rows, all_starts, all_counts = self._row_of_slot[slots].tobytes(), starts.tobytes(), counts.tobytes()
        return [
            StepPlan(header, group.plan(all_rows[first:end], all_starts[first:end], all_counts[first:end]))
            for group, (first, end) in zip(self.groups, pairwise((run_edges * TOKEN_BYTES).tolist()), strict=True)
        ]

    def report(self, result: StepResult) -> Step | None:
        """Take one group's result. Returns the oldest step in flight once all groups have reported it."""
        oldest = self.in_flight[0]
        self.in_flight[result.step - oldest.number].results[result.dp_rank] = result
        return self.in_flight.popleft() if len(oldest.results) == len(self.groups) else None

    def sampled(self, step: Step) -> tuple[Indices, Tokens]:
        """The step's new tokens, but for those of requests that had already ended."""
        results = [step.results[group] for group in range(len(self.groups))]
        slots, tokens = step.slots, unpack(b"".join([result.token_ids for result in results]))
        if len(tokens) != len(slots):
            slots = slots[unpack(b"".join([result.token_counts for result in results])) > 0]
        live = self.table.live[slots]
        return (slots, tokens) if live.all() else (slots[live], tokens[live])

    def reclaim(self) -> None:
        for group in self.groups:
            if group.leaving:
                group.reclaim(self.reported)

    def _plan_decodes(self) -> Indices:
        table = self.table
        slots = table.decoding()
        at_page_end = slots[table.planned[slots] == table.covered[slots]]
        if not len(at_page_end):
            return slots
        needy, edges = at_page_end.tolist(), at_page_end.searchsorted(self._first_slots).tolist()
        left_out, reported = [], self.reported
        ran_short = False
        for group, (first, end) in zip(self.groups, pairwise(edges), strict=True):
            if first < end:
                left_out += group.grow(needy[first:end], reported)
                ran_short |= group.out_of_pages
        table.covered[at_page_end] += self.capacity.page_size
        if ran_short:
            table.covered[left_out] -= self.capacity.page_size
            slots = table.decoding()
            slots = slots[table.planned[slots] < table.covered[slots]]
        return slots

    def _prefills_now(self, decodes: int) -> bool:
        return not decodes or should_prefill(self.groups, self._next_step - self._last_prefill - 1)

    def _plan_prefills(self, decodes: Indices) -> list[Chunk]:
        chunks = []
        for group in self.groups:
            if group.waiting or group.prefilling is not None:
                chunks += group.prefill(self.capacity.step_tokens - int(decodes[group.index]))
        return chunks

    def _graph_bucket(self, group_tokens: int, row_tokens: int) -> int:
        buckets = self.capacity.graph_buckets
        if not buckets or not 0 < group_tokens <= buckets[-1] or row_tokens > self.capacity.graph_row_tokens:
            return 0
        return buckets[bisect_left(buckets, group_tokens)]
