"""Plans each step for all DP groups of one set of workers, and commits the tokens that come back."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
from msgspec.structs import replace

from moesaic.config.job import Job
from moesaic.protocol.commands import Command
from moesaic.protocol.graphs import Chunk, choose_graph
from moesaic.protocol.steps import STEPS_IN_FLIGHT, Capacity, StepHeader, StepPlan, StepResult, pack, unpack
from moesaic.scheduler.drafts import DraftPolicy
from moesaic.scheduler.group import Group
from moesaic.scheduler.policy import PREFILL_GAP, should_prefill
from moesaic.scheduler.rows import Indices, RowTable, Tokens
from moesaic.scheduler.sequence import TOKEN_BYTES


@dataclass(slots=True)
class Step:
    number: int
    job_rows: Indices  # of its runs, group by group
    split: bool
    drafts: int  # for each run that has any
    drafting: Indices  # the job rows of those runs
    results: dict[int, StepResult] = field(default_factory=dict)

    def joined(self, name: str) -> Tokens:
        """One array of the results, group after group."""
        return unpack(b"".join([getattr(self.results[group], name) for group in range(len(self.results))]))


class Planner:
    def __init__(self, job: Job, capacity: Capacity, make_group: Callable[..., Group] = Group) -> None:
        count = job.layout.attn_dp_size
        self.capacity = capacity
        self._settings, self._mtp = job.settings, job.settings.speculative_algorithm == "NEXTN"
        self._block = job.model.draft_block
        self.table = RowTable(count * capacity.rows, job.model.vocab_size)
        self.groups = [make_group(g, capacity, self.table, not job.settings.disable_radix_cache) for g in range(count)]
        self._fetches = job.settings.copies_kv
        self.in_flight: deque[Step] = deque()
        self.policy = DraftPolicy(job.settings, capacity, self._block) if job.settings.drafts else None
        self._next_step = 0
        self._last_prefill = -PREFILL_GAP - 1
        self._first_job_rows = np.arange(count + 1) * capacity.rows
        self._group_rows = np.tile(np.arange(capacity.rows, dtype=np.int32), count)

    @property
    def reported(self) -> int:
        """The last step that every group has reported."""
        return self._next_step - len(self.in_flight) - 1

    @property
    def has_room(self) -> bool:
        return len(self.in_flight) < STEPS_IN_FLIGHT

    def plan(self, command: Command | None = None, paused: bool = False) -> list[StepPlan] | None:
        """The next step, by group: every decode, then prompts up to the step's tokens. None if nothing can run."""
        table = self.table
        job_rows, starts, counts = self._plan_decodes(table.decoding()[: 0 if paused else None])
        if self.capacity.snapshots:
            for job_row in job_rows[starts >= table.snapshot_at[job_rows]].tolist():
                self.groups[job_row // self.capacity.rows].snapshot_output(job_row)
        run_edges = job_rows.searchsorted(self._first_job_rows)
        group_tokens = run_edges[1:] - run_edges[:-1]
        decodes, drafting, drafts, draft_pass = [0] * len(self.groups), job_rows[:0], 0, None
        if self.policy is not None:
            decodes, drafting, drafts = group_tokens.tolist(), job_rows[counts > 1], int(counts.max(initial=1)) - 1
            requests = np.diff(drafting.searchsorted(self._first_job_rows))
            group_tokens += drafts * requests
            draft_pass = self._header(requests) if drafts and self._mtp else None
            if drafts and self._block:  # never split, since a block's tokens attend to each other
                draft_pass = replace(self._header(requests * self._block), split=False)
        chunks = [] if paused else self._plan_chunks(group_tokens, self._prefills_now(len(job_rows)))
        if chunks:
            chunk_job_rows, chunk_starts, chunk_counts = np.array(chunks, np.int32).T
            chunk_groups = chunk_job_rows // self.capacity.rows
            after_decodes = run_edges[chunk_groups + 1]
            job_rows = np.insert(job_rows, after_decodes, chunk_job_rows)
            starts = np.insert(starts, after_decodes, chunk_starts)
            counts = np.insert(counts, after_decodes, chunk_counts)
            run_edges += chunk_groups.searchsorted(np.arange(len(run_edges)))
            np.add.at(group_tokens, chunk_groups, chunk_counts)
        if not len(job_rows) and command is None:
            return None

        header = self._header(group_tokens, chunks, command=command, drafts=drafts, draft_pass=draft_pass)
        step = Step(self._next_step, job_rows, header.split, drafts, drafting)
        self._next_step += 1
        self.in_flight.append(step)
        table.planned[job_rows] = starts + counts
        table.last_step[job_rows] = step.number
        if drafts:
            table.planned[drafting] -= drafts
            table.unsettled[drafting] += drafts
        all_rows, all_starts, all_counts = self._group_rows[job_rows].tobytes(), starts.tobytes(), counts.tobytes()
        spans = pairwise((run_edges * TOKEN_BYTES).tolist())
        return [
            StepPlan(header, group.plan(all_rows[first:end], all_starts[first:end], all_counts[first:end], leading))
            for group, (first, end), leading in zip(self.groups, spans, decodes, strict=True)
        ]

    def report(self, result: StepResult) -> Step | None:
        """Take one group's result. Returns the oldest step in flight once all groups have reported it."""
        oldest = self.in_flight[0]
        self.in_flight[result.step - oldest.number].results[result.dp_rank] = result
        return self.in_flight.popleft() if len(oldest.results) == len(self.groups) else None

    def settle(self, step: Step) -> int:
        """Move rows on by the drafts that a reported step accepted. Returns how many it verified for open requests."""
        assert self.policy is not None
        runs, live = np.isin(step.job_rows, step.drafting), self.table.live[step.job_rows]
        accepted = step.joined("token_counts") - 1
        self.table.planned[step.job_rows[runs]] += accepted[runs]
        self.table.unsettled[step.drafting] -= step.drafts
        self.policy.observe(accepted[runs & live], step.drafts)
        return int(step.joined("draft_counts")[live].sum())

    def sampled(self, step: Step) -> Iterator[tuple[Indices, Tokens]]:
        """The first new token of each request, then the second, and so on, but for requests that have ended by then."""
        job_rows, tokens = step.job_rows, step.joined("token_ids")
        if step.drafts:
            counts = step.joined("token_counts")
            firsts = np.cumsum(counts) - counts
            for index in range(int(counts.max())):
                wanted = (counts > index) & self.table.live[job_rows]
                yield job_rows[wanted], tokens[firsts[wanted] + index]
            return
        if len(tokens) != len(job_rows):
            job_rows = job_rows[step.joined("token_counts") > 0]
        live = self.table.live[job_rows]
        yield (job_rows, tokens) if live.all() else (job_rows[live], tokens[live])

    def reclaim(self) -> None:
        for group in self.groups:
            if group.leaving:
                group.reclaim(self.reported)

    def _header(self, group_tokens: Indices, chunks: Sequence[Chunk] = (), **rest: Any) -> StepHeader:
        busiest = int(group_tokens.max())
        may_mix = not self._settings.splits(busiest, launched=True)  # no mixed graph holds a split step
        bucket, mixed = choose_graph(self.capacity, group_tokens.tolist(), chunks, may_mix)
        split = self._settings.splits(busiest, launched=bool(self.capacity.graph_buckets) and (mixed or not bucket))
        return StepHeader(
            step=self._next_step, group_tokens=pack(group_tokens), graph_bucket=bucket, mixed=mixed, split=split, **rest
        )

    def _plan_decodes(self, job_rows: Indices) -> tuple[Indices, Tokens, Tokens]:
        """The job rows that decode, and their runs' starts and counts. They have pages for wherever those turn out."""
        table, page_size = self.table, self.capacity.page_size
        starts, counts = table.planned[job_rows], np.ones(len(job_rows), np.int32)
        latest_starts = starts
        if self.policy is not None and len(job_rows):
            latest_starts = starts + table.unsettled[job_rows]
            room = table.decode_until[job_rows] - latest_starts - 1
            requests = int(np.diff(job_rows.searchsorted(self._first_job_rows)).max())
            prompts_wait = any(group.can_admit or group.prefilling is not None for group in self.groups)
            drafts = min(self.policy.choose(requests, prompts_wait), max(int(room.max()), 0))
            counts[room >= drafts] += drafts
        ends = latest_starts + counts
        lacking = ends - table.covered[job_rows]
        if not len(short := (lacking > 0).nonzero()[0]):
            return job_rows, starts, counts
        wanting = job_rows[short].repeat(-(-lacking[short] // page_size))
        needy, edges = wanting.tolist(), wanting.searchsorted(self._first_job_rows).tolist()
        served, reported = [], self.reported
        for group, (first, end) in zip(self.groups, pairwise(edges), strict=True):
            if first < end:
                served += group.grow(needy[first:end], reported)
        np.add.at(table.covered, np.array(served, np.intp), np.int32(page_size))
        if not any(group.out_of_pages for group in self.groups):
            return job_rows, starts, counts
        runs = (table.planned[job_rows] < table.decode_until[job_rows]) & (ends <= table.covered[job_rows])
        return job_rows[runs], starts[runs], counts[runs]

    def _prefills_now(self, decodes: int) -> bool:
        return not decodes or should_prefill(self.groups, self._next_step - self._last_prefill - 1)

    def _plan_chunks(self, decodes: Indices, prefills: bool) -> list[Chunk]:
        """Late requests' retries and fetched requests' last tokens, and prompts if the step `prefills`."""
        chunks = []
        for group in self.groups:
            queued = bool(group.waiting or group.arrived)
            has_prompts = prefills and (queued or group.prefilling is not None)
            if not (has_prompts or group.late or (queued and self._fetches)):
                continue
            budget = self.capacity.step_tokens - int(decodes[group.index])
            retries = group.retry(budget, self.reported)
            retries += group.advance_fetches(budget - len(retries))
            prompts = group.prefill(budget - len(retries)) if has_prompts else []
            if prompts:
                self._last_prefill = self._next_step
            chunks += retries + prompts
        return chunks
