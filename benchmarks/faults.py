"""Kills and freezes workers and cuts the link between two network namespaces, while clients stream from a tiny model.

The experts are rebalanced all the time, and each fault comes in a prefill, a decode, a rebalance or a recovery.

Run as root, from the checkout: python -m benchmarks.faults
"""

import argparse
import itertools
import os
import random
import statistics
import tempfile
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.checkpoints import tiny_checkpoint
from tests.launch.faults import FAULTY_SERVE, MOMENTS, RESTLESS, Faults
from tests.launch.jobs import SMALL, Jobs, Nodes, wait_for

WATCHDOG_SECONDS = 2
CLIENTS = 6


def soak(jobs, striker, faults, rng):
    prompts = [[rng.randrange(256) for _ in range(rng.randint(1, 200))] for _ in range(2 * CLIENTS)]
    undisturbed = [jobs.stream(prompt, 40).read() for prompt in prompts]
    done = threading.Event()

    def client(first):
        outcomes = []
        for index in itertools.cycle((first, first + CLIENTS)):
            if done.is_set():
                return outcomes
            outcomes.append(jobs.stream(prompts[index], 40).read() == undisturbed[index])

    def counters():
        return jobs.ask("/server_info")["counters"]

    pauses, moments = defaultdict(list), Counter()
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client, index) for index in range(CLIENTS)]
        try:
            for _ in range(faults):
                time.sleep(rng.uniform(0.3, 1.5))
                fault, moment = rng.choices(["kill", "freeze", "cut"], [2, 1, 1])[0], rng.choice(MOMENTS[1:])
                worker, start = striker.catch(moment, rng.randrange(2)), time.monotonic()
                striker.strike(fault, worker)
                before = counters()["generated_tokens"]
                wait_for(lambda before=before: counters()["generated_tokens"] > before)
                pauses[fault].append(time.monotonic() - start)
                moments[moment] += 1
        finally:
            done.set()
    for fault, seconds in pauses.items():
        median = statistics.median(seconds)
        print(f"{fault:14}{len(seconds):3} times; pause: median {median:.1f} s, longest {max(seconds):.1f} s")
    print(f"By moment: {dict(moments)}. Rebalances: {counters()['eplb_rebalances']}.")
    outcomes = [outcome for future in clients for outcome in future.result()]
    print(f"{sum(outcomes)} of {len(outcomes)} streams had the tokens of an undisturbed run")
    return all(outcomes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Nodes(f"moesaic-{os.getpid()}") as nodes, Jobs(Path(folder)) as jobs:
        model = tiny_checkpoint("deepseek_v3", Path(folder, "model"))
        layout = ["--tp-size", 2, "--attn-dp-size", 2, "--ep-size", 2, "--chunked-prefill-size", 128, *SMALL]
        limits = ["--watchdog-timeout", WATCHDOG_SECONDS, "--max-restarts", 10 * args.faults]
        for node in range(2):
            meeting = ["--nnodes", 2, "--node-rank", node, "--dist-init-addr", f"{nodes.ADDRESSES[0]}:5000"]
            command = [*nodes.on(node), *FAULTY_SERVE, model, *layout, *RESTLESS, *limits, *meeting]
            jobs.start(*command, MOESAIC_JOB_SECRET="soak", TRAPS=folder)
        jobs.wait_until_ready()
        return 0 if soak(jobs, Faults(jobs, Path(folder), nodes), args.faults, random.Random(args.seed)) else 1


if __name__ == "__main__":
    raise SystemExit(main())
