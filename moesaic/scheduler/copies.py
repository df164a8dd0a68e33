"""Copy orders on their way to a DP group's ranks, and those that some rank has yet to report."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from moesaic.protocol.copies import Copy, CopyDone, CopyOrder, RemoteRead

Copied: TypeAlias = Callable[[CopyDone], None]


@dataclass(slots=True)
class _Pending:
    done: Copied
    ranks: int  # that have not reported
    total: CopyDone
    since: float | None  # None for a read from another job, which has a time limit of its own


class CopyQueue:
    def __init__(self, ranks: int) -> None:
        self._ranks, self._ids = ranks, itertools.count()
        self._unsent: list[tuple[int, CopyOrder]] = []
        self._pending: dict[int, _Pending] = {}

    def __len__(self) -> int:
        return len(self._pending)

    @property
    def oldest(self) -> float | None:
        return next((each.since for each in self._pending.values() if each.since is not None), None)

    def send(self, group: int, copy: Copy, done: Copied) -> int:
        """Returns the order's id. `done` gets the ranks' reports as one, or an error once the workers are gone."""
        order = CopyOrder(next(self._ids), copy)
        self._unsent.append((group, order))
        since = None if isinstance(copy, RemoteRead) else time.monotonic()
        self._pending[order.id] = _Pending(done, self._ranks, CopyDone(order.id), since)
        return order.id

    def claim(self, number: int) -> CopyOrder | None:
        """An order that has yet to be sent, for a plan to carry."""
        for place, (_, order) in enumerate(self._unsent):
            if order.id == number:
                return self._unsent.pop(place)[1]
        return None

    def take(self) -> list[tuple[int, CopyOrder]]:
        """By group. Send them after the plans that have been made."""
        unsent, self._unsent = self._unsent, []
        return unsent

    def report(self, part: CopyDone) -> None:
        pending = self._pending[part.id]
        total, pending.ranks = pending.total, pending.ranks - 1
        pending.total = CopyDone(
            part.id, total.error or part.error, total.nbytes + part.nbytes, max(total.seconds, part.seconds)
        )
        if not pending.ranks:
            del self._pending[part.id]
            pending.done(pending.total)

    def abandon(self) -> None:
        pending, self._pending, self._unsent = self._pending, {}, []
        for number, each in pending.items():
            each.done(CopyDone(number, "The workers restarted."))
