"""The files that a worker's weights come from. A restart loads what the last workers held, or nothing."""

from pathlib import Path

import torch

from moesaic.config.errors import UnrecoverableError
from moesaic.config.files import sample_digest, times_digest
from moesaic.config.job import Job
from moesaic.protocol.weights import FileStamp, WeightFiles
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.source import Source
from moesaic.worker.startup.loading import open_source


class WeightOrigin:
    def __init__(
        self, job: Job, supervisor: str = "", files: WeightFiles | None = None, stamp: FileStamp | None = None
    ) -> None:
        self._job, self._supervisor = job, supervisor
        self.files, self.stamp = files or WeightFiles(), stamp

    @property
    def has_files(self) -> bool:
        return bool(self.files.paths) or self._job.settings.load_format != "dummy"

    def open(self, device: torch.device, files: WeightFiles | None = None) -> Source:
        """By default, the weights that are in use."""
        job, files = self._job, files or self.files
        if not files.paths:
            return open_source(job, device)
        paths = list(map(Path, files.paths))
        if files.over_checkpoint:
            return Checkpoint(job.model_dir, job.model.quantization, overrides=paths, renames=job.model.names.renames)
        return Checkpoint(paths[0].parent, job.model.quantization, (), paths, job.model.names.renames)

    def stamp_of(self, source: Source) -> FileStamp:
        """Take it between opening and reading, since an open source refuses files that have changed."""
        paths = source.paths if isinstance(source, Checkpoint) else []
        return FileStamp(sample_digest(paths), times_digest(paths), self._supervisor)

    def confirm(self, source: Source) -> None:
        stamp = self.stamp_of(source)
        if self.stamp is not None and not stamp.matches(self.stamp):
            what = (
                "A file of the last weight update" if self.files.paths else f"The checkpoint in {self._job.model_dir}"
            )
            raise UnrecoverableError(
                f"{what} has changed since it was loaded, and no longer holds the weights that were being served."
            )
        self.stamp = stamp
