"""A simulation of two-batch overlap on one GPU: v3-rank, with each exchange replaced by a delay.

    python -m benchmarks.overlap_simulation

The arithmetic, the overlap schedules, the graphs and the host's waits are the engine's own. The delays are DeepEP's
published times for 32 ranks on H800s with 400 Gb/s InfiniBand, taken to be in proportion to the tokens. One exchange
travels at a time. All ranks are assumed to be equally loaded, and an exchange uses no memory bandwidth.
"""

import argparse
import statistics
from itertools import pairwise
from unittest import mock

import torch
import triton
import triton.language as tl
from msgspec.structs import replace
from triton.language.extra.cuda import globaltimer

from benchmarks import step_profile
from moesaic.kernels.operands import PartialSum
from moesaic.models.build_mlp import MlpBuilder
from moesaic.moe.deepep_limits import NORMAL_SMS
from moesaic.moe.dispatch import Dispatcher, Dispatchers, DispatchOutput
from moesaic.parallel.overlap import PREFILL_SCHEDULE
from moesaic.protocol.steps import unpack
from moesaic.worker.batches import BatchBuilder

# Nanoseconds a token, for dispatch and for combine. Low-latency mode takes 155 and 273 us for 128 tokens. Normal mode
# moves 58 and 57 GB/s, counting a token once for each of the 4 nodes that holds one of its 8 experts: 3.61 on average.
LOW_LATENCY = 155_000 / 128, 273_000 / 128
NORMAL = 3.61 * (7168 + 224) / 58, 3.61 * 2 * 7168 / 57
PREFILLS = "4x4096", "2x4096", "1x4096", "1x3072", "1x2048"


@triton.jit(do_not_specialize=["nanoseconds"])
def _book(link, delayed, arrival, nanoseconds):
    end = tl.maximum(globaltimer(), tl.load(link)) + nanoseconds * tl.load(delayed)
    tl.store(link, end)
    tl.store(arrival, end)


@triton.jit
def _wait(arrival):
    end = tl.load(arrival)
    while globaltimer() < end:
        pass


class Link(Dispatchers):
    """The exchanges of graph steps are low-latency mode's, and those of eager steps normal mode's."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.free_at, self.delayed = (torch.zeros(1, dtype=torch.int64, device="cuda") for _ in range(2))
        self.held_sms = 0  # multiprocessors that an exchange keeps busy

    def choose(self, most_tokens, *, fixed_shapes):
        return LowLatency(self) if fixed_shapes else Normal(self)

    def send(self, nanoseconds, sms=0):
        """Returns the function that makes the current stream wait for the arrival."""
        arrival = torch.empty_like(self.free_at)
        _book[(1,)](self.free_at, self.delayed, arrival, int(nanoseconds), num_warps=1)
        return lambda: _wait[(sms or 1,)](arrival, num_warps=32 if sms else 1)


class LowLatency(Dispatcher):
    name, nanoseconds = "simulated", LOW_LATENCY

    def __init__(self, link):
        self.link = link

    def exchange(self, nanoseconds, result, host_waits):
        wait = self.link.send(nanoseconds)
        return lambda: (wait(), result)[1]

    def dispatch(self, plain, rows, routing):
        out, back = (each * len(plain) for each in self.nanoseconds)
        dispatched = DispatchOutput(
            rows, routing, routing.topk_ids.numel(), lambda results: self.combine(back, results)
        )
        return self.exchange(out, dispatched, host_waits=True)

    def combine(self, nanoseconds, results):
        return self.exchange(nanoseconds, results, host_waits=False)


class Normal(LowLatency):
    schedule, nanoseconds = PREFILL_SCHEDULE, NORMAL

    def exchange(self, nanoseconds, result, host_waits):
        link, ready = self.link, torch.cuda.current_stream().record_event()

        def await_counts():
            if host_waits:
                ready.synchronize()

        if not link.held_sms:
            wait = link.send(nanoseconds)
            return lambda: (await_counts(), wait(), result)[2]

        def launch():
            await_counts()
            link.send(nanoseconds, link.held_sms)()
            return lambda: None

        finish = link.side.later(launch)
        return lambda: (finish(), result)[1]

    def combine(self, nanoseconds, results):
        return super().combine(nanoseconds, PartialSum(self.link.kernels.reduce(results)[None]))

    def drive(self, passes):
        with self.link.kernels.reserving_sms(self.link.held_sms if len(passes) > 1 else 0):
            return super().drive(passes)


def load(rows):
    """As on a rank of a real deployment, the shared expert runs apart from the routed ones."""
    with (
        mock.patch.object(MlpBuilder, "_may_fuse_shared", return_value=False),
        mock.patch.object(step_profile, "warm_up"),
    ):
        runner = step_profile.load("v3-rank", max_running_requests=rows, max_total_tokens=rows * 4224)
    link = Link(runner.decoder.kernels, runner.decoder.groups, runner.decoder.expert_slots, 0)  # it never makes slabs
    object.__setattr__(runner.batches, "dispatchers", link)
    return runner, link


def milliseconds(runner, plan, steps):
    runner.run(plan)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(steps + 1)]
    marks[0].record()
    for mark in marks[1:]:
        runner.run(plan)
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in pairwise(marks))


def report(runner, link, label, plans):
    tokens, decode = int(unpack(plans[0].header.group_tokens)[0]), plans[0].header.graph_bucket
    exchanges = len(runner.decoder.spec.moe_layers) * tokens * sum(LOW_LATENCY if decode else NORMAL) / 1e6
    times, steps = [], 20 if decode else 3
    for delayed in (0, 1):
        link.delayed.fill_(delayed)
        times += [milliseconds(runner, plan, steps) for plan in plans]
    free, free_split, off, on = times

    def show(label, on):
        figures = "".join(f"{time:10.2f}" for time in (exchanges, free, free_split, off, on))
        print(f"{label:38}{figures}{1 - (on - free) / exchanges:8.0%}{off / on - 1:+8.0%}", flush=True)

    show(label, on)
    if not decode:
        link.held_sms = NORMAL_SMS
        show(f"  with {NORMAL_SMS} multiprocessors held", milliseconds(runner, plans[1], steps))
        link.held_sms = 0


def main(args):
    sizes = [(False, *map(int, size.split("x"))) for size in args.prefill] + [(True, n, 4096) for n in args.decode]
    runner, link = load(max(prompts for _, prompts, _ in sizes))
    step_profile.admit(runner, max(prompts for _, prompts, _ in sizes), 4096)
    cases = []
    for decode, prompts, length in sizes:
        plan = step_profile.make_plan(runner, prompts, length, decode)
        label = f"decode {prompts} x {length}" if decode else f"prefill {prompts} x {length}"
        cases.append((label, [plan, replace(plan, header=replace(plan.header, split=True))]))
    plans = [plan for _, pair in cases for plan in pair]
    link.send(0)()
    with runner.decoder.kernels.compiling():
        for plan in plans:
            runner.run(plan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for plan in reversed(plans):
            if plan.header.graph_bucket:
                runner.run(plan)
                runner.capture(plan)
    torch.cuda.synchronize()
    print(f"Simulated on {torch.cuda.get_device_name()}. Milliseconds a step, with overlap off and on.")
    print(f"{'':38}{'exchanges':>10}{'with no delay':>20}{'with the delay':>20}{'hidden':>8}{'gain':>8}")
    for label, pair in cases:
        report(runner, link, label, pair)


def _read_every_token(self, header, runs, scored, *rest, build=BatchBuilder.build):
    """Or the last layer's experts would skip the prompts, which flatters a model of 16 layers."""
    return build(self, header, runs, range(len(runs.rows)), *rest)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prefill", nargs="*", default=PREFILLS, metavar="NxL")
    parser.add_argument("--decode", nargs="*", type=int, default=[32, 96, 128, 144, 192, 256], metavar="N")
    with torch.inference_mode(), mock.patch.object(BatchBuilder, "build", _read_every_token):
        main(parser.parse_args())
