"""Copies of KV cache pages and snapshots, which run beside the steps.

A DP group's ranks get an order among their plans, and start it once the steps before it are over. Each reports it done.
`pages` and `snapshots` are packed int32, [copies, 2]: the number in this group's KV cache, and that at the other end.
"""

from typing import TypeAlias

import msgspec


class StackPlace(msgspec.Struct, frozen=True, array_like=True):
    """Where one of a rank's `Stack`s lies."""

    address: int
    length: int  # in pages or snapshots
    first_head: int
    heads: int


class KvSource(msgspec.Struct, frozen=True):
    """What another job needs to read one rank's KV cache."""

    agent: str
    metadata: bytes  # NIXL's
    gpu: int | None
    stacks: list[StackPlace]


class Fence(msgspec.Struct, frozen=True, tag=True):
    """Copies nothing. Its report says that every rank has finished the steps before it."""


class HostCopy(msgspec.Struct, frozen=True, tag=True):
    to_host: bool
    pages: bytes
    snapshots: bytes


class RemoteRead(msgspec.Struct, frozen=True, tag=True):
    sources: list[KvSource]  # the ranks of one DP group of a prefill job
    pages: bytes
    snapshots: bytes
    patience: float  # the seconds that one block may take


Copy: TypeAlias = Fence | HostCopy | RemoteRead


class CopyOrder(msgspec.Struct, frozen=True, tag=True):
    id: int
    copy: Copy


class CopyDone(msgspec.Struct, frozen=True, tag=True):
    """The rank will touch none of the order's pages again, even if it failed."""

    id: int
    error: str | None = None
    nbytes: int = 0
    seconds: float = 0.0
