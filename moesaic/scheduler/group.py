"""One DP group's planner: its queue, its rows and its pages."""

import struct
import time
from bisect import bisect_left, insort
from operator import attrgetter, eq

from moesaic.arithmetic import round_up
from moesaic.protocol.graphs import Chunk
from moesaic.protocol.requests import GroupLoad
from moesaic.protocol.steps import Admission, Capacity, GroupPlan, unpack
from moesaic.scheduler.prefix_cache import Lease, PrefixCache
from moesaic.scheduler.rows import RowTable
from moesaic.scheduler.sequence import Sequence, State
from moesaic.scheduler.snapshots import SnapshotCopies

by_order = attrgetter("order")
_GRANT = struct.Struct("=3i").pack  # see `GroupPlan.page_grants`


class Group:
    def __init__(self, index: int, capacity: Capacity, table: RowTable, share_prefixes: bool) -> None:
        self.index = index
        self.cache = PrefixCache(capacity.pages, capacity.snapshots)
        self.waiting: list[Sequence] = []  # in order
        self.running: set[Sequence] = set()
        self.backlog = 0  # tokens that the waiting requests will have to prefill
        self.preemptions = 0
        # Every running request decodes in every step, so no more may run than a step has tokens.
        self.free_rows = list(reversed(range(min(capacity.rows, capacity.step_tokens))))
        self.prefilling: Sequence | None = None  # the one whose prompt the last step cut short
        self.leaving: list[Sequence] = []  # no longer planned, but named by a step in flight
        self.late: dict[Sequence, None] = {}  # running, but a grammar's mask was not ready for their last draw
        self.out_of_pages = False
        # See `FetchingGroup`.
        self.fetching = 0  # requests
        self.arrived: dict[Sequence, None] = {}  # those of them that can start
        self.lent_pages = 0  # held by copies that will soon end

        self._table = table
        self._page_size = capacity.page_size
        self._replay_tokens = capacity.replay_tokens or capacity.step_tokens
        self._first_job_row = index * capacity.rows
        self._share_prefixes = share_prefixes
        self._copies = SnapshotCopies(self.cache, capacity)
        self._paused: list[Sequence] = []  # cut short for a snapshot. They take their turns as `prefilling`
        self._admitted: list[Admission] = []
        self._grants = b""
        self._retried: list[int] = []
        self._released: list[int] = []

    @property
    def can_admit(self) -> bool:
        return bool(self.waiting and self.free_rows) and not self.out_of_pages

    def load(self) -> GroupLoad:
        return GroupLoad(
            dp_rank=self.index,
            running=len(self.running),
            waiting=len(self.waiting),
            used_pages=self.cache.pages - self.cache.available,
            cached_pages=self.cache.cached,
        )

    def expected_hit(self, keys: list[bytes]) -> int:
        """The tokens of this prefix that are cached, or will be once the last request in the queue has run."""
        pages = self.cache.resumable(self.cache.match(keys))
        if self.waiting and self._share_prefixes:
            ahead = self.waiting[-1].reusable_keys(self._page_size)
            same = [*map(eq, keys, ahead), False] if keys[:1] == ahead[:1] else [False]
            pages = max(pages, same.index(False))
        return pages * self._page_size

    def enqueue(self, sequence: Sequence) -> None:
        sequence.state, sequence.group = State.WAITING, self.index
        sequence.backlog = len(sequence) - self.expected_hit(sequence.reusable_keys(self._page_size))
        self.backlog += sequence.backlog
        insort(self.waiting, sequence, key=by_order)
        if self.waiting[0] is sequence:
            self.out_of_pages = False

    def dequeue(self, sequence: Sequence) -> None:
        del self.waiting[bisect_left(self.waiting, sequence.order, key=by_order)]
        self.backlog -= sequence.backlog
        self.out_of_pages = False

    def grow(self, job_rows: list[int], reported: int) -> list[int]:
        """Give a decoding row a page each time that it is listed, preempting if need be. Returns those served."""
        if len(job_rows) > self.cache.available:
            needy = self._make_room([self._table.sequences[job_row] for job_row in job_rows], reported)
            job_rows = [sequence.job_row for sequence in needy[: self.cache.available]]
            self.out_of_pages = True
        for job_row in job_rows:
            pages, page = self._table.pages[job_row], self.cache.take()
            self._grants += _GRANT(job_row - self._first_job_row, len(pages), page)
            pages.append(page)
        return job_rows

    def prefill(self, budget: int) -> list[Chunk]:
        """Spend up to `budget` tokens on prompts. A chunk comes after those that compute the pages it shares."""
        chunks, paused, replay = [], [], self._replay_tokens
        while budget and replay and (sequence := self.prefilling or self._admit()) is not None:
            job_row, start = sequence.job_row, int(self._table.planned[sequence.job_row])
            first_output = max(start, sequence.prompt_length)
            end = min(sequence.admitted_length, start + budget, first_output + replay)
            pauses = False
            if self.cache.snapshots:
                end, pauses = self._copies.end_chunk(sequence, start, end)
            replay -= max(end - first_output, 0)
            chunks.append(Chunk(job_row, start, end - start))
            budget -= end - start
            self._share(sequence, end)
            if pauses:
                paused.append(sequence)
            elif end == sequence.admitted_length:
                self._start_decoding(sequence, end)
            self.prefilling = self._next_paused() if pauses or end == sequence.admitted_length else sequence
        self._paused += paused
        self.prefilling = self.prefilling or self._next_paused()
        return chunks

    def advance_fetches(self, budget: int) -> list[Chunk]:
        """Start fetches, and run requests that have only their last token left. Neither waits for a step of prompts."""
        return []

    def vouch(self, sequence: Sequence) -> None:
        """A running request has a token, so its prompt's pages hold no NaN."""

    def settled_snapshot(self, lease: Lease, pages: int) -> int | None:
        """The one after so many of the lease's pages, if a copy order may read it."""
        snapshot = self.cache.find_snapshot(lease, pages)
        return snapshot if snapshot is not None and self._copies.is_settled(snapshot) else None

    def release(self, lease: Lease) -> None:
        self.cache.release(lease)
        self.out_of_pages = False

    def snapshot_output(self, job_row: int) -> None:
        """For a row that is about to decode, and has passed the end of a page."""
        pages = int(self._table.planned[job_row]) // self._page_size
        self._copies.save_first(self._table.sequences[job_row], pages)
        self._table.snapshot_at[job_row] = (pages + 1) * self._page_size

    def plan(self, rows: bytes, starts: bytes, counts: bytes, decodes: int) -> GroupPlan:
        saves, restores = self._copies.take() if self.cache.snapshots else (b"", b"")
        plan = GroupPlan(
            admitted=self._admitted,
            page_grants=self._grants,
            rows=rows,
            starts=starts,
            counts=counts,
            decodes=decodes,
            retried=self._retried,
            released=self._released,
            saves=saves,
            restores=restores,
        )
        self._admitted, self._grants, self._retried, self._released = [], b"", [], []
        return plan

    def set_back(self, sequence: Sequence) -> None:
        """The request missed a draw. Drop what the steps in flight sample for it, and let it keep its row and pages."""
        self._table.live[sequence.job_row] = False
        self._table.decode_until[sequence.job_row] = 0
        if sequence.state is State.RUNNING:
            self.late[sequence] = None

    def retry(self, budget: int, reported: int) -> list[Chunk]:
        """Run the last token of late requests again, once no step in flight names them.

        It runs as a prompt's last chunk does, which resets the position that speculation keeps on the device.
        """
        table, chunks = self._table, []
        for sequence in [one for one in self.late if table.last_step[one.job_row] <= reported][:budget]:
            del self.late[sequence]
            table.sync(sequence)
            table.live[sequence.job_row] = True
            self._start_decoding(sequence, len(sequence))
            if (own := sequence.lease.snapshot) and own[0] * self._page_size >= len(sequence):
                self.cache.drop_snapshot(sequence.lease)  # an MTP layer's part of it was made from the missed token
            self._retried.append(sequence.job_row - self._first_job_row)
            chunks.append(Chunk(sequence.job_row, len(sequence) - 1, 1))
        return chunks

    def finish(self, sequence: Sequence, *, verified: bool) -> None:
        """End a waiting, running or preempted request. Its KV is not `verified` if its logits held a NaN."""
        if sequence.state is State.WAITING:
            self.dequeue(sequence)
        else:
            if sequence.state is State.RUNNING:
                self._stop(sequence)
            self._table.live[sequence.job_row] = False
            self._table.sync(sequence)
            if verified:
                self._keep_prefix(sequence)
            else:
                self.cache.withdraw(sequence.lease)
        sequence.state = State.FINISHED

    def retract(self, reported: int) -> None:
        """Preempt every running request."""
        for sequence in sorted(self.running, key=by_order):
            self._stop(sequence)
            sequence.state = State.PREEMPTED
        self.reclaim(reported)

    def reclaim(self, reported: int) -> None:
        """Free the rows and pages that no step after `reported` names."""
        leaving, self.leaving = self.leaving, []
        for sequence in leaving:
            if self._table.last_step[sequence.job_row] > reported:
                self.leaving.append(sequence)
                continue
            if sequence.state is State.PREEMPTED:
                self._table.sync(sequence)
                self._keep_prefix(sequence)
            self.release(sequence.lease)
            self._table.vacate(sequence)
            self.free_rows.append(sequence.job_row - self._first_job_row)
            if self._grants:  # they wait for a step, and must not meet those of the row's next request
                grants = unpack(self._grants).reshape(-1, 3)
                self._grants = grants[grants[:, 0] != self.free_rows[-1]].tobytes()
            if sequence.sampling.grammar is not None:
                self._released.append(self.free_rows[-1])
            if sequence.state is State.PREEMPTED:
                self.enqueue(sequence)

    def _admit(self) -> Sequence | None:
        if not self.can_admit:
            return None
        sequence, page_size = self.waiting[0], self._page_size
        prefix = self.cache.match(sequence.reusable_keys(page_size))
        resumed = self.cache.resumable(prefix)
        snapshot = self.cache.use_snapshot(prefix[resumed - 1]) if resumed and self.cache.snapshots else None
        if snapshot is not None and not self._copies.is_saved(snapshot):
            return None  # for one step
        shared_tokens = len(prefix) * page_size
        # A spare page for each running request keeps the newcomer from being preempted at once.
        lease = self.cache.lease(prefix, -(-len(sequence) // page_size), spare=len(self.running) + self.fetching)
        if lease is None:
            self.out_of_pages = True
            return None
        self.dequeue(sequence)
        self._start(sequence, self.free_rows.pop(), lease, resumed * page_size, shared_tokens, snapshot)
        return sequence

    def _start(
        self, sequence: Sequence, row: int, lease: Lease, cached: int, shared_tokens: int, snapshot: int | None
    ) -> None:
        sequence.state, sequence.job_row, sequence.lease = State.RUNNING, self._first_job_row + row, lease
        sequence.admitted_length, sequence.shared_tokens = len(sequence), shared_tokens
        sequence.prompt_logprobs, sequence.vouched = [], False
        sequence.admitted_at = sequence.admitted_at or time.monotonic()
        if sequence.cached_tokens is None:
            sequence.cached_tokens = cached
        if snapshot is not None:
            self._copies.restore(row, snapshot, cached)
        self.running.add(sequence)
        self._table.occupy(sequence, cached, len(lease.pages) * self._page_size)
        self._admitted.append(sequence.admission(row))
        self._grants += b"".join([_GRANT(row, index, page) for index, page in enumerate(lease.pages)])

    def _share(self, sequence: Sequence, length: int) -> None:
        if self._share_prefixes:
            self.cache.share(sequence.lease, sequence.page_keys(length, self._page_size), verified=False)

    def _make_room(self, needy: list[Sequence], reported: int) -> list[Sequence]:
        """Preempt from the back until the pages on their way back will do. Returns who still needs one, in order."""
        needy.sort(key=by_order)
        while len(needy) > self.cache.available + self.lent_pages + sum(len(one.lease.pages) for one in self.leaving):
            victim = max(self.running, key=by_order)
            while needy and victim is needy[-1]:
                needy.pop()
            self._stop(victim)
            victim.state = State.PREEMPTED
            self.preemptions += 1
            self.reclaim(reported)
        return needy

    def _stop(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.late.pop(sequence, None)
        self.leaving.append(sequence)
        self._table.decode_until[sequence.job_row] = 0
        if self.prefilling is sequence:
            self.prefilling = self._next_paused()
        elif sequence in self._paused:
            self._paused.remove(sequence)

    def _next_paused(self) -> Sequence | None:
        return self._paused.pop(0) if self._paused else None

    def _start_decoding(self, sequence: Sequence, position: int) -> None:
        self._table.decode_until[sequence.job_row] = sequence.max_length - 1
        self._table.snapshot_at[sequence.job_row] = round_up(position, self._page_size)

    def _keep_prefix(self, sequence: Sequence) -> None:
        """A sampled token vouches for all the positions before it."""
        if self._share_prefixes and len(sequence) > sequence.admitted_length:
            self.cache.share(sequence.lease, sequence.page_keys(len(sequence) - 1, self._page_size), verified=True)
