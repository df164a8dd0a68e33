"""The files that a worker's weights come from. A restart loads what the last workers held, or nothing."""

import torch

from moesaic.config.errors import UnrecoverableError
from moesaic.config.files import sample_digest, times_digest
from moesaic.config.job import Job
from moesaic.protocol.weights import FileStamp
from moesaic.weights.checkpoint import Checkpoint
from moesaic.weights.source import Source
from moesaic.worker.startup.loading import open_source


class WeightOrigin:
    def __init__(self, job: Job, supervisor: str = "", stamp: FileStamp | None = None) -> None:
        self._job, self._supervisor = job, supervisor
        self.stamp = stamp

    def open(self, device: torch.device) -> Source:
        return open_source(self._job, device)

    def stamp_of(self, source: Source) -> FileStamp:
        """Take it between opening and reading, since an open source refuses files that have changed."""
        paths = source.paths if isinstance(source, Checkpoint) else []
        return FileStamp(sample_digest(paths), times_digest(paths), self._supervisor)

    def confirm(self, source: Source) -> None:
        stamp = self.stamp_of(source)
        if self.stamp is not None and not stamp.matches(self.stamp):
            raise UnrecoverableError(
                f"The checkpoint in {self._job.model_dir} has changed since it was loaded, so a restart would serve "
                "other weights. Start the job again to serve them."
            )
        self.stamp = stamp
