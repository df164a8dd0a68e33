"""`moesaic profile report`: what the collectives of a recorded profile cost."""

import argparse
import json
from pathlib import Path

from moesaic.config.errors import ConfigError
from moesaic.eplb.files import write_atomically
from moesaic.profiling.analysis import analyse
from moesaic.profiling.folder import find_profile, read_profile
from moesaic.profiling.report import render_page, render_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", required=True)
    report = actions.add_parser("report", help="write an HTML page, and its figures as JSON beside it")
    report.add_argument("traces", type=Path, metavar="TRACE_DIR", help="a profile, or --profile-dir for its latest")
    report.add_argument("-o", "--output", type=Path, default="report.html", help="the page (default: %(default)s)")


def run(args: argparse.Namespace) -> int:
    page: Path = args.output
    if page.suffix.lower() not in (".html", ".htm") or page.stem.endswith(".collectives"):
        raise ConfigError(f"--output {page} must be a name such as report.html. The JSON is written beside it.")
    folder, figures = find_profile(args.traces), page.with_suffix(".json")
    report = analyse(read_profile(folder))
    write_atomically(page, render_page(report).encode())
    write_atomically(figures, json.dumps(report).encode())
    print(f"{folder}: {render_text(report)}\nWrote {page} and {figures}")
    return 0
