"""Ends the job if rank 0's supervisor freezes. It watches all the other processes, so one of them must watch it."""

import logging
import os
import signal
import threading
import time

from moesaic.launch.probes import Probes

logger = logging.getLogger(__name__)

LOOK_SECONDS = 0.5


def watch_supervisor(probes: Probes, seconds: float) -> None:
    """Call in a child. The watch begins with the supervisor's next report."""
    threading.Thread(target=_watch, args=(probes, seconds, os.getppid()), name="sentry", daemon=True).start()


def _watch(probes: Probes, seconds: float, supervisor: int) -> None:
    first = last = probes.last_report
    silence = 0.0  # by looks rather than by the clock, which also runs while a whole container is paused
    while silence <= seconds:
        time.sleep(LOOK_SECONDS)
        report = probes.last_report
        silence = silence + LOOK_SECONDS if first != report == last else 0
        last = report
    # In a thread of its own, since a log that nobody reads may be what the supervisor waits for.
    threading.Timer(LOOK_SECONDS, os.kill, (supervisor, signal.SIGKILL)).start()
    logger.error("Rank 0's supervisor has been frozen for %g s. Killing it, which ends the job.", seconds)
