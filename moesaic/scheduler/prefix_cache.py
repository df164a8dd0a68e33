"""One DP group's cache pages: which are free, which are held, and which hold a prefix that others may share."""

from collections import OrderedDict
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


class PrefixCache:
    """A key is the tokens of one page; a prefix is a list of keys."""

    def __init__(self, pages: int) -> None:
        self.pages = pages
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

    def match(self, keys: list[bytes]) -> list[Node]:
        nodes, children = [], self._roots
        for key in keys:
            node = children.get(key)
            if node is None:
                break
            nodes.append(node)
            children = node.children
        return nodes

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
        node.unlink()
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

    def withdraw(self, lease: Lease) -> None:
        """Stop offering those of the lease's pages that may hold a NaN."""
        for node in lease.nodes:
            if not node.verified:
                node.unlink()

    def release(self, lease: Lease) -> None:
        nodes = lease.nodes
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

    def check_idle(self) -> None:
        """With no lease out, each page must be free or cached, exactly once."""
        pages = set(self._free)
        pages.update(node.page for node in self._idle if not node.ref_count)
        if not len(pages) == self.available == self.pages:
            raise RuntimeError(
                f"The cache is corrupt: of {self.pages} pages, {self.available} are listed and {len(pages)} distinct."
            )

    def _hold(self, node: Node) -> None:
        self._idle.pop(node, None)
        node.ref_count += 1
