"""What balancing costs a step on one GPU: counting tokens, looking up replicas, and the pause of a rebalance.

    python -m benchmarks.eplb_cost v3-rank

One rank makes every copy that a move needs but the one between ranks, so a cluster's pause is longer by that transfer.
"""

import argparse
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from benchmarks.step_profile import admit, make_plan
from moesaic.cli.bench.models import BUILT_IN, standard_workloads, write_config
from moesaic.config.job import RankPlacement
from moesaic.config.settings import Settings
from moesaic.eplb.placement import Cluster
from moesaic.eplb.replicas import replica_turns
from moesaic.kernels.gpu.timing import Stopwatch
from moesaic.kernels.operands import Replicas, RouterRule
from moesaic.launch.prepare import prepare_job
from moesaic.moe.moving import expert_tensors
from moesaic.protocol.commands import MoveExperts
from moesaic.protocol.steps import STEPS_IN_FLIGHT
from moesaic.worker.graphs import Graphs
from moesaic.worker.main import load_runner
from tests.checkpoints import edit_config

PREFILL_TOKENS = 16384


def load(model, layers):
    with tempfile.TemporaryDirectory() as folder:
        write_config(model, Path(folder))
        if layers:
            edit_config(folder, num_hidden_layers=layers)
        sizes = dict(max_total_tokens=550_000, context_length=8192)
        settings = Settings(model=folder, load_format="dummy", skip_tokenizer_init=True, enable_eplb=True, **sizes)
        runner, _ = load_runner(prepare_job(settings), RankPlacement(), None)
    runner.experts.prepare(moves=True)
    return runner


def step_milliseconds(runner, plan, commands):
    """From the end of one step to the end of the next, with as many in flight as a server has."""
    ends = []
    for command in [None, *commands]:
        if len(ends) >= STEPS_IN_FLIGHT:
            ends[-STEPS_IN_FLIGHT].synchronize()
        if command:
            runner.experts.move(command)
        runner.run(plan)
        ends.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
    torch.cuda.synchronize()
    return [before.elapsed_time(after) for before, after in pairwise(ends)]


def compare_routing(runner, plan):
    """Steps with the routing kernel in each of its forms, taking turns so that drift falls on all alike."""
    kernels, graphs = runner.decoder.kernels, {}
    route, forms = kernels.route, {"bare": 5, "counting": 6, "counting, with a table": 7}  # by their arguments
    times = {form: [] for form in forms}
    with kernels.compiling():
        for arguments in forms.values():
            kernels.route = lambda *given, arguments=arguments: route(*given[:arguments])
            runner._graphs = runner.sampler._graphs = Graphs(runner.tracer)
            runner.run(plan)
    for _ in range(7 if plan.header.graph_bucket else 3):
        for form, arguments in forms.items():
            kernels.route = lambda *given, arguments=arguments: route(*given[:arguments])
            runner._graphs = runner.sampler._graphs = graphs.setdefault(form, Graphs(runner.tracer))
            if plan.header.graph_bucket and not runner._graphs:
                runner.run(plan)
                runner.capture(plan)
            times[form] += step_milliseconds(runner, plan, [None] * (8 if plan.header.graph_bucket else 1))
    kernels.route = route
    bare, *others = map(statistics.median, times.values())
    print(
        f"  {bare:.3f} ms a step;",
        "; ".join(f"{f} {t / bare - 1:+.2%}" for f, t in zip([*forms][1:], others, strict=True)),
    )


def rebalance(runner, plan, moved):
    """Moves `moved` experts in every layer, as the scheduler would send them."""
    layers, chunk = list(runner.decoder.spec.moe_layers), runner.job.settings.eplb_rebalance_layers_per_chunk
    table, commands = runner.experts.placement.table.copy(), []
    table[:, :moved] = np.roll(table[:, :moved], 1, 1)
    for first in range(0, len(layers), chunk):
        commands += [MoveExperts(some := layers[first : first + chunk], table[some].tolist()), None, None]
    usual = statistics.median(step_milliseconds(runner, plan, [None] * 10))
    pause = max(step_milliseconds(runner, plan, commands)) - usual
    size = sum(each.shape[1] for each in expert_tensors(runner.decoder.layers[-1].mlp)) * moved * chunk
    print(f"  {moved:2} moves a layer, {size / 1e6:4.0f} MB a step: pause {pause:.2f} ms, {pause / usual:.2f} steps")


def route_alone(kernels):
    """The built-in models have fewer experts than DeepSeek-V3, so its router is timed by itself."""
    rule, watch, device = RouterRule(8, True, 8, 4, True, 2.5, 0), Stopwatch(), kernels.device
    turns = replica_turns(np.arange(288) % 256, Cluster(32, 4), 0)
    replicas = Replicas(*(torch.tensor(each, dtype=torch.int32, device=device) for each in (*turns, [1])))
    bias, expert_load = torch.zeros(256, device=device), torch.zeros(256, dtype=torch.int64, device=device)
    for tokens in (1, 128, PREFILL_TOKENS):
        given = torch.randn(1, tokens, 256, device=device), bias, rule, bias.new_ones(tokens).int(), None
        times = [
            watch.microseconds([lambda all=(*given, *more): kernels.route(*all)] * 20)
            for more in ((), (expert_load,), (expert_load, replicas))
        ]
        print(
            "routing {} tokens to 256 experts: {:.2f} us; counting {:.2f}; with a table {:.2f}".format(tokens, *times)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=BUILT_IN)
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    args = parser.parse_args()
    runner = load(args.model, args.layers)
    print(f"{args.model}, {len(runner.decoder.spec.layers)} layers, on {torch.cuda.get_device_name()}")
    prefill, one, _, many = standard_workloads(args.model)
    for decode, prompts, length in (one, many, prefill._replace(prompts=PREFILL_TOKENS // prefill.length)):
        print(f"{'decode' if decode else 'prefill'} {prompts} x {length}", flush=True)
        admit(runner, prompts, length)
        plan = make_plan(runner, prompts, length, decode)
        compare_routing(runner, plan)
        for moved in (2, 4, 16) if decode else ():
            rebalance(runner, plan, moved)
    route_alone(runner.decoder.kernels)


if __name__ == "__main__":
    with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
        main()
