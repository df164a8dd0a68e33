"""Starting an `LLM`'s supervisor from a process that has imported torch already, which saves seconds a job."""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from types import SimpleNamespace

from moesaic.launch import local


def _supervise(folder, environment):
    os.setsid()
    # The fork server must end with the tests, and it is the parent that the job must not outlive.
    os.close(multiprocessing.forkserver._forkserver._forkserver_alive_fd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = folder, str(os.getppid())
    local.supervise()


class _ForkedSupervisor:
    """As much of `Popen` as `LocalJob` uses."""

    def __init__(self, command, **_):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["moesaic.launch.local", "moesaic.worker.main"])
        self._process = context.Process(target=_supervise, args=(command[-2], dict(os.environ)))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, seconds):
        self._process.join(seconds)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("the supervisor", seconds)


def fork_supervisors(wanted):
    local.subprocess = SimpleNamespace(Popen=_ForkedSupervisor, DEVNULL=subprocess.DEVNULL) if wanted else subprocess
