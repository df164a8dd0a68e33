"""Injects seeded faults into a job on two network namespaces, while clients stream from a tiny model.

tests/launch/soak.py has the kinds. Run as root, from the checkout: python -m benchmarks.faults
"""

import argparse
import math
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

from tests.checkpoints import tiny_checkpoint
from tests.launch.jobs import Jobs, Nodes
from tests.launch.soak import KINDS, UNDISTURBED, Soak


def schedule(faults, minutes, rng):
    deadline = time.monotonic() + 60 * minutes
    for _ in range(faults):
        if time.monotonic() > deadline:
            return
        yield rng.choices(list(KINDS), list(KINDS.values()))[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop sooner, after this long")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    with tempfile.TemporaryDirectory() as folder, Nodes(f"moesaic-{os.getpid()}") as nodes, Jobs(Path(folder)) as jobs:
        soak = Soak(jobs, nodes, tiny_checkpoint("deepseek_v3", Path(folder, "model")), Path(folder))
        outcomes = soak.run(schedule(args.faults, args.minutes, rng), rng, clients=6, tokens=40)
        for kind, seconds in soak.pauses.items():
            median = statistics.median(seconds)
            print(f"{kind:8}{len(seconds):4} times; pause: median {median:.1f} s, longest {max(seconds):.1f} s")
        print(f"{soak.moments.total()} faults, by moment: {dict(soak.moments)}.")
        print(f"Rebalances: {soak.counters()['eplb_rebalances']}.")
    for outcome, count in outcomes.most_common():
        print(f"{count} of {outcomes.total()} streams {outcome}")
    return 0 if list(outcomes) == [UNDISTURBED] else 1


if __name__ == "__main__":
    raise SystemExit(main())
