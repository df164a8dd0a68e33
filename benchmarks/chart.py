"""Draws the table of docs/performance.md as docs/images/speed.svg."""

from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
LEFT, UNIT, PITCH = 235, 200, 22


def ratios(page):
    table = page[page.index("| model | workload |") :].partition("\n\n")[0]
    for line in table.splitlines()[2:]:
        model, workload, _, _, ratio, _ = (cell.strip(" *") for cell in line.strip("|").split("|"))
        if ratio:
            yield f"{model}, {workload}", float(ratio)


def draw(rows):
    width, height = LEFT + round(UNIT * max(ratio for _, ratio in rows)) + 60, PITCH * len(rows) + 66
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="13"><rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Tokens per second relative to vLLM 0.26, on one H200</text>',
    ]
    for index, (name, ratio) in enumerate(rows):
        top, colour = 36 + PITCH * index, "#5b9bd5" if ratio >= 1 else "#e08a3c"
        parts += [
            f'<text x="{LEFT - 8}" y="{top + 13}" text-anchor="end">{name}</text>',
            f'<rect x="{LEFT}" y="{top}" width="{UNIT * ratio:.0f}" height="16" fill="{colour}"/>',
            f'<text x="{LEFT + UNIT * max(ratio, 1) + 6:.0f}" y="{top + 13}">{ratio:.2f}</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} 30V{height - 26}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{LEFT + UNIT}" y="{height - 10}" text-anchor="middle">vLLM</text></svg>\n',
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    (DOCS / "images" / "speed.svg").write_text(draw(list(ratios((DOCS / "performance.md").read_text("utf-8")))))
