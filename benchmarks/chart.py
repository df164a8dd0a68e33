"""Draw docs/performance.md's chart from `moesaic bench engine --json FILE`.

python benchmarks/chart.py FILE docs/images/speed.svg
"""

import json
import sys
from pathlib import Path

# vLLM 0.26's tokens a second on one H200, in the order of the standard workloads; see docs/performance.md.
VLLM = {"v2-lite": (82_358, 290, 1_848, 18_021), "v3-rank": (37_624, 209, 2_446, 9_702)}
LEFT, UNIT, PITCH = 215, 250, 30


def draw(reports):
    rows = [
        (f"{report['model']}, {result['workload']}", result["tokens_per_second"] / theirs)
        for report in reports
        for result, theirs in zip(report["results"], VLLM[report["model"]], strict=True)
    ]
    width, height = LEFT + round(UNIT * max(ratio for _, ratio in rows)) + 60, PITCH * len(rows) + 62
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="13"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Tokens a second relative to vLLM 0.26, on one H200</text>',
    ]
    for index, (name, ratio) in enumerate(rows):
        top = 36 + PITCH * index
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 15}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{UNIT * ratio:.0f}" height="20" fill="#5b9bd5"/>',
            f'<text x="{LEFT + UNIT * ratio + 6:.0f}" y="{top + 15}">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} 30V{height - 26}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{LEFT + UNIT}" y="{height - 10}" text-anchor="middle">vLLM</text></svg>\n',
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(draw(json.loads(Path(sys.argv[1]).read_text())))
