"""What has entered and left a DP group's prefix caches, as vLLM's events. A block is one page."""

import hashlib
from typing import Any, Literal, TypeAlias

from moesaic.protocol.steps import unpack
from moesaic.scheduler.prefix_cache import Node, PrefixCache

Medium: TypeAlias = Literal["GPU", "CPU"]
Event: TypeAlias = dict[str, Any]


class CacheEvents:
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._caches: dict[Medium, PrefixCache] = {}
        self._page_size = 0

    def watch(self, medium: Medium, cache: PrefixCache, page_size: int) -> None:
        self._caches[medium], self._page_size = cache, page_size

    def stored(self, medium: Medium, prefix: list[Node]) -> None:
        """Announce those of these verified nodes that are new. Their keys hold no salt."""
        first = next((index for index, node in enumerate(prefix) if not node.block_hash), None)
        if first is None:
            return
        self._note_evictions()
        parent = last = prefix[first - 1].block_hash if first else 0
        for node in prefix[first:]:
            digest = hashlib.blake2b(last.to_bytes(8) + node.key, digest_size=8).digest()
            node.block_hash = last = int.from_bytes(digest) | 1 << 63  # always a uint64 in msgpack, and never 0
        self._events.append(
            {
                "type": "BlockStored",
                "block_hashes": [node.block_hash for node in prefix[first:]],
                "parent_block_hash": parent or None,
                "token_ids": unpack(b"".join([node.key[: 4 * self._page_size] for node in prefix[first:]])).tolist(),
                "block_size": self._page_size,
                "lora_id": None,
                "medium": medium,
                "lora_name": None,
            }
        )

    def lost(self, medium: Medium) -> None:
        if (cache := self._caches.pop(medium, None)) is not None:
            self._removed(medium, cache.evicted + [node.block_hash for node in cache.nodes() if node.block_hash])

    def cleared(self) -> None:
        self._note_evictions()
        self._events.append({"type": "AllBlocksCleared"})

    def take(self) -> list[Event]:
        self._note_evictions()
        events, self._events = self._events, []
        return events

    def _note_evictions(self) -> None:
        for medium, cache in self._caches.items():
            if cache.evicted:
                self._removed(medium, cache.evicted)
                cache.evicted = []

    def _removed(self, medium: Medium, hashes: list[int]) -> None:
        if hashes:
            self._events.append({"type": "BlockRemoved", "block_hashes": hashes, "medium": medium})
