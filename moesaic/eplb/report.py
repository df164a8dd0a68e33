"""One self-contained HTML page that shows a load, and what a placement does with it."""

import json
from importlib.resources import files
from typing import Any

import numpy as np

from moesaic.eplb.placement import Cluster, Placement
from moesaic.eplb.planner import plan


def render_report(loads: np.ndarray, cluster: Cluster, before: Placement, after: Placement, caption: str) -> str:
    active, experts = loads.any(1), loads.shape[1]

    def describe(placement: Placement) -> dict[str, Any]:
        return {
            "redundant": placement.slots - experts,
            "overall": placement.balance(loads, cluster.ranks),
            "balance": placement.layer_balance(loads, cluster.ranks).round(4).tolist(),
            "rankLoads": placement.rank_loads(loads, cluster.ranks)[active].round(2).tolist(),
            "replicas": placement.replicas()[active].tolist(),
        }

    fewest = experts + -experts % cluster.ranks
    choices = sorted({after.slots} | {fewest + extra * cluster.ranks for extra in (0, 1, 2, 4)})
    data = {
        "caption": caption,
        "ranks": cluster.ranks,
        "layers": np.flatnonzero(active).tolist(),
        "loads": loads[active].round(2).tolist(),
        "before": describe(before),
        "after": describe(after),
        "choices": [
            {"slots": slots, "balance": plan(loads[active], cluster, slots).balance(loads[active], cluster.ranks)}
            for slots in choices
        ],
    }
    page = files("moesaic.eplb").joinpath("report.html").read_text(encoding="utf-8")
    return page.replace("__DATA__", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"))
