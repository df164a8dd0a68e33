"""What --enable-deterministic-inference costs: the steps of `moesaic bench engine`'s workloads, timed in both modes.

    python -m benchmarks.determinism v2-lite v3-rank

The scheduler's work is left out: it is the same in both, and runs beside the GPU's.
"""

import argparse
import gc
import json
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.step_profile import account, admit, make_plan, step_milliseconds
from moesaic.cli.bench.models import write_config
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from moesaic.worker.main import load_runner

# Prompts, their length, and whether they decode. A decode's context is that of the middle of its 264 steps.
STEPS = {
    "v2-lite": [(4, 4096, False), (256, 1024 + 132, True), (16, 1024 + 132, True), (1, 1024 + 132, True)],
    "v3-rank": [(4, 4096, False), (128, 4096 + 132, True), (16, 4096 + 132, True), (1, 4096 + 132, True)],
}


def load(model, layers, deterministic):
    with tempfile.TemporaryDirectory() as folder:
        path = write_config(model, Path(folder)) / "config.json"
        config = json.loads(path.read_text())
        if layers:
            path.write_text(json.dumps(config | dict(num_hidden_layers=layers)))
        sizes = dict(max_total_tokens=600_000, context_length=8192, enable_deterministic_inference=deterministic)
        job = prepare_job(Settings(model=folder, load_format="dummy", skip_tokenizer_init=True, **sizes))
    return load_runner(job, RankPlacement(), torch.distributed.HashStore())[0]


def begin(runner, prompts, length, decode):
    admit(runner, prompts, length)
    runner.state.prompt_lengths[:prompts] -= decode  # the token that a decode step runs is output


def measure(model, layers, deterministic, accounts):
    """Only the steps in question are compiled and captured, which is quicker than a server's warm-up."""
    runner, times = load(model, layers, deterministic), []
    with runner.decoder.kernels.compiling():
        for step in STEPS[model]:
            begin(runner, *step)
            runner.run(make_plan(runner, *step))
    for prompts, length, decode in STEPS[model]:
        begin(runner, prompts, length, decode)
        plan = make_plan(runner, prompts, length, decode)
        if decode:
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                runner.run(plan)
                runner.capture(plan)
            torch.cuda.synchronize()
        times.append(statistics.median(step_milliseconds(runner, plan, 50 if decode else 2) for _ in range(3)))
        if accounts:
            print(f"{model}, {deterministic=}, {prompts} x {length}, {decode=}: {times[-1]:.3f} ms")
            account(runner, plan)
    return times


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", choices=STEPS)
    parser.add_argument("--layers", type=int, help="cut the models to this many")
    parser.add_argument("--account", action="store_true", help="also show each step's kernels")
    args = parser.parse_args()
    for name in args.models:
        modes = []
        for mode in (False, True):
            with torch.inference_mode():
                modes.append(measure(name, args.layers, mode, args.account))
            gc.collect()
            torch.cuda.empty_cache()
        for (count, size, decodes), usual, exact in zip(STEPS[name], *modes, strict=True):
            step = f"{name} {'decode' if decodes else 'prefill'} {count} x {size}"
            cost = f"{1 - usual / exact:.1%} fewer tokens/s"
            print(f"{step}: {usual:.3f} ms, deterministic {exact:.3f} ms, {cost}", flush=True)
