"""The report, as one self-contained HTML page and as text."""

import json
from importlib.resources import files
from typing import Any


def render_page(report: dict[str, Any]) -> str:
    page = files("moesaic.profiling").joinpath("report.html").read_text(encoding="utf-8")
    return page.replace("__DATA__", json.dumps(report, separators=(",", ":")).replace("<", "\\u003c"))


def render_text(report: dict[str, Any]) -> str:
    lines = [f"{report['steps']} steps on {len(report['ranks'])} rank(s), {report['graph_steps']} of them in graphs."]
    if report["collectives"]:
        lines.append(f"{'':44}{'calls':>8}{'MB':>13}{'ms':>10}{'exposed':>10}{'waiting':>10}{'GB/s':>10}")
        for row in report["collectives"]:
            name, rate = row["name"] + " (graph)" * row["in_graph"], row["bandwidth_gb_s"]
            times = "".join(f"{row[column]:10.2f}" for column in ("time_ms", "exposed_ms", "waiting_ms"))
            speed = "" if rate is None else f"{rate:10.3g}"
            lines.append(f"{name:44}{row['calls']:8.0f}{row['bytes'] / 1e6:13.2f}{times}{speed}")
        if (slow := report["straggler"]) is None:
            lines.append("No one rank keeps the others waiting.")
        else:
            rank = report["ranks"][slow]
            lines.append(f"The others wait for rank {slow} on {rank['host']}: {rank['caused_waiting_ms']:.1f} ms each.")
    return "\n".join([*lines, *report["notes"]])
