"""Faults at chosen moments. A worker of `faulty_serve.py` walks into a trap, and waits there for the fault."""

import signal
from dataclasses import dataclass
from pathlib import Path

import psutil

from moesaic.worker.memory.host import NAME
from tests.launch.jobs import PYTHON, Jobs, Nodes, wait_for

FAULTY_SERVE = [PYTHON, Path(__file__).with_name("faulty_serve.py")]
RESTLESS = [
    "--enable-eplb",
    "--ep-num-redundant-experts",
    2,
    "--eplb-rebalance-num-iterations",
    4,
    "--eplb-min-gain",
    0,
]
MOMENTS = ("idle", "prefill", "decode", "rebalance", "recovery")


def scribble(worker, rng=None):
    """Overwrites a page of each of its pools: a random one, or else every one."""
    with open(f"/proc/{worker.pid}/mem", "r+b", buffering=0) as memory:
        for mapping in worker.memory_maps(grouped=False):
            if NAME in mapping.path:
                pages = range(*(int(end, 16) for end in mapping.addr.split("-")), 4096)
                for page in [rng.choice(pages)] if rng else pages:
                    memory.seek(page)
                    memory.write(b"\x3f" * 4096)


@dataclass
class Faults:
    jobs: Jobs
    traps: Path  # the job's TRAPS
    nodes: Nodes | None = None

    def catch(self, moment, rank):
        """Returns the worker, held at that moment. All but "idle" and "recovery" need requests to be running."""
        if moment == "idle":
            return self.jobs.worker(rank)
        (self.traps / f"{moment}-{rank}").touch()
        if moment == "recovery":
            self.jobs.worker(1 - rank).kill()
        return self.caught()

    def caught(self):
        (caught,) = wait_for(lambda: list(self.traps.glob("caught-*")), self._last_words, interval=0.002)
        return psutil.Process(int(caught.name.removeprefix("caught-")))

    def strike(self, fault, worker):
        """`fault` is a name or a function. Returns once the job has recovered."""
        recoveries, silences = (self.jobs.log.count(words) for words in ("Recovered", "Stopping the workers"))
        named = {"kill": worker.kill, "freeze": worker.suspend, "cut": lambda: self.nodes.set_link("down")}
        named["signal"] = lambda: worker.send_signal(signal.SIGRTMIN)
        named.get(fault, fault)()
        for caught in self.traps.glob("caught-*"):
            caught.unlink()
        if fault == "cut":
            wait_for(lambda: self.jobs.log.count("Stopping the workers") > silences, self._last_words)
            self.nodes.set_link("up")
        wait_for(lambda: self.jobs.log.count("Recovered") > recoveries, self._last_words)
        wait_for(lambda: self.jobs.status("/ready") == 200)

    def _last_words(self):
        return self.jobs.log[-5000:]
