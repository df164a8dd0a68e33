"""Seeded faults against a job of two nodes, while clients stream from it and its experts are rebalanced.

The job starts on other weights and is then updated, so a recovery that lost the update would change the tokens.
"""

import itertools
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.checkpoints import copy_with_tensors, read_tensors
from tests.launch.faults import FAULTY_SERVE, MOMENTS, RESTLESS, Faults, scribble
from tests.launch.jobs import SMALL, wait_for

WATCHDOG_SECONDS = 2
UNDISTURBED = "had the tokens of an undisturbed run"
# With each one's share of a long run.
KINDS = {"kill": 8, "signal": 4, "freeze": 2, "cut": 2, "node": 2, "away": 1, "update": 4, "damage": 3, "release": 2}


class Soak:
    def __init__(self, jobs, nodes, model, folder):
        self.jobs, self.nodes, self.faults = jobs, nodes, Faults(jobs, folder, nodes)
        self.pauses, self.moments = defaultdict(list), Counter()
        self._folder, self._updates, tensors = folder, folder / "updates", read_tensors(model)
        copy_with_tensors(model, self._updates / "right", tensors)
        self.first_weights = copy_with_tensors(model, folder / "first", {name: -one for name, one in tensors.items()})
        copy_with_tensors(model, self._updates / "wrong", {name: 2 * one for name, one in tensors.items()})
        self.supervisors = [self.start_node(node, self.first_weights) for node in range(2)]
        jobs.wait_until_ready()
        jobs.ask("/update_weights_from_disk", dict(model_path=str(self._updates / "right")))

    def start_node(self, node, checkpoint):
        flags = ["--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2, "--chunked-prefill-size", 128, *SMALL, *RESTLESS]
        flags += ["--nnodes", 2, "--node-rank", node, "--dist-init-addr", f"{self.nodes.ADDRESSES[0]}:5000"]
        flags += ["--watchdog-timeout", WATCHDOG_SECONDS, "--max-restarts", 10**6, "--skip-tokenizer-init"]
        flags += ["--enable-memory-saver"]
        command = [
            *self.nodes.on(node),
            *FAULTY_SERVE,
            checkpoint,
            *flags,
            "--enable-weight-updates-from",
            self._updates,
        ]
        return psutil.Process(self.jobs.start(*command, MOESAIC_JOB_SECRET="soak", TRAPS=self._folder).pid)

    def run(self, kinds, rng, clients, tokens):
        """Counts the streams by how they ended."""
        jobs, done, served = self.jobs, threading.Event(), set()
        prompts = [[rng.randrange(256) for _ in range(rng.randint(2, 200))] for _ in range(2 * clients)]
        undisturbed = [stream.read() for stream in [jobs.stream(prompt, tokens) for prompt in prompts]]

        def outcome(index):
            stream = jobs.stream(prompts[index], tokens)
            for length in range(1, tokens + 1):
                if len(stream.read(length)) == tokens:
                    break
                served.add(index % clients)
            if stream.read() == undisturbed[index]:
                return UNDISTURBED
            right_so_far = stream.tokens == undisturbed[index][: len(stream.tokens)]
            return f"failed: {stream.error['message']}" if stream.error and right_so_far else "had other tokens"

        def client(first):
            turns = itertools.takewhile(lambda _: not done.is_set(), itertools.cycle((first, first + clients)))
            return list(map(outcome, turns))

        with ThreadPoolExecutor(clients) as threads:
            streaming = [threads.submit(client, index) for index in range(clients)]
            try:
                for kind in kinds:
                    # A request that is in flight at three kills with no token between them is taken for their cause.
                    served.clear()
                    wait_for(lambda: len(served) == clients, interval=0.02)
                    time.sleep(rng.uniform(0, 0.2))
                    moment = {"update": "update", "release": "idle"}.get(kind) or rng.choice(MOMENTS[1:])
                    self._inject(kind, moment, rng.randrange(2), rng)
            finally:
                done.set()
        return Counter(ending for future in streaming for ending in future.result())

    def counters(self):
        return self.jobs.ask("/server_info")["counters"]

    def _inject(self, kind, moment, rank, rng):
        with ThreadPoolExecutor() as threads:
            if kind == "update":
                (self._folder / f"update-{rank}").touch()
                body = dict(model_path=str(self._updates / "wrong"))
                updating = threads.submit(self.jobs.status, "/update_weights_from_disk", body)
            if kind == "release":
                self.jobs.ask("/release_memory_occupation", dict(tags=rng.choice([None, ["weights"], ["kv_cache"]])))
            worker = self.faults.caught() if kind == "update" else self.faults.catch(moment, rank)
            start = time.monotonic()
            own = {"node": self._replace_node, "away": lambda: self._hide_weights(worker), "update": "kill"}
            own |= {"damage": lambda: (scribble(worker, rng), worker.kill()), "release": "kill"}
            self.faults.strike(own.get(kind, kind), worker)
            assert kind != "update" or updating.result() == 400
            if kind == "release":
                self.jobs.ask("/resume_memory_occupation", {})
        before = self.counters()["generated_tokens"]
        wait_for(lambda: self.counters()["generated_tokens"] > before, interval=0.02)
        self.pauses[kind].append(time.monotonic() - start)
        self.moments[moment] += 1

    def _replace_node(self):
        self.supervisors[1].kill()
        self.supervisors[1] = self.start_node(1, self.first_weights)

    def _hide_weights(self, worker):
        failures, away = self.jobs.log.count("Cannot read"), self._updates.rename(self._folder / "away")
        scribble(worker)  # or no file would be needed
        worker.kill()
        wait_for(lambda: self.jobs.log.count("Cannot read") > failures, lambda: self.jobs.log[-5000:])
        away.rename(self._updates)
