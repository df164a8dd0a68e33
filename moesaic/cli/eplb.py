"""`moesaic eplb`: plan a placement of experts from recorded loads, or draw those loads."""

import argparse
import math
from pathlib import Path

from moesaic.config.errors import ConfigError
from moesaic.eplb.files import write_atomically
from moesaic.eplb.placement import Cluster, Placement
from moesaic.eplb.planner import MIN_GAIN, plan, replan
from moesaic.eplb.report import render_report
from moesaic.eplb.statistics import Statistics

USUAL_RANKS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    planning = actions.add_parser("plan", help="write a placement that balances the loads")
    report = actions.add_parser("report", help="write an HTML page that shows the loads and their balance")
    for action in (planning, report):
        action.add_argument(
            "loads", metavar="LOADS", help="a dump of expert loads, Moesaic's or SGLang's (.pt or .json)"
        )
        action.add_argument("--ranks", type=int, help="expert-parallel ranks (default: the dump's, if it says)")
        action.add_argument("--nodes", type=int, default=1, help="the number of nodes that hold those ranks")
        action.add_argument("--groups", type=int, help="keep each of the model's routing groups (n_group) on one node")
        action.add_argument("--redundant", type=int, help="redundant experts per layer")
        action.add_argument("--from", dest="old", metavar="OLD.json", help="the placement in use now")
        action.add_argument("-o", "--output", required=True, help="the file to write")
    planning.add_argument(
        "--min-gain",
        type=float,
        default=MIN_GAIN,
        help="with --from: the percent of balance to gain per percent of slots moved (default: %(default)s)",
    )
    report.add_argument("--placement", metavar="P.json", help="the placement to show as 'after' (default: a new plan)")


def run(args: argparse.Namespace) -> int:
    if Path(args.output).resolve() == Path(args.loads).resolve():
        raise ConfigError(f"Writing to {args.output} would destroy the loads. Choose another name for --output.")
    statistics = Statistics.read(args.loads)
    (_plan if args.action == "plan" else _report)(args, statistics)
    print(f"Wrote {args.output}")
    return 0


def _slots(args: argparse.Namespace, experts: int, given: Placement | None, otherwise: int) -> int:
    if args.redundant is None:
        return given.slots if given else otherwise
    if given and given.slots != experts + args.redundant:
        raise ConfigError(f"The placement has {given.slots - experts} redundant experts, not {args.redundant}.")
    return experts + args.redundant


def _baseline(statistics: Statistics, ranks: int, old: Placement | None) -> tuple[Placement, str]:
    """The placement that a new one is judged against, and what to call it."""
    if old:
        return old, "before"
    if statistics.placement and ranks == statistics.ranks:
        return statistics.placement, "as recorded"
    layers, experts = statistics.loads.shape
    return Placement.in_order(layers, experts, experts + -experts % max(ranks, 1)), "in order"


def _plan(args: argparse.Namespace, statistics: Statistics) -> None:
    loads, ranks = statistics.loads, statistics.ranks if args.ranks is None else args.ranks
    if ranks is None:
        raise ConfigError(f"{args.loads} does not say how many ranks there are. Give --ranks.")
    if not 0 <= args.min_gain <= 100:
        raise ConfigError(f"--min-gain must be from 0 to 100, not {args.min_gain}.")
    cluster, (layers, experts) = Cluster(ranks, args.nodes, args.groups), loads.shape
    old = Placement.read(args.old, layers, experts) if args.old else None
    slots = _slots(args, experts, old, otherwise=experts)
    new = replan(loads, cluster, old, args.min_gain) if old else plan(loads, cluster, slots)
    new.write(args.output)
    active, (before, origin) = loads.any(1), _baseline(statistics, ranks, old)
    print(f"{active.sum()} layers with load, {experts} experts in {slots} slots on {ranks} ranks")
    print(f"Balance: {before.balance(loads, ranks):.3f} {origin}, ", end="")
    print(f"{new.balance(loads, ranks):.3f} as planned")
    if old:
        moved, far = (new.moved_from(old, parts)[active].mean() for parts in (ranks, cluster.nodes))
        print(f"Moved: {moved:.1%} of the slots" + (f", {far:.1%} between nodes" if cluster.nodes > 1 else ""))


def _report(args: argparse.Namespace, statistics: Statistics) -> None:
    loads, ranks = statistics.loads, statistics.ranks if args.ranks is None else args.ranks
    layers, experts = loads.shape
    old, after = (Placement.read(path, layers, experts) if path else None for path in (args.old, args.placement))
    notes = [f"Loads: {Path(args.loads).name}."]
    if ranks is None:
        ranks = math.gcd(USUAL_RANKS, _slots(args, experts, after or old, otherwise=experts))
        notes.append(f"The dump does not say how many ranks there are, so {ranks} are assumed: give --ranks.")
        print(notes[-1])
    cluster = Cluster(ranks, args.nodes, args.groups)
    before, origin = _baseline(statistics, ranks, old)
    slots = _slots(args, experts, after, otherwise=before.slots)
    for count in (before.slots, slots):
        cluster.check(experts, count)
    notes.append(f"Before: {Path(args.old).name if old else 'experts ' + origin}.")
    notes.append(f"After: {Path(args.placement).name if after else 'a new plan'}.")
    page = render_report(loads, cluster, before, after or plan(loads, cluster, slots), " ".join(notes))
    write_atomically(args.output, page.encode())
