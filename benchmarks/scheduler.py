"""The scheduler with stand-in workers. No model runs.

python benchmarks/scheduler.py step       # the time of a steady decode step, with and without sockets
python benchmarks/scheduler.py routing    # a simulated multi-turn workload, beside round-robin routing
"""

import argparse
import contextlib
import gc
import heapq
import itertools
import multiprocessing
import statistics
import tempfile
import time
from collections import deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import msgspec
import numpy as np
import psutil

from moesaic.cli.bench.models import write_config
from moesaic.config.job import Job
from moesaic.config.layout import Layout
from moesaic.config.settings import Settings
from moesaic.models.families import read_model_spec
from moesaic.protocol.control import ToDirector, worker_name
from moesaic.protocol.requests import FromScheduler, Outputs, Request, Submit
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import Capacity, FromWorker, StepResult, ToWorker, WorkerReady, pack, unpack
from moesaic.protocol.transport import Hub, Link
from moesaic.scheduler.scheduler import Scheduler
from moesaic.scheduler.service import Service

VOCABULARY = 129_280


def make_job(groups):
    with tempfile.TemporaryDirectory() as folder:
        model = read_model_spec(write_config("v3-rank", Path(folder)))
    return Job(settings=Settings(model="stand-in"), model=model, layout=Layout(groups, groups), model_dir="")


class StandIn:
    def __init__(self, dp_rank, rows):
        self.dp_rank, self.lengths = dp_rank, np.zeros(rows, np.int32)
        self.rng = np.random.default_rng(dp_rank)

    def run(self, plan):
        group = plan.group
        for admission in group.admitted:
            self.lengths[admission.row] = len(unpack(admission.token_ids))
        samples = unpack(group.starts) + unpack(group.counts) >= self.lengths[unpack(group.rows)]
        tokens = self.rng.integers(2, VOCABULARY, samples.sum())
        return StepResult(
            step=plan.header.step, dp_rank=self.dp_rank, token_counts=pack(samples), token_ids=pack(tokens)
        )


def decode_workload(args):
    """Prompts of many lengths, so that some requests reach the end of a page in every step."""
    rng = np.random.default_rng(0)
    capacity = Capacity(
        page_size=64, pages=args.requests * 32, rows=2 * args.requests, step_tokens=1 << 20, context_length=2048
    )
    sampling = SamplingParams(max_tokens=args.steps + 50)
    requests = [
        Request(
            id=n,
            token_ids=pack(rng.integers(2, VOCABULARY, rng.integers(64, 128))),
            sampling=sampling,
            dp_rank=n % args.groups,
        )
        for n in range(args.groups * args.requests)
    ]
    return capacity, requests


def time_planning(args):
    """Decode the results, commit them, plan, and encode the plans and the outputs."""
    capacity, requests = decode_workload(args)
    scheduler, workers = Scheduler(make_job(args.groups)), [StandIn(g, capacity.rows) for g in range(args.groups)]
    scheduler.start(capacity)
    scheduler.submit(0, requests)
    encode, decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(FromWorker).decode
    in_flight, seconds = deque([scheduler.plan(), scheduler.plan()]), []
    gc.disable()  # as the scheduler's process does
    for _ in range(args.steps):
        results = [encode(worker.run(plan)) for worker, plan in zip(workers, in_flight.popleft(), strict=True)]
        start = time.thread_time()
        for result in results:
            scheduler.report(decode(result))
        in_flight.append(scheduler.plan())
        for message in (*in_flight[-1], *scheduler.take_outputs().values()):
            encode(message)
        seconds.append(time.thread_time() - start)
    return [1000 * second for second in seconds[10:]]


def time_process(args):
    """The processor time of the scheduler's own process, over real sockets: its loop, and ZeroMQ's threads."""
    capacity, requests = decode_workload(args)
    with tempfile.TemporaryDirectory() as folder:
        fronts, workers, director = (f"ipc://{folder}/{name}" for name in ("fronts", "workers", "director"))
        child = multiprocessing.get_context("fork").Process(
            target=lambda: Service(make_job(args.groups), fronts, workers, director, "").run(), daemon=True
        )
        child.start()
        ends = [Hub(director, ToDirector), front := Link(fronts, b"front", FromScheduler)]
        links = [Link(workers, worker_name(0, rank), ToWorker) for rank in range(args.groups)]
        stand_ins = [StandIn(g, capacity.rows) for g in range(args.groups)]
        for rank, link in enumerate(links):
            link.send(WorkerReady(rank=rank, host="", pid=0, capacity=capacity, backends={}))
        front.send(Submit(requests))
        marks = []
        for step in range(args.steps):
            results = [stand_in.run(link.receive()) for stand_in, link in zip(stand_ins, links, strict=True)]
            for link, result in zip(links, results, strict=True):
                link.send(result)
            while not isinstance(front.receive(), Outputs):
                pass
            if step in (9, args.steps - 1):
                marks.append(np.array([t.user_time + t.system_time for t in psutil.Process(child.pid).threads()]))
        child.kill()
        for end in (*ends, *links):
            end.socket.close(linger=0)
    threads = 1000 * (marks[1] - marks[0]) / (args.steps - 10)
    return threads[0], threads[1:].sum()


def step(args):
    milliseconds = time_planning(args)
    median, mean, p99 = statistics.median(milliseconds), statistics.mean(milliseconds), np.percentile(milliseconds, 99)
    print(f"{args.groups} groups x {args.requests} requests, processor time a step")
    print(f"planning, with encoding: median {median:.2f} ms, mean {mean:.2f}, 99th percentile {p99:.2f}")
    print("with sockets: mean {:.2f} ms in the loop, and {:.2f} in ZeroMQ's threads".format(*time_process(args)))


def simulate(args, round_robin):
    """Users who share a few system prompts each hold one conversation after another, and think between turns.

    A group's step takes 20 ms, 0.1 ms for each decode and 0.06 ms for each prompt token. All wait for the slowest.
    """
    rng = np.random.default_rng(args.seed)
    capacity = Capacity(page_size=64, pages=6000, rows=64, step_tokens=4096, context_length=32768)
    scheduler, workers = Scheduler(make_job(args.groups)), [StandIn(g, capacity.rows) for g in range(args.groups)]
    scheduler.start(capacity)

    def text(low, high):
        return rng.integers(2, VOCABULARY, rng.integers(low, high)).tolist()

    systems = [text(1500, 2500) for _ in range(4)]

    def new_conversation():
        return systems[rng.choice(4, p=[0.7, 0.1, 0.1, 0.1])], int(rng.integers(2, 9))

    ids = itertools.count()
    due = sorted((rng.uniform(0, 10), next(ids), *new_conversation()) for _ in range(32 * args.groups))
    turns, in_flight, waits = {}, deque(), []
    now = busy = 0.0
    sent = 0
    while now < args.seconds:
        while due and due[0][0] <= now:
            since, number, history, left = heapq.heappop(due)
            history = history + text(50, 600)
            turns[number] = SimpleNamespace(since=since, tokens=history, left=left - 1)
            sampling = SamplingParams(max_tokens=int(rng.integers(50, 400)))
            pinned, sent = sent % args.groups if round_robin else None, sent + 1
            scheduler.submit(0, [Request(id=number, token_ids=pack(history), sampling=sampling, dp_rank=pinned)])
        in_flight.extend(iter(scheduler.plan, None))
        if not in_flight:
            now = due[0][0]
            continue
        costs = []
        for worker, plan in zip(workers, in_flight.popleft(), strict=True):
            counts = unpack(plan.group.counts)
            costs.append(0.02 + 1e-4 * (counts == 1).sum() + 6e-5 * counts[counts > 1].sum())
            scheduler.report(worker.run(plan))
        now, busy = now + max(costs), busy + statistics.fmean(costs)
        for output in scheduler.take_outputs().get(0, Outputs()).outputs:
            turn = turns[output.id]
            turn.tokens += output.token_ids
            if turn.since is not None:
                waits.append(now - turn.since)
                turn.since = None
            if output.finish_reason:
                conversation = (turn.tokens, turn.left) if turn.left else new_conversation()
                heapq.heappush(due, (now + rng.exponential(2), next(ids), *conversation))
    counters = scheduler.counters
    hits, rate = counters["cached_tokens"] / counters["prompt_tokens"], counters["generated_tokens"] / now
    return f"{hits:10.1%} {1 - busy / now:10.1%} {rate:16,.0f} {np.median(waits):10.2f} {np.percentile(waits, 99):7.2f}"


def routing(args):
    print(f"Simulated: {args.groups} groups, {32 * args.groups} users, {args.seconds} s")
    print(f"{'routing':16}{'prefills':10}cache hits  rank idle  output tokens/s  TTFT p50 s   p99 s")
    for round_robin, lined_up in itertools.product((True, False), (False, True)):
        at_once = mock.patch("moesaic.scheduler.planner.should_prefill", return_value=True)
        with contextlib.nullcontext() if lined_up else at_once:
            row = simulate(args, round_robin)
        print(f"{'round-robin' if round_robin else 'cache and load':16}{'lined up' if lined_up else 'at once':10}{row}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    for command, options in (
        (step, dict(groups=128, requests=128, steps=600)),
        (routing, dict(groups=16, seconds=300, seed=0)),
    ):
        subparser = commands.add_parser(command.__name__)
        subparser.set_defaults(run=command)
        for name, default in options.items():
            subparser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    arguments.run(arguments)
