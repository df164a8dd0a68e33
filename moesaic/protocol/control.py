"""Messages that start, restart and end a job. The director, on rank 0, sends the orders.

An epoch is the life of one set of workers.
"""

from typing import Literal, TypeAlias

import msgspec

SCHEDULER = b"scheduler"
# A record on this logger is never printed. From a worker it starts --load-timeout again, and from the API
# or the balancer it is a sign of life.
PROGRESS_LOG = "moesaic.progress"


def worker_name(epoch: int, rank: int) -> bytes:
    return f"{epoch} {rank}".encode()


def worker_epoch(name: bytes) -> int:
    return int(name.split()[0])


class Join(msgspec.Struct, frozen=True, tag=True):
    ranks: list[int]
    local_size: int
    host: str
    facts: dict[str, str]  # what all ranks must agree on


class Prepared(msgspec.Struct, frozen=True, tag=True):
    """A supervisor has the weights, and can start its workers."""

    checkpoint: str  # a digest


class Heartbeat(msgspec.Struct, frozen=True, tag=True):
    ready: bool = False  # from the director: whether the job takes requests


class Progress(msgspec.Struct, frozen=True, tag=True):
    """A worker that is starting has logged to `PROGRESS_LOG`."""

    epoch: int


class Stalled(msgspec.Struct, frozen=True, tag=True):
    """A worker has died or frozen, or a step is overdue."""

    epoch: int


class ExitReport(msgspec.Struct, frozen=True, kw_only=True):
    """What a worker was doing when its epoch ended."""

    rank: int = 0
    state: Literal["refused", "killed", "raised", "stopped", "running"]  # "refused" raised a ConfigError
    cause: str = ""
    place: str = ""  # the collective or function that it was in
    traceback: str = ""
    time: float = 0.0  # of the exception
    external: bool = False  # a signal stopped or ended it that only another process sends
    final: bool = False  # a restart would fail in the same way


class Halted(msgspec.Struct, frozen=True, tag=True):
    workers: list[ExitReport]


class Listen(msgspec.Struct, frozen=True, tag=True):
    """To the scheduler: take workers at this address too."""

    address: str


class Listening(msgspec.Struct, frozen=True, tag=True):
    """From the scheduler."""

    worker_address: str


class Serving(msgspec.Struct, frozen=True, tag=True):
    """From the scheduler: all workers have loaded."""

    epoch: int


class Drain(msgspec.Struct, frozen=True, tag=True):
    """End once the open requests have."""


class Start(msgspec.Struct, frozen=True, tag=True):
    epoch: int
    worker_address: str
    store_address: str  # a folder on one node; otherwise tcp://host:port
    update_dir: str | None  # see `Job`


class Halt(msgspec.Struct, frozen=True, tag=True):
    epoch: int


class Blame(msgspec.Struct, frozen=True, tag=True):
    """To the scheduler, after a `Halt`: a request that was in flight may have been the cause."""


class End(msgspec.Struct, frozen=True, tag=True):
    error: str | None = None
    is_user_error: bool = False  # the error is a ConfigError


ToDirector: TypeAlias = Join | Prepared | Heartbeat | Progress | Stalled | Halted | Listening | Serving | Drain | End
FromDirector: TypeAlias = Start | Halt | Blame | Listen | Heartbeat | Drain | End
