"""Running a function on every rank, under any launcher, in place of the server."""

import functools
import signal
import tempfile
from collections.abc import Callable
from typing import IO, TypeVar

import msgspec
from torch.distributed import Store

from moesaic.cli.serve import run_job
from moesaic.config.job import Job, RankPlacement
from moesaic.launch.launchers import Launch

Result = TypeVar("Result")


def run_task(
    job: Job, launch: Launch, task: Callable[[Job, RankPlacement, Store], Result], kind: type[Result]
) -> tuple[int, Result | None]:
    """The exit status and, where rank 0 ran to the end, its result."""
    with tempfile.TemporaryFile(buffering=0) as file:
        status = run_job(job, launch, task=functools.partial(_on_rank, task, file))
        file.seek(0)
        content = file.read()
    if status or not launch.leads:
        return status, None
    if not content:
        return 128 + signal.SIGINT, None  # stopped before there was a result
    return 0, msgspec.msgpack.decode(content, type=kind)


def _on_rank(
    task: Callable[[Job, RankPlacement, Store], object],
    file: IO[bytes],
    job: Job,
    this_rank: RankPlacement,
    store: Store,
) -> None:
    result = task(job, this_rank, store)
    # Rank 0's return ends the job, and a rank that left sooner would be taken for dead.
    store.set(f"done/{this_rank.rank}", "")
    while this_rank.rank:
        signal.pause()
    store.wait([f"done/{rank}" for rank in range(job.layout.world_size)])
    file.write(msgspec.msgpack.encode(result))
