"""When a request's row gets a snapshot, and the copies that a DP group's next plans will name.

Workers make copies in the order of the plans, so a snapshot's number may be given away once its last copy is named.
"""

from moesaic.protocol.steps import Capacity, Int32s, pack
from moesaic.scheduler.prefix_cache import Lease, PrefixCache
from moesaic.scheduler.sequence import Sequence


class SnapshotCopies:
    def __init__(self, cache: PrefixCache, capacity: Capacity) -> None:
        self._cache, self._page_size, self._rows = cache, capacity.page_size, capacity.rows
        # By snapshot: the saves before the step that is being planned, and those after it, which the next plan names.
        self._before: dict[int, tuple[int, int, int]] = {}
        self._after: dict[int, tuple[int, int, int]] = {}
        self._restores: list[tuple[int, int, int]] = []

    def end_chunk(self, sequence: Sequence, start: int, limit: int) -> tuple[int, bool]:
        """Where a chunk that could reach `limit` ends, and whether it does so for a snapshot.

        One is taken where the prompt leaves the cached pages, since others may branch off there too, and at its last
        page's end. While there are plenty, so is one near the end of each chunk.
        """
        size = self._page_size
        wanted = [sequence.shared_tokens, (sequence.admitted_length - 1) // size * size]
        if self._cache.snapshots_are_plenty and limit < sequence.admitted_length:
            wanted.append(limit // size * size)
        for end in sorted(wanted):
            if start < end <= limit and self._save(self._after, sequence, end // size):
                return end, True
        return limit, False

    def save_first(self, sequence: Sequence, pages: int) -> None:
        """Before the step that is being planned. This comes before any of that step's admissions."""
        self._save(self._before, sequence, pages)

    def is_saved(self, snapshot: int) -> bool:
        """Whether the step that is being planned can start from it."""
        return snapshot not in self._after

    def is_settled(self, snapshot: int) -> bool:
        """Whether a plan has named its save, so that a copy order may read it."""
        return snapshot not in self._after and snapshot not in self._before

    def reserve(self, lease: Lease, pages: int) -> int | None:
        """One for a copy order to fill. A save that its last owner left for a later plan would overwrite that."""
        if not self._cache.snapshots or (snapshot := self._cache.new_snapshot(lease, pages)) is None:
            return None
        self._after.pop(snapshot, None)
        if not any(snapshot == restored for _, restored, _ in self._restores):
            self._before.pop(snapshot, None)
        return snapshot

    def restore(self, row: int, snapshot: int, position: int) -> None:
        self._restores.append((row, snapshot, position))

    def take(self) -> tuple[Int32s, Int32s]:
        """See `GroupPlan.saves`."""
        saves, restores = self._before.values(), self._restores
        self._before, self._after, self._restores = self._after, {}, []
        return pack([n for copy in saves for n in copy]), pack([n for copy in restores for n in copy])

    def _save(self, saves: dict[int, tuple[int, int, int]], sequence: Sequence, pages: int) -> bool:
        if (snapshot := self._cache.new_snapshot(sequence.lease, pages)) is not None:
            saves[snapshot] = sequence.job_row % self._rows, snapshot, pages * self._page_size
        return snapshot is not None
