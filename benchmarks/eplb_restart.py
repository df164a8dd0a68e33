"""Record, dump, plan and restart: does a placement made from some text balance other text of the same kind?

    python -m benchmarks.eplb_restart OUTPUT_FOLDER

The text is Python's own standard library. The files are dealt in turn to the plan and to the test.
"""

import argparse
import subprocess
import sysconfig
from pathlib import Path

from moesaic.eplb.placement import Placement
from moesaic.eplb.statistics import Statistics
from tests.launch.jobs import PYTHON, SERVE, Jobs

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGES = 16
CHARACTERS = 700


def passages():
    texts = [path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    middles = [text[len(text) // 2 :][:CHARACTERS] for text in texts if len(text) > 20_000][: 2 * PASSAGES]
    return middles[::2], middles[1::2]


def record(job, texts):
    """Returns the dump's path, and the completions."""
    job.ask("/start_expert_distribution_record")
    answer = job.ask("/v1/completions", dict(prompt=texts, max_tokens=16, temperature=0, ignore_eos=True))
    job.ask("/stop_expert_distribution_record")
    print(answer["usage"], flush=True)
    return job.ask("/dump_expert_distribution_record")["path"], [choice["text"] for choice in answer["choices"]]


def serve(job, args, *flags):
    layout = ["--tp-size", args.ranks, "--attn-dp-size", args.ranks, "--ep-size", args.ranks]
    sizes = ["--max-total-tokens", 4096, "--chunked-prefill-size", 256 * args.ranks, "--port", 0]
    job.start(*SERVE, MODEL, *layout, *sizes, "--expert-distribution-dir", args.folder, *flags)
    job.wait_until_ready()


def describe(label, dump, placement=None):
    statistics = Statistics.read(dump)
    placement, loads = placement or statistics.placement, statistics.loads
    worst = placement.layer_balance(loads, statistics.ranks).min()
    print(f"{label:44}balance {placement.balance(loads, statistics.ranks):.3f}, worst layer {worst:.3f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--redundant", type=int, default=4)
    args = parser.parse_args()
    planned_on, other = passages()
    for name in ("before", "after"):
        (args.folder / name).mkdir(parents=True)
    with Jobs(args.folder / "before") as job:
        serve(job, args)
        loads, _ = record(job, planned_on)
        before, answers = record(job, other)
    describe("in order, on the plan's text", loads)
    describe("in order, on other text", before)
    for redundant in (0, args.redundant):
        plan = args.folder / f"plan-{redundant}.json"
        command = [PYTHON, "-m", "moesaic", "eplb", "plan", loads, "--redundant", str(redundant), "-o", plan]
        subprocess.run(command, check=True, capture_output=True)
        placement = Placement.read(plan, *Statistics.read(loads).loads.shape)
        describe(f"{redundant} redundant, on the plan's text", loads, placement)
        describe(f"{redundant} redundant, on other text (predicted)", before, placement)
    with Jobs(args.folder / "after") as job:
        serve(job, args, "--ep-num-redundant-experts", args.redundant, "--init-expert-location", plan)
        after, new_answers = record(job, other)
        with job.open("/expert_report") as page:
            (args.folder / "live.html").write_bytes(page.read())
    describe("restarted with that plan, on other text", after)
    print(
        sum(old == new for old, new in zip(answers, new_answers, strict=True)), "of", PASSAGES, "answers are the same"
    )


if __name__ == "__main__":
    main()
