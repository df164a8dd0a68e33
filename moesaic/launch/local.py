"""A job on this node with no API, for a program that talks to the scheduler itself."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import weakref
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from moesaic.config.errors import ConfigError
from moesaic.config.job import Job
from moesaic.config.settings import Settings
from moesaic.launch.launchers import on_this_node, rest_idle_threads
from moesaic.launch.logs import set_up_logging
from moesaic.launch.prepare import prepare_job
from moesaic.launch.processes import front_address, private_folder
from moesaic.launch.supervisor import Supervisor
from moesaic.protocol.control import End

_STOP_SECONDS = 70


class LocalJob:
    """Returns before the workers are ready. The job ends on `close`, or with the process that started it."""

    def __init__(self, settings: Settings) -> None:
        if settings.nnodes > 1:
            raise ConfigError("A job started from Python runs on one node. Use `moesaic serve` to span several.")
        self.job = prepare_job(settings)
        folder = private_folder()
        self.address = front_address(folder.name)
        self._outcome = Path(folder.name, "outcome")
        Path(folder.name, "job").write_bytes(msgspec.msgpack.encode(self.job))
        # A new interpreter, because the caller may hold CUDA or threads, and in a session of its own, so that a
        # Ctrl-C which the caller handles does not reach it.
        program = (
            f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__name__} import supervise; supervise()"
        )
        self._process = subprocess.Popen(
            [sys.executable, "-c", program, folder.name, str(os.getpid())],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._stop = weakref.finalize(self, _stop, self._process, folder, os.getpid())

    def check(self) -> None:
        """Raise if the job has ended: ConfigError if the user can mend the cause, and otherwise RuntimeError."""
        status = self._process.poll()
        if self._outcome.exists():
            end = msgspec.msgpack.decode(self._outcome.read_bytes(), type=End)
            raise (ConfigError if end.is_user_error else RuntimeError)(end.error or "The job was stopped.")
        if status is not None:
            raise RuntimeError(f"The job's supervisor exited with status {status}.")

    def close(self) -> None:
        self._stop()


def _stop(process: subprocess.Popen[bytes], folder: TemporaryDirectory[str], owner: int) -> None:
    if os.getpid() != owner:
        return
    process.send_signal(signal.SIGTERM)
    try:
        process.wait(_STOP_SECONDS)
    finally:
        process.kill()
        folder.cleanup()


def supervise() -> None:
    folder, parent = Path(sys.argv[1]), int(sys.argv[2])
    job = msgspec.msgpack.decode((folder / "job").read_bytes(), type=Job)
    set_up_logging(job.settings.log_level)
    rest_idle_threads()

    def report(end: End) -> None:
        with contextlib.suppress(OSError):  # in a folder that is full or gone; the scheduler tells the cause too
            (folder / "draft").write_bytes(msgspec.msgpack.encode(end))
            (folder / "draft").rename(folder / "outcome")

    Supervisor(job, on_this_node(job.layout.world_size), str(folder), None, parent).run(report)
    if os.getppid() != parent:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # tearing torch down would keep the caller waiting for a second
