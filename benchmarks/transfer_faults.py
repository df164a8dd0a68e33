"""Injects seeded faults into a prefill job and a decode job on two network namespaces, with a tiny model.

tests/kv/soak.py has the kinds. Run as root, from the checkout: python -m benchmarks.transfer_faults
"""

import argparse
import os
import random
import tempfile
from collections import Counter
from pathlib import Path

from tests.checkpoints import tiny_checkpoint
from tests.kv.soak import KINDS, RIGHT, Soak
from tests.launch.jobs import Nodes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    rng = random.Random(args.seed)
    kinds = rng.choices(KINDS, k=args.faults)
    with (
        tempfile.TemporaryDirectory() as folder,
        Nodes(f"moesaic-{os.getpid()}") as nodes,
        Soak(folder, nodes, tiny_checkpoint("deepseek_v3", Path(folder, "model"))) as soak,
    ):
        outcomes = soak.run(kinds, rng, clients=6)
        print(f"Faults: {dict(Counter(kinds))}. {soak.in_transfer} came during a hand-over. No page is left held.")
        for name in ("remote_prefill_tokens", "remote_prefill_fallbacks", "host_cache_hit_tokens"):
            print(f"{name}: {soak.decode.metric(name):,.0f}")
    for outcome, count in outcomes.most_common():
        print(f"{count} of {outcomes.total()} requests {outcome}")
    return 0 if list(outcomes) == [RIGHT] else 1


if __name__ == "__main__":
    raise SystemExit(main())
