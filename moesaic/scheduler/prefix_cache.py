"""One DP group's cache pages: which are free, which are held, and which hold a prefix that others may share."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class Node:
    """A full page in the radix tree. Whoever holds it also holds all of its ancestors."""

    page: int
    key: bytes
    siblings: dict[bytes, "Node"]
    children: dict[bytes, "Node"] = field(default_factory=dict)
    ref_count: int = 0
    # A page is shared from the moment it is planned, but outlives its requests only if finite logits came of it.
    verified: bool = False
    block_hash: int = 0  # once cache events have announced it

    @property
    def linked(self) -> bool:
        return self.siblings.get(self.key) is self

    def unlink(self) -> None:
        if self.linked:
            del self.siblings[self.key]


@dataclass(slots=True)
class Lease:
    """One request's page table, and the tree's nodes for its first pages. The other pages are private."""

    pages: list[int]
    nodes: list[Node]
    flushes: int = 0  # of the cache, when the lease was made
    snapshot: tuple[int, int] | None = None  # one that no node has yet: the pages that it follows, and its number
    holders: int = 1  # its request, and each copy or other job that may touch its pages


class PrefixCache:
    """A key is the tokens of one page; a prefix is a list of keys.

    With `snapshots`, a request can go on only from a page that has one. A snapshot is free, a lease's, or a node's.
    """

    def __init__(self, pages: int, snapshots: int = 0) -> None:
        self.pages, self.snapshots = pages, snapshots
        self._free_snapshots = list(range(snapshots))
        self._snapshots: OrderedDict[Node, int] = OrderedDict()  # least recently used first
        self._pins: Counter[int] = Counter()  # snapshots that a copy may read
        self._freed_while_pinned: set[int] = set()
        self.evicted: list[int] = []  # the block hashes of announced nodes, until cache events take them
        self._free = list(range(pages, 0, -1))
        self._roots: dict[bytes, Node] = {}
        self._flushes = 0
        # Nodes that nobody holds, least recently used first. A child always comes before its parent.
        self._idle: OrderedDict[Node, None] = OrderedDict()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._idle)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def used(self) -> int:
        return self.pages - len(self._free)

    def nodes(self) -> Iterator[Node]:
        stack = list(self._roots.values())
        while stack:
            yield (node := stack.pop())
            stack += node.children.values()

    def is_current(self, lease: Lease) -> bool:
        """Whether no flush has come since it was made."""
        return lease.flushes == self._flushes

    def match(self, keys: list[bytes]) -> list[Node]:
        nodes, children = [], self._roots
        for key in keys:
            node = children.get(key)
            if node is None:
                break
            nodes.append(node)
            children = node.children
        return nodes

    def resumable(self, prefix: list[Node]) -> int:
        """How many of these pages a request need not run."""
        if not self.snapshots:
            return len(prefix)
        return next((depth for depth in range(len(prefix), 0, -1) if prefix[depth - 1] in self._snapshots), 0)

    def use_snapshot(self, node: Node) -> int:
        self._snapshots.move_to_end(node)
        return self._snapshots[node]

    def snapshot_depths(self, prefix: list[Node]) -> list[int]:
        return [depth for depth, node in enumerate(prefix, 1) if node in self._snapshots] if self._snapshots else []

    def find_snapshot(self, lease: Lease, pages: int) -> int | None:
        """The one that follows so many of the lease's pages."""
        if lease.snapshot is not None and lease.snapshot[0] == pages:
            return lease.snapshot[1]
        return self._snapshots.get(lease.nodes[pages - 1]) if pages <= len(lease.nodes) else None

    def pin_snapshots(self, numbers: list[int]) -> Callable[[], None]:
        """They may be forgotten, but are not given to anyone else until the result is called."""
        self._pins.update(numbers)

        def unpin() -> None:
            self._pins -= Counter(numbers)
            self._free_snapshots += (free := self._freed_while_pinned - self._pins.keys())
            self._freed_while_pinned -= free

        return unpin

    @property
    def snapshots_are_plenty(self) -> bool:
        return 2 * len(self._free_snapshots) > self.snapshots

    def new_snapshot(self, lease: Lease, pages: int) -> int | None:
        """Where to save the state after so many of the lease's pages. It replaces one that is still the lease's own."""
        if pages <= len(lease.nodes) and lease.nodes[pages - 1] in self._snapshots:
            return None
        self.drop_snapshot(lease)
        while not self._free_snapshots and self._snapshots:
            self._forget(next(iter(self._snapshots)))
        if not self._free_snapshots:
            return None
        lease.snapshot = pages, self._free_snapshots.pop()
        return lease.snapshot[1]

    def drop_snapshot(self, lease: Lease) -> None:
        if lease.snapshot is not None:
            self._free_snapshot(lease.snapshot[1])
            lease.snapshot = None

    def lease(self, prefix: list[Node], pages: int, spare: int) -> Lease | None:
        """Hold `prefix` and enough new pages to make `pages`, unless that leaves fewer than `spare` available."""
        taken = pages - sum(node.ref_count > 0 for node in prefix)
        if taken + spare > self.available:
            return None
        for node in prefix:
            self._hold(node)
        new_pages = [self.take() for _ in range(pages - len(prefix))]
        return Lease([node.page for node in prefix] + new_pages, prefix, self._flushes)

    def take(self) -> int:
        if self._free:
            return self._free.pop()
        node, _ = self._idle.popitem(last=False)
        self._forget(node)
        node.unlink()
        if node.block_hash:
            self.evicted.append(node.block_hash)
        return node.page

    def share(self, lease: Lease, keys: list[bytes], *, verified: bool) -> None:
        """Offer the lease's first `len(keys)` pages to other requests, unless the lease is older than a flush."""
        if lease.flushes != self._flushes:
            return
        for index in range(len(lease.nodes), len(keys)):
            siblings = lease.nodes[-1].children if index else self._roots
            node = siblings.get(keys[index])
            if node is None:
                node = siblings[keys[index]] = Node(lease.pages[index], keys[index], siblings)
            elif not (verified and node.verified):
                break  # another request computed this page too; holding both copies for long would waste one
            self._hold(node)
            lease.nodes.append(node)
        if verified:
            for node in lease.nodes[: len(keys)]:
                node.verified = True
        if lease.snapshot is not None and lease.snapshot[0] <= min(len(keys), len(lease.nodes)):
            self._forget(node := lease.nodes[lease.snapshot[0] - 1])
            self._snapshots[node], lease.snapshot = lease.snapshot[1], None

    def withdraw(self, lease: Lease) -> None:
        """Stop offering those of the lease's pages that may hold a NaN."""
        for node in lease.nodes:
            if not node.verified:
                node.unlink()

    def release(self, lease: Lease) -> None:
        """For one of its holders. The last frees its pages."""
        nodes, lease.holders = lease.nodes, lease.holders - 1
        if lease.holders:
            return
        self.drop_snapshot(lease)
        self._free += [page for page, node in zip(lease.pages, nodes, strict=False) if page != node.page]
        self._free += lease.pages[len(nodes) :]
        keep = next((index for index, node in enumerate(nodes) if not (node.verified and node.linked)), len(nodes))
        for index in reversed(range(len(nodes))):
            node = nodes[index]
            node.ref_count -= 1
            if node.ref_count:
                continue
            if index < keep:
                self._idle[node] = None
            else:
                self._forget(node)
                node.unlink()
                self._free.append(node.page)

    def flush(self) -> None:
        """Forget every prefix. Running requests keep their pages, but never share them."""
        self._flushes += 1
        self._roots.clear()
        self._free += [node.page for node in self._idle]
        for node in self._idle:
            node.unlink()
        self._idle.clear()
        for node in list(self._snapshots):
            self._forget(node)

    def check_idle(self) -> None:
        """With no lease out, each page must be free or cached, exactly once."""
        pages = set(self._free)
        pages.update(node.page for node in self._idle if not node.ref_count)
        if not len(pages) == self.available == self.pages:
            raise RuntimeError(
                f"The cache is corrupt: of {self.pages} pages, {self.available} are listed and {len(pages)} distinct."
            )
        kept = [number for node, number in self._snapshots.items() if node in self._idle]
        if sorted(self._free_snapshots + kept) != list(range(self.snapshots)):
            raise RuntimeError(f"The cache is corrupt: its {self.snapshots} snapshots are not each free or cached.")

    def _forget(self, node: Node) -> None:
        if self._snapshots and node in self._snapshots:
            self._free_snapshot(self._snapshots.pop(node))

    def _free_snapshot(self, number: int) -> None:
        if number in self._pins:
            self._freed_while_pinned.add(number)
        else:
            self._free_snapshots.append(number)

    def _hold(self, node: Node) -> None:
        self._idle.pop(node, None)
        node.ref_count += 1
