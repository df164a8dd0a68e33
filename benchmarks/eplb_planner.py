"""Balance, experts moved and CPU time of the planner, across a change of workload.

    python benchmarks/eplb_planner.py --prefill OLD NEW --decode OLD NEW [--peer EPLB/eplb.py]

Each of the four files holds DeepSeek-V3's expert loads. `--peer` runs deepseek-ai/EPLB beside ours.
"""

import argparse
import functools
import runpy
import statistics
import time
from collections import Counter

import torch

from moesaic.eplb.moves import layer_moves
from moesaic.eplb.placement import Cluster, Placement
from moesaic.eplb.planner import plan, replan
from moesaic.eplb.statistics import Statistics

SLOTS = 288
CASES = [
    ("prefill", Cluster(32, nodes=4, groups=8)),
    ("decode", Cluster(32, nodes=4)),
    ("decode", Cluster(72, nodes=9)),
    ("decode", Cluster(144, nodes=18)),
]


def timed(function, *arguments):
    seconds = []
    for _ in range(3):
        start = time.process_time()
        result = function(*arguments)
        seconds.append(time.process_time() - start)
    return result, statistics.median(seconds)


def peer_plan(rebalance_experts, loads, cluster, _=None):
    groups, nodes = (cluster.groups, cluster.nodes) if cluster.groups else (1, 1)
    table = rebalance_experts(torch.tensor(loads), SLOTS, groups, nodes, cluster.ranks)[0]
    return Placement(table.numpy(), loads.shape[1])


def busiest_link(old, new, cluster):
    """The most experts that one rank sends or receives in a step that moves two layers."""
    ends = Counter()
    for layer in range(len(old.table)):
        for move in layer_moves(old, new, layer, cluster):
            sender, receiver = (slot * cluster.ranks // SLOTS for slot in move)
            if sender != receiver:
                ends.update([(layer // 2, sender, "out"), (layer // 2, receiver, "in")])
    return max(ends.values(), default=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for workload in ("--prefill", "--decode"):
        parser.add_argument(workload, nargs=2, metavar=("OLD", "NEW"), required=True)
    parser.add_argument("--peer", help="eplb.py of deepseek-ai/EPLB")
    args = parser.parse_args()
    torch.set_num_threads(1)
    planners = {"Moesaic": (plan, replan)}
    if args.peer:
        peer = functools.partial(peer_plan, runpy.run_path(args.peer)["rebalance_experts"])
        planners["EPLB"] = (peer, peer)

    print("| ranks | planner | balance | CPU s | stale | re-planned | moved | between nodes | CPU s | busiest link |")
    print("|---" * 10 + "|")
    for workload, cluster in CASES:
        first, second = (Statistics.read(path).loads for path in getattr(args, workload))
        first, second, ranks = first[first.any(1)], second[first.any(1)], cluster.ranks
        for name, (from_scratch, from_old) in planners.items():
            old, cold_time = timed(from_scratch, first, cluster, SLOTS)
            new, warm_time = timed(from_old, second, cluster, old)
            print(
                f"| {ranks}, {workload} | {name} | {old.balance(first, ranks):.4f} | {cold_time:.2f} "
                f"| {old.balance(second, ranks):.3f} | {new.balance(second, ranks):.4f} "
                f"| {new.moved_from(old, ranks).mean():.1%} | {new.moved_from(old, cluster.nodes).mean():.1%} "
                f"| {warm_time:.2f} | {busiest_link(old, new, cluster)} |"
            )


if __name__ == "__main__":
    main()
