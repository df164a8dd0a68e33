"""Made-up GPU traces and clocks, whose right figures can be worked out by hand."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from moesaic.config.layout import Layout
from moesaic.parallel.groups import Group
from moesaic.profiling.analysis import analyse
from moesaic.profiling.clocks import Clock, Reading, read_clock
from moesaic.profiling.records import Call, Kind, Log, Summary
from moesaic.profiling.spans import outside, union
from moesaic.profiling.timing import time_collectives
from moesaic.profiling.traces import Trace

GATHER, GEMM = "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", "gemm"
LOW_LATENCY = "void deep_ep::internode_ll::dispatch<true, false, 7168>(void*)"
NOTIFY, NORMAL = (f"void deep_ep::intranode::{name}<2>(int*)" for name in ("notify_dispatch", "dispatch"))
WORLD, ATTENTION = Kind("dispatch", "all-gather", 0, 4), Kind("attention", "all-gather", 0, 2)
CLOCK = Clock(0, Reading(0, 0, 0), Reading(1, 0, 0))


class Graph:
    def replay(self):
        pass


def timed(tracer, kernels):
    """Each of the tracer's ranges after the step's launches one list of `kernels`, as (name, start, end)."""
    events = [dict(ph="X", cat="user_annotation", name="step#0", pid=77, tid=77, ts=0, dur=90)]
    for number, launched in enumerate(kernels, 1):
        host, link = dict(ph="X", pid=77, tid=77), dict(args=dict(correlation=number))
        events.append(host | dict(cat="user_annotation", name=f"range#{number}", ts=10 * number, dur=5))
        events.append(host | link | dict(cat="cuda_runtime", name="launch", ts=10 * number + 1, dur=1))
        for name, start, end in launched:
            events.append(link | dict(ph="X", cat="kernel", name=name, pid=0, tid=7, ts=start, dur=end - start))
    log = tracer.stop()
    return time_collectives(Trace(json.dumps({"traceEvents": events}).encode(), log, CLOCK, 0, "host"), log, 0, True)


def replayed(capture, kernels):
    world, graph = Group(0, 4), Graph()
    with world.tracer.capture(graph):
        for exchange in capture(world):
            with exchange:
                pass
    world.tracer.start()
    with world.tracer.range("step", {}):
        world.tracer.replay(graph)
    return timed(world.tracer, [kernels])


def test_an_eager_collective_is_exposed_only_while_nothing_computes():
    tracer = Group().tracer
    tracer.start()
    with tracer.range("step", {}), tracer.exchange(WORLD, [5, 6, 7, 8]):
        tracer.range("experts", {})
    timing = timed(tracer, [[(GATHER, 100, 200)], [(GEMM, 120, 150), (GEMM, 149, 170), (GATHER, 300, 310)]])
    assert timing.calls == [Call(0, 21, (100, 200), [(100, 120), (170, 200)], 50)]
    assert (timing.compute, timing.hidden, timing.unnamed) == (50, 50, 10)


def two_groups(world):
    first, second, third = (world.tracer.exchange(kind, [10] * kind.ranks) for kind in (WORLD, WORLD, ATTENTION))
    return first, second, third, third, first, second


def test_a_replay_is_matched_to_its_capture_when_one_group_overtakes_another():
    timing = replayed(two_groups, [(GATHER, 100, 200), (GATHER, 130, 140), (GATHER, 201, 250)])
    assert [(call.bytes, call.flight) for call in timing.calls] == [
        (30, (100, 200)),
        (30, (201, 250)),
        (10, (130, 140)),
    ]
    assert all(kind.in_graph and not kind.estimated for kind in timing.kinds)


def test_a_replay_with_other_kernels_than_its_capture_is_not_guessed_at():
    timing = replayed(two_groups, [(GATHER, 100, 200), (GATHER, 201, 250)])
    assert ([call.flight for call in timing.calls], timing.unnamed) == ([None] * 3, 149)


def test_deepep_in_a_replay_flies_from_its_first_kernel_to_its_last():
    def capture(world):
        slots = torch.zeros(2, 8, dtype=torch.int32)
        for mode in ("DeepEP low-latency", "DeepEP normal"):
            yield from [world.routed_exchange("dispatch", mode, slots, 4, 100, homeward=False)] * 2

    kernels = [
        (LOW_LATENCY, 100, 110),
        (GEMM, 110, 150),
        (LOW_LATENCY, 160, 180),
        (NOTIFY, 200, 205),
        (NORMAL, 215, 230),
    ]
    timing = replayed(capture, kernels)
    assert [(call.flight, call.exposed, call.hidden) for call in timing.calls] == [
        ((100, 180), [(100, 110), (160, 180)], 40),
        ((200, 230), [(200, 230)], 0),
    ]
    assert [call.bytes for call in timing.calls] == [3 * 400, 3 * 180]  # eight choices miss a rank one time in ten
    assert all(kind.estimated for kind in timing.kinds)


def test_kernels_that_overlap_on_a_stream_get_lines_of_their_own_with_their_flows():
    events = []
    for number, start in enumerate((0, 8, 16)):
        events.append(dict(ph="f", cat="ac2g", id=number, pid=0, tid=7, ts=start))
        events.append(dict(ph="X", cat="kernel", pid=0, tid=7, ts=start, dur=10))
    trace = Trace(json.dumps({"traceEvents": events}).encode(), Log(), CLOCK, 0, "host")
    lines = [event.tid for event in trace.events if event.ph == "X"]
    assert lines[0] == lines[2] != lines[1] and lines == [event.tid for event in trace.events if event.ph == "f"]


def summary(rank, flights):
    calls = [Call(0, 3000, flight, [(flight[0] + 100, flight[1])], 100) for flight in flights]
    facts = dict(started=0, host="", device="", model="", layout=Layout(2), clock_error=0, unnamed=0, tokens=1)
    times = dict(steps=1, graph_steps=0, window=9000, compute=5000, hidden=200)
    return Summary(rank=rank, kinds=[ATTENTION], traffic=[[6000, 6000]], calls=calls, **facts, **times)


@pytest.mark.parametrize(("second_starts", "straggler"), [((0, 2800), None), ((800, 2800), 1)])
def test_the_figures_of_two_ranks(second_starts, straggler):
    """The ranks take turns to be 800 us late, or rank 1 always is."""
    first = [(800 - second_starts[0], 1000), (2000, 3000)]
    report = analyse([summary(0, first), summary(1, list(zip(second_starts, (1000, 3000), strict=True)))])
    row = SimpleNamespace(**report["collectives"][0])
    assert (row.calls, row.bytes, row.time_ms, row.hidden_ms, row.exposed_ms) == (2, 12000, 1.2, 0.2, 1.0)
    assert (row.waiting_ms, row.bandwidth_gb_s, report["straggler"]) == (0.7, 3000 / 200 / 1000, straggler)


def test_spans_agree_with_sets_of_moments():
    def moments(spans):
        return sorted({moment for start, end in spans for moment in range(start, end)})

    draw = random.Random(0)
    for _ in range(300):
        spans, covered = ([sorted(draw.choices(range(30), k=2)) for _ in range(draw.randrange(5))] for _ in range(2))
        parts = outside(map(tuple, spans), union(map(tuple, covered)))
        assert moments(parts) == [moment for moment in moments(spans) if moment not in moments(covered)]
        assert parts == union(parts)


def test_a_clock_that_is_ahead_and_drifts_is_corrected():
    draw, origin = np.random.default_rng(0), 1_800_000_000 * 10**9

    def local(true):
        return true + 3 * 10**9 + (true - origin) // 10_000

    readings = []
    for start in (origin, origin + 10**10):
        releases = start + 10**5 * np.arange(16)[:, None]
        meetings = releases + draw.integers(5_000, 40_000, (3, 16, 2)) * [-1, 1]
        meetings[2] = local(meetings[2])
        assert read_clock(meetings, [5, 5, 6], 1)[1:] == (0, 0)
        readings.append(read_clock(meetings, [5, 5, 6], 2))
    clock, base = Clock(origin, *readings), origin - 10**15
    rate, shift = clock.conversion(base)
    assert (
        abs((local(origin + 4 * 10**9) - base) / 1000 * rate + shift - 4e6) <= clock.error < 40
    )  # no worse than one barrier
