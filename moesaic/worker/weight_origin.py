"""The files that a worker's weights come from. A restart serves what the last workers held, or nothing."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
import torch

from moesaic.config.errors import ConfigError, UnrecoverableError
from moesaic.config.files import sample_digest, times_digest
from moesaic.config.job import Job
from moesaic.eplb.placement import Placement
from moesaic.models.build import held_experts, load_weights
from moesaic.models.decoder import Decoder
from moesaic.protocol.locker import Locker
from moesaic.protocol.weights import FileStamp, WeightFiles
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.dummy import RandomWeights
from moesaic.weights.shard_file import Header
from moesaic.weights.source import Source
from moesaic.weights.store import Progress


class _Note(msgspec.Struct):
    """What lets the next worker build the model without opening a file."""

    files: WeightFiles
    stamp: FileStamp
    headers: list[Header]


def version_of(files: WeightFiles, stamp: FileStamp | None) -> str:
    """What weights are sealed with. All ranks have the same, since seals move between them, so it has no times."""
    return f"{files!r} {stamp and stamp.samples}"


class WeightOrigin:
    def __init__(
        self,
        job: Job,
        supervisor: str = "",
        files: WeightFiles | None = None,
        stamp: FileStamp | None = None,
        locker: Locker | None = None,
    ) -> None:
        self._job, self._supervisor = job, supervisor
        self.files, self.stamp, self.locker = files or WeightFiles(), stamp, locker
        self.restarted = stamp is not None

    @property
    def has_files(self) -> bool:
        return bool(self.files.paths) or self._job.settings.load_format != "dummy"

    def open(
        self, device: torch.device, files: WeightFiles | None = None, headers: Sequence[Header] | None = None
    ) -> Source:
        """By default, the weights that are in use."""
        job, files = self._job, files or self.files
        if not files.paths and job.settings.load_format == "dummy":
            return RandomWeights(job.model, device)
        paths = list(map(Path, files.paths))
        folder, shards = (job.model_dir, None) if files.over_checkpoint else (paths[0].parent, ())
        return Checkpoint(folder, job.model.quantization, shards, paths, job.model.names.renames, headers)

    def recall(self, device: torch.device) -> Source | None:
        """As `open`, but from the last worker's note, if that is of the weights that are in use."""
        if self.locker is not None and self.stamp is not None:
            with contextlib.suppress(msgspec.DecodeError):  # there is none, or only the start of one
                note = msgspec.msgpack.decode(self.locker.note, type=_Note)
                if note.files == self.files and note.stamp.matches(self.stamp):
                    self.stamp = note.stamp
                    return self.open(device, headers=note.headers)
        return None

    def stamp_of(self, source: Source) -> FileStamp:
        """Take it between opening and reading, since an open source refuses files that have changed."""
        paths = source.paths if isinstance(source, Checkpoint) else []
        try:
            return FileStamp(sample_digest(paths), times_digest(paths), self._supervisor)
        except OSError as error:
            raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None

    def confirm(self, source: Source) -> None:
        stamp = self.stamp_of(source)
        if self.stamp is not None and not stamp.matches(self.stamp):
            what = (
                "A file of the last weight update" if self.files.paths else f"The checkpoint in {self._job.model_dir}"
            )
            raise UnrecoverableError(
                f"{what} has changed since it was loaded, and no longer holds the weights that were being served."
            )
        self.adopt(self.files, stamp, source)

    def adopt(self, files: WeightFiles, stamp: FileStamp, source: Source) -> None:
        self.files, self.stamp = files, stamp
        if self.locker is not None:
            headers = list(source.headers) if isinstance(source, Checkpoint) else []
            self.locker.note = msgspec.msgpack.encode(_Note(files, stamp, headers))

    def restore(self, decoder: Decoder, source: Source, placement: Placement, progress: Progress | None = None) -> int:
        """Read the weights that memory does not hold already. Returns their bytes."""
        version = version_of(self.files, self.stamp)
        if stale := decoder.weights.stale(held_experts(decoder, placement), version):
            self.confirm(source)
        return load_weights(decoder, source, placement, progress, version, stale)
