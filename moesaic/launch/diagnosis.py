"""Which rank is to blame. One failure makes its peers fail or wait, so most reports are only echoes."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby

from moesaic.protocol.control import End, ExitReport


def name_ranks(ranks: Iterable[int]) -> str:
    """For example "rank 3", or "ranks 0-7, 12"."""
    ordered = sorted(ranks)
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"rank {spans}" if len(ordered) == 1 else f"ranks {spans}"


def diagnose(workers: list[ExitReport], hosts: dict[int, str], overdue: str) -> tuple[End, str]:
    """The error, and the traceback behind it. `overdue` says which deadline passed, if that is what ended the epoch."""

    def who(worker: ExitReport) -> str:
        return f"Rank {worker.rank} on {hosts[worker.rank]}"

    places = Counter(worker.place for worker in workers if worker.state == "running" and worker.place)
    usual = places.most_common(1)[0][0] if places else ""
    peers = f" Its peers were in {usual}." if usual else ""
    # After a deadline, an exception comes of the halt itself, which ends some workers before others.
    for state in ("refused", "killed", "stopped") + (() if overdue else ("raised",)):
        if found := [worker for worker in workers if worker.state == state]:
            first = min(found, key=lambda worker: (not worker.final, worker.time, worker.rank))
            if state == "refused":
                return End(first.cause if first.rank == 0 else f"{who(first)}: {first.cause}", is_user_error=True), ""
            cause, place = first.cause or "was frozen", f" in {first.place}" if first.place else ""
            return End(f"{who(first)} {cause.rstrip('.')}{place}.{peers}"), first.traceback

    # Nothing died, so show where each rank waits, the odd ones out first.
    ranks_at: dict[tuple[str, str], list[int]] = {}
    for worker in sorted(workers, key=lambda worker: places[worker.place]):
        if worker.state == "running":
            ranks_at.setdefault((hosts[worker.rank], worker.place or "native code"), []).append(worker.rank)
    lines = [f"\n  {name_ranks(ranks)} on {host}: in {place}" for (host, place), ranks in ranks_at.items()]
    return End(f"{overdue or 'A worker stalled.'} The workers were here:" + "".join(lines)), ""
