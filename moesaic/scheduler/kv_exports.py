"""A prefill job's end of hand-overs. It does no I/O. A decode job's prompt runs as a request for one token."""

import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from moesaic.arithmetic import ceil_div
from moesaic.protocol.copies import CopyDone, Fence, KvSource
from moesaic.protocol.handover import (
    Facts,
    Offer,
    Ping,
    Pong,
    Released,
    Summary,
    ToDecode,
    ToPrefill,
    Want,
    disagreement,
)
from moesaic.protocol.requests import Output, Request
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import pack
from moesaic.scheduler.group import Group
from moesaic.scheduler.prefix_cache import Lease
from moesaic.scheduler.scheduler import Scheduler
from moesaic.scheduler.sequence import TOKEN_BYTES, State

CLIENT = -1  # the scheduler's client for these requests


@dataclass(slots=True, eq=False)
class Export:
    id: int  # of its request
    peer: bytes
    want: Want
    next_page: int
    expires: float
    held: tuple[Group, Lease] | None = None
    unpin: Callable[[], None] | None = None

    @property
    def tokens(self) -> int:
        return len(self.want.token_ids) // TOKEN_BYTES - 1


class Exports:
    def __init__(self, scheduler: Scheduler) -> None:
        self.facts: Facts = {}
        self.sources: list[list[KvSource]] = []  # by DP group
        self.clock: Callable[[], float] = time.monotonic
        self.outbox: list[tuple[bytes, ToDecode]] = []
        self._scheduler, self._ids = scheduler, itertools.count()
        self._open: dict[tuple[bytes, int], Export] = {}
        self._computing: dict[int, Export] = {}  # by id

    def __len__(self) -> int:
        return len(self._open)

    @property
    def held_pages(self) -> int:
        return sum(len(one.held[1].pages) for one in self._open.values() if one.held)

    def hear(self, peer: bytes, message: ToPrefill) -> None:
        if isinstance(message, Want):
            self._begin(peer, message)
        elif isinstance(message, Ping):
            self._renew(peer, set(message.tickets))
        elif (one := self._open.get((peer, message.ticket))) is None:
            self.outbox.append((peer, Released(message.ticket, "It no longer holds the pages.")))
        else:
            self._end(one, self._fault(one))

    def advance(self) -> None:
        """After each plan: hold what has been admitted, and offer the pages that the plan completes."""
        if (planner := self._scheduler.planner) is None:
            return
        for one in list(self._computing.values()):
            sequence = self._scheduler.open.get((CLIENT, one.id))
            if fault := self._fault(one):
                self._end(one, fault)
            elif sequence is not None and sequence.state is State.RUNNING:
                if one.held is None:
                    one.held = planner.groups[sequence.group], sequence.lease
                    sequence.lease.holders += 1
                if one.held[1] is not sequence.lease:
                    self._end(one, "It had to preempt the prompt.")
                elif (planned := int(planner.table.planned[sequence.job_row])) <= one.tokens:
                    self._offer(one, planned // planner.capacity.page_size, None)

    def hear_output(self, output: Output) -> None:
        """A finite token vouches for the pages."""
        if (one := self._computing.pop(output.id, None)) is None:
            return
        if output.finish_reason in ("error", "abort") or one.held is None:
            return self._end(one, output.message or "It aborted the prompt.")
        if fault := self._fault(one):
            return self._end(one, fault)
        assert self._scheduler.planner is not None
        (group, lease), snapshot = one.held, None
        pages = ceil_div(one.tokens, self._scheduler.planner.capacity.page_size)
        if group.cache.snapshots:
            if (snapshot := group.settled_snapshot(lease, pages)) is None:
                return self._end(one, "It had no room for a snapshot.")
            one.unpin = group.cache.pin_snapshots([snapshot])
        self._offer(one, pages, Summary(snapshot, output.cached_tokens, output.prompt_logprobs or []))

    def tick(self) -> None:
        for one in [one for one in self._open.values() if self.clock() > one.expires]:
            self._end(one, "Its lease on the pages ran out.")

    def workers_lost(self) -> None:
        for one in list(self._open.values()):
            self._end(one, "Its workers restarted.")

    def _begin(self, peer: bytes, want: Want) -> None:
        if refusal := disagreement(want.facts, self.facts) if self.facts else "It is loading or paused.":
            self.outbox.append((peer, Released(want.ticket, refusal)))
            return
        one = Export(next(self._ids), peer, want, want.first_page, self.clock() + want.lease_seconds)
        self._open[peer, want.ticket] = self._computing[one.id] = one
        sampling = SamplingParams(max_tokens=1, temperature=0, prompt_logprobs=want.prompt_logprobs)
        request = Request(
            id=one.id, token_ids=want.token_ids, sampling=sampling, priority=want.priority, cache_salt=want.cache_salt
        )
        self._scheduler.submit(CLIENT, [request])

    def _renew(self, peer: bytes, tickets: set[int]) -> None:
        for one in [one for one in self._open.values() if one.peer == peer]:
            one.expires = self.clock() + one.want.lease_seconds
            if one.want.ticket not in tickets:
                self._end(one, "The decode job gave it up.")
        lost = [ticket for ticket in tickets if (peer, ticket) not in self._open]
        self.outbox += [(peer, Released(ticket, "It no longer holds the pages.")) for ticket in lost]
        groups, planner = self._scheduler.job.layout.attn_dp_size, self._scheduler.planner
        backlog = sum(one.tokens for one in self._computing.values() if one.peer != peer)
        pages = max(planner.capacity.pages, planner.capacity.host_pages) if planner else 0
        self.outbox.append((peer, Pong(self.facts, backlog, groups, groups * pages)))

    def _fault(self, one: Export) -> str | None:
        if self.facts != one.want.facts:
            return "It was paused, or took other weights."
        return None if one.held is None or one.held[0].cache.is_current(one.held[1]) else "Its cache was flushed."

    def _offer(self, one: Export, end: int, summary: Summary | None) -> None:
        if end > one.next_page or summary is not None:
            assert one.held is not None and self._scheduler.transfers is not None
            group, lease = one.held
            offer = Offer(one.want.ticket, self.sources[group.index], pack(lease.pages[one.next_page : end]), summary)
            one.next_page = max(end, one.next_page)
            self._scheduler.transfers.copies.send(group.index, Fence(), functools.partial(self._written, one, offer))

    def _written(self, one: Export, offer: Offer, report: CopyDone) -> None:
        if report.error is None and (one.peer, one.want.ticket) in self._open:
            self.outbox.append((one.peer, offer))

    def _end(self, one: Export, error: str | None) -> None:
        del self._open[one.peer, one.want.ticket]
        if self._computing.pop(one.id, None) is not None:
            self._scheduler.abort(CLIENT, [one.id])
            error = error or "It was released before its end."
        if one.unpin is not None:
            one.unpin()
        if one.held is not None:
            one.held[0].release(one.held[1])
        self.outbox.append((one.peer, Released(one.want.ticket, error)))
