"""A profile's files. Rank 0 writes them all, so the nodes need no shared disk."""

import contextlib
import re
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from moesaic.config.errors import ConfigError
from moesaic.profiling.records import FORMAT_VERSION, Summary
from moesaic.profiling.traces import envelope

MERGED = "merged.trace.json.gz"
_SUMMARY = re.compile(r"rank-(\d+)\.collectives\.json")


class Parcel(msgspec.Struct):
    """What a rank sends to rank 0."""

    events: bytes = b""  # from `Trace.packed`
    summary: bytes = b""
    error: str = ""


def write_profile(parent: Path, origin: int, parcels: Iterable[Parcel]) -> Path:
    """`parcels` come in the ranks' order. The folder appears once it is whole."""
    opening, closing = envelope(origin)
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=parent) as scratch:
        (draft := Path(scratch, "profile")).mkdir()
        with (draft / MERGED).open("wb") as merged:
            merged.write(opening)
            for rank, parcel in enumerate(parcels):
                if parcel.error:
                    raise OSError(f"rank {rank} {parcel.error}")
                merged.write(parcel.events)
                (draft / f"rank-{rank}.trace.json.gz").write_bytes(opening + parcel.events + closing)
                (draft / f"rank-{rank}.collectives.json").write_bytes(parcel.summary)
            merged.write(closing)
        seconds, rest = divmod(origin, 10**9)
        return draft.rename(parent / time.strftime(f"%Y%m%d-%H%M%S.{rest // 10**6:03}", time.gmtime(seconds)))


def find_profile(folder: Path) -> Path:
    """`folder` itself, or else the latest profile in it."""
    try:
        if _summary_files(folder):
            return folder
        for inner in sorted(folder.iterdir(), reverse=True):
            with contextlib.suppress(OSError):
                if _summary_files(inner):
                    return inner
    except NotADirectoryError:
        raise ConfigError(f"{folder} is a file. Name the folder that /stop_profile gave as its path.") from None
    except OSError as error:
        raise ConfigError(f"Cannot read {folder}: {error.strerror}.") from None
    raise ConfigError(
        f"{folder} holds no profile: there is no rank-N.collectives.json in it or in a folder of it. "
        "A torch trace alone lacks the bytes. Name the folder that /stop_profile gave as its path."
    )


def read_profile(folder: Path) -> list[Summary]:
    """By rank."""
    paths = _summary_files(folder)
    summaries = {rank: _read_summary(path, rank) for rank, path in sorted(paths.items())}
    first = summaries[min(paths)]
    for rank, summary in summaries.items():
        if (summary.started, summary.layout) != (first.started, first.layout):
            raise ConfigError(f"{paths[rank]} is from another profile than {paths[first.rank].name}.")
    if len(summaries) < first.layout.world_size:
        missing = next(rank for rank in range(first.layout.world_size) if rank not in summaries)
        raise ConfigError(
            f"{folder} has {len(summaries)} of the {first.layout.world_size} ranks' summaries. "
            f"The first that is missing is rank-{missing}.collectives.json."
        )
    return list(summaries.values())


def _summary_files(folder: Path) -> dict[int, Path]:
    return {int(match[1]): path for path in folder.iterdir() if (match := _SUMMARY.fullmatch(path.name))}


class _Versioned(msgspec.Struct):
    format_version: int


def _read_summary(path: Path, rank: int) -> Summary:
    try:
        content = path.read_bytes()
        if (version := msgspec.json.decode(content, type=_Versioned).format_version) != FORMAT_VERSION:
            raise ConfigError(f"{path} has format version {version}, and this Moesaic reads {FORMAT_VERSION}.")
        summary = msgspec.json.decode(content, type=Summary)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"{path} is damaged or is not a rank's summary: {error}.") from None
    if fault := _find_fault(summary, rank):
        raise ConfigError(f"{path} is damaged: {fault}.")
    return summary


def _find_fault(summary: Summary, rank: int) -> str | None:
    ranks, kinds = summary.layout.world_size, summary.kinds
    if summary.rank != rank or rank >= ranks:
        return f"it is of rank {summary.rank} of {ranks}"
    if not all(kind.first_rank <= rank < kind.first_rank + kind.ranks <= ranks for kind in kinds):
        return "it names a group that the rank cannot be in"
    if [len(row) for row in summary.traffic] != [kind.ranks for kind in kinds]:
        return "its traffic does not fit its groups"
    for number, call in enumerate(summary.calls):
        if call.kind >= len(kinds):
            return f"call {number} is of no known kind"
        if any(end < start for start, end in (call.flight or (0, 0), *call.exposed)):
            return f"call {number} ends before it starts"
    return None
