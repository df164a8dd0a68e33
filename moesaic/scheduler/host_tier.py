"""One DP group's prefix cache in host memory. It outlives the workers, unless its memory went with a node.

A page joins the tree when its copy is ordered, so that nobody orders it twice, and is verified once every rank has
reported the copy. Workers do host copies in order, so a verified page's ancestors are whole too.
"""

from collections.abc import Callable
from itertools import takewhile

from moesaic.protocol.copies import CopyDone, HostCopy
from moesaic.protocol.steps import Capacity, pack
from moesaic.scheduler.copies import Copied, CopyQueue
from moesaic.scheduler.prefix_cache import Lease, Node, PrefixCache

Snapshots = dict[int, int]  # on the device, by the pages that each follows


class HostTier:
    def __init__(self, group: int, capacity: Capacity, copies: CopyQueue, memory: list[str]) -> None:
        self.cache = PrefixCache(capacity.host_pages, capacity.host_snapshots)
        self.memory = memory  # as the group's ranks name it
        self._group, self._copies = group, copies

    def match(self, keys: list[bytes]) -> list[Node]:
        return list(takewhile(lambda node: node.verified, self.cache.match(keys)))

    def store(self, nodes: list[Node], snapshots: Snapshots, done: Callable[[list[Node]], None]) -> int | None:
        """Copy what the tier lacks of a prefix on the device. Returns how many pages, or None if it ordered nothing.

        Otherwise `done` is called with the prefix that the tier then has.
        """
        cache, keys = self.cache, [node.key for node in nodes]
        known = cache.match(keys)
        room = cache.available - sum(not node.ref_count for node in known)
        had, keys = len(known), keys[: len(known) + room]
        lease = cache.lease(known, len(keys), spare=0)
        assert lease is not None
        cache.share(lease, keys, verified=False)
        # A snapshot joins its node only once it is whole. Until then it has a lease of its own, which holds no page.
        slots = {pages: Lease([], lease.nodes, lease.flushes) for pages in snapshots if pages <= len(keys)}
        saved = [
            (snapshots[pages], number)
            for pages, slot in slots.items()
            if (number := cache.new_snapshot(slot, pages)) is not None
        ]
        if had == len(keys) and not saved:
            cache.release(lease)  # they are now the most recently used
            return None

        def finish(report: CopyDone) -> None:
            whole = report.error is None and cache.is_current(lease)
            for each in (lease, *slots.values()):
                if whole:
                    cache.share(each, keys, verified=True)
                cache.drop_snapshot(each)
            done(lease.nodes if whole else [])
            cache.release(lease)

        pages = [(node.page, page) for node, page in zip(nodes[had:], lease.pages[had:], strict=False)]
        self._copies.send(self._group, HostCopy(True, pack(pages), pack(saved)), finish)
        return len(pages)

    def load(self, prefix: list[Node], first: int, pages: list[int], snapshot: int | None, done: Copied) -> int:
        """Copy a matched prefix from its page `first` on into a page table, and its last page's snapshot too.

        Returns the order's id.
        """
        cache = self.cache
        lease = cache.lease(prefix, len(prefix), spare=0)
        assert lease is not None
        saved = [] if snapshot is None else [(snapshot, cache.use_snapshot(prefix[-1]))]
        unpin = cache.pin_snapshots([number for _, number in saved])

        def finish(report: CopyDone) -> None:
            unpin()
            cache.release(lease)
            done(report)

        pairs = list(zip(pages[first:], lease.pages[first:], strict=False))
        return self._copies.send(self._group, HostCopy(False, pack(pairs), pack(saved)), finish)
