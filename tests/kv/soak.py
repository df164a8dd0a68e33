"""Seeded faults against a prefill job and a decode job on two nodes, while clients keep prompts in transfer."""

import contextlib
import itertools
import random
import threading
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.kv.jobs import Server, decode_job, generate_body, prefill_job, wait_until_paired
from tests.launch.jobs import wait_for
from tests.models.agreement import random_tokens

TIMEOUT = 2  # --remote-prefill-timeout, which then also ends a lease
RIGHT = "had a single job's tokens and log-probabilities"
KINDS = (
    *("kill a prefill worker", "kill the prefill job", "freeze a prefill worker", "freeze the prefill job"),
    *("kill a decode worker", "freeze a decode worker", "freeze the decode job", "cut the link", "abort"),
)


def scores(completion):
    return [each.logprob for each in completion.logprobs]


class Soak:
    def __init__(self, folder, nodes, model):
        self._folder, self._nodes, self._model, self._stack = folder, nodes, model, contextlib.ExitStack()
        self.in_transfer = 0  # the faults that came while the prefill job held pages for the decode job

    def __enter__(self):
        folder, nodes, model, lasting = self._folder, self._nodes, self._model, ["--max-restarts", 10**6]
        near, far = (dict(host=nodes.ADDRESSES[node], on=nodes.on(node)) for node in range(2))
        enter, flags = self._stack.enter_context, ["--remote-prefill-timeout", TIMEOUT, "--enable-hierarchical-cache"]
        self.prefill = enter(prefill_job(folder, model, "--tp-size", 2, *lasting, **far))
        self.decode = enter(decode_job(folder, model, [self.prefill], *flags, *lasting, **near))
        self._single = enter(Server(folder, model, **near))
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def run(self, kinds, rng, clients):
        """Counts the requests by how they ended."""
        decode, done, served = self.decode, threading.Event(), set()
        wait_until_paired(decode, self.prefill)
        self._single.wait_until_ready()
        prompts = [random_tokens(rng.randint(100, 400), seed) for seed in range(3 * clients)]
        expected = [self._single.complete(prompt) for prompt in prompts]

        def client(number):
            own, endings = random.Random(number), []
            while not done.is_set():
                # A new salt makes a prompt travel whole. One of the few old ones may find pages that a fault left.
                index, salt = own.randrange(len(prompts)), uuid.uuid4().hex if own.random() < 0.7 else ""
                got, wanted = decode.complete(prompts[index], cache_salt=salt), expected[index]
                close = all(abs(a - b) < 1e-3 for a, b in zip(scores(got), scores(wanted), strict=False))
                endings.append(RIGHT if close and got.token_ids == wanted.token_ids else "had other results")
                served.add(number)
            return endings

        with ThreadPoolExecutor(clients) as threads:
            running = [threads.submit(client, number) for number in range(clients)]
            try:
                for kind in kinds:
                    self._wait_for_service(running, served)
                    time.sleep(rng.uniform(0, 0.1))
                    self.in_transfer += self.prefill.metric("kv_export_held_tokens") > 0
                    self._inject(kind, rng)
                self._wait_for_service(running, served)
            finally:
                done.set()
        for job in (decode, self.prefill):
            job.wait_until_idle()
        assert self.prefill.metric("kv_export_held_tokens") == 0
        time.sleep(1.5)  # an idle scheduler checks that each page is free or cached, and ends the job if not
        assert decode.status("/ready") == self.prefill.status("/ready") == 200
        return Counter(itertools.chain.from_iterable(future.result() for future in running))

    def _wait_for_service(self, running, served):
        """Until every client has had an answer, and the prefill job is in use again."""
        served.clear()
        wait_for(lambda: len(served) == len(running) or any(each.done() and each.result() for each in running))
        before = self.decode.metric("remote_prefill_tokens")
        wait_for(lambda: self.decode.metric("remote_prefill_tokens") > before, lambda: self.decode.log[-3000:])

    def _inject(self, kind, rng):
        job, seconds = self.prefill if "prefill" in kind else self.decode, rng.choice([0.3, 1, 1.5]) * TIMEOUT
        if kind == "abort":
            self._abort(rng)
        elif kind == "cut the link":
            self._nodes.set_link("down")
            time.sleep(seconds)
            self._nodes.set_link("up")
        else:
            restarts, ranks = job.metric("worker_restarts"), 2 if job is self.prefill else 1
            victims = job.processes() if kind.endswith("job") else [job.worker(rng.randrange(ranks))]
            self._signal(victims, "kill" if kind.startswith("kill") else "suspend")
            if kind.startswith("freeze"):
                time.sleep(seconds)
                self._signal(victims, "resume")
            elif kind.endswith("job"):
                job.wait_for_exit()
                job.launch()
                job.wait_until_ready()
            else:
                wait_for(lambda: job.metric("worker_restarts") > restarts and job.status("/ready") == 200)

    def _signal(self, processes, action):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                getattr(process, action)()

    def _abort(self, rng):
        names = [uuid.uuid4().hex for _ in range(4)]
        bodies = [generate_body(random_tokens(400, name), tokens=50) | dict(rid=name) for name in names]
        with ThreadPoolExecutor() as threads:
            replies = [threads.submit(self.decode.ask, "/generate", body) for body in bodies]
            for name, reply in zip(names, replies, strict=True):
                time.sleep(rng.uniform(0, 0.1))
                while not (reply.done() or self.decode.ask("/abort_request", dict(rid=name))["aborted"]):
                    time.sleep(0.01)
                reply.result()
