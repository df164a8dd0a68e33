"""A supervisor's child processes. They are forked, so that they start with its imports, and they die with it."""

import contextlib
import ctypes
import faulthandler
import logging
import mmap
import multiprocessing
import os
import platform
import re
import signal
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO

import msgspec
import psutil

from moesaic.config.errors import ConfigError, UnrecoverableError
from moesaic.launch.logs import set_up_logging
from moesaic.protocol.control import PROGRESS_LOG, ExitReport

_FRAME = re.compile(rf'File "{re.escape(str(Path(__file__).parents[1]))}/(.+)", line (\d+) in (\S+)')
_THREAD_MARKS = ("Stack (most", "Current thread", " in _main")  # the one that was asked, that crashed, the main one
_LAST_FRAME = re.compile(rb" in _main\n|  \.\.\.\n")  # a dump is cut after 100 frames
_PR_SET_PDEATHSIG = 1
_SYS_TGKILL = {"x86_64": 234, "aarch64": 131}  # glibc names the call only from 2.30, and RHEL 8 has 2.28
_EXIT_SECONDS = 60  # a process that holds a GPU can be slow to go


class _Counter(logging.Handler):
    """Counts a child's records in memory that its supervisor shares."""

    def __init__(self) -> None:
        super().__init__()
        self.count = memoryview(mmap.mmap(-1, 8)).cast("Q")

    def emit(self, record: logging.LogRecord) -> None:
        self.count[0] += 1


class Child:
    """Prints no traceback: when one rank fails its peers do too, and only the first cause is worth showing."""

    def __init__(
        self, name: str, body: Callable[[], None], log_level: str, orphan_signal: int = signal.SIGKILL
    ) -> None:
        self.name = name
        self._verdict, self._stack = _memory_file("verdict"), _memory_file("stack")
        self._progress = _Counter()
        self._last_progress = 0, time.monotonic()
        arguments = (body, log_level, orphan_signal, os.getpid())
        self._process = multiprocessing.get_context("fork").Process(target=self._main, args=arguments, name=name)
        self._process.start()
        self.pid: int = self._process.pid or 0
        self.sentinel = self._process.sentinel  # readable once it has exited

    @property
    def exit_code(self) -> int | None:
        return self._process.exitcode

    @property
    def progress(self) -> int:
        return self._progress.count[0]

    def silence(self) -> float:
        """The seconds for which it has logged no progress. Before its first, they count only while it is stopped."""
        progress = self.progress
        if progress != self._last_progress[0] or not (progress or self.stopped):
            self._last_progress = progress, time.monotonic()
        return time.monotonic() - self._last_progress[1]

    @property
    def stopped(self) -> bool:
        return self.exit_code is None and psutil.Process(self.pid).status() in ("stopped", "tracing-stop")

    def send_signal(self, number: int) -> None:
        if self.exit_code is None:
            os.kill(self.pid, number)

    def wait(self, seconds: float) -> None:
        self._process.join(seconds)

    def ask_for_stack(self) -> None:
        # To its main thread. If it is stopped, any thread may take a signal to the process. That one would read the
        # main thread's frames while they change, and can crash doing so.
        if self.exit_code is None:
            ctypes.CDLL(None).syscall(_SYS_TGKILL[platform.machine()], self.pid, self.pid, int(signal.SIGUSR1))
        self.send_signal(signal.SIGCONT)

    def wait_for_stack(self, deadline: float) -> None:
        while self.exit_code is None and not _LAST_FRAME.search(_read(self._stack)) and time.monotonic() < deadline:
            time.sleep(0.005)

    def place(self) -> str:
        """The innermost calls in this package: of the thread that crashed if it runs Python, else of the main one."""
        threads = _read(self._stack).decode(errors="replace").split("\n\n")
        dump = next((stack for mark in _THREAD_MARKS for stack in threads if mark in stack), "")
        frames = [frame for frame in _FRAME.findall(dump) if not frame[0].startswith("launch/")]
        if frames and frames[0][2] == "receive":
            return "the wait for a plan"
        return ", from ".join(f"{function} ({file}:{line})" for file, line, function in frames[:3])

    def exit_report(self) -> ExitReport:
        code = self.exit_code
        with contextlib.suppress(msgspec.DecodeError):  # there is no verdict, or only the start of one
            return msgspec.msgpack.decode(_read(self._verdict), type=ExitReport)
        if code is None:
            return ExitReport(state="stopped", external=True) if self.stopped else ExitReport(state="running")
        cause = f"exited with status {code}" if code >= 0 else f"was killed by {_signal_name(-code)}"
        if code == -signal.SIGKILL:
            cause += " (which the kernel also sends when memory runs out)"
        external = -code in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM) or -code >= signal.SIGRTMIN
        return ExitReport(state="killed", cause=cause, place=self.place(), external=external)

    def kill(self) -> None:
        """With whatever it started, such as compilers."""
        self.send_signal(signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self.wait(_EXIT_SECONDS)
        self._verdict.close()
        self._stack.close()

    def _main(self, body: Callable[[], None], log_level: str, orphan_signal: int, parent: int) -> None:
        status = 1
        try:
            os.setpgid(0, 0)  # so that Ctrl-C and a launcher's signals reach the supervisor alone
            signal.set_wakeup_fd(-1)
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            signal.signal(signal.SIGTTOU, signal.SIG_IGN)
            if sys.platform == "linux":
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(orphan_signal))
            faulthandler.enable(self._stack)
            faulthandler.register(signal.SIGUSR1, self._stack, all_threads=False)
            set_up_logging(log_level, self.name)
            progress = logging.getLogger(PROGRESS_LOG)
            progress.handlers, progress.propagate = [self._progress], False
            progress.setLevel(logging.DEBUG)
            if os.getppid() == parent:
                body()
            status = 0
        except ConfigError as error:
            verdict = ExitReport(state="refused", cause=str(error), final=isinstance(error, UnrecoverableError))
            self._verdict.write(msgspec.msgpack.encode(verdict))
        except BaseException as error:
            cause = f"raised {type(error).__name__}: {error}".strip()
            verdict = ExitReport(state="raised", cause=cause, traceback=traceback.format_exc(), time=time.time())
            self._verdict.write(msgspec.msgpack.encode(verdict))
        finally:
            sys.stderr.flush()
            os._exit(status)  # destructors could wait for ever on peers that are gone


def _signal_name(number: int) -> str:
    """Real-time signals have none."""
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


def _memory_file(name: str) -> IO[bytes]:
    """Not in the temporary folder, which may be full or gone."""
    return open(os.memfd_create(name), "r+b", buffering=0)


def _read(file: IO[bytes]) -> bytes:
    return os.pread(file.fileno(), 1 << 20, 0)
