"""Finding in a rank's trace when each collective was in flight, and when it kept the rank from computing."""

import functools
import re
from bisect import bisect_right
from collections import defaultdict, deque
from typing import NamedTuple

import msgspec

from moesaic.profiling.records import FINISHED_BY_KERNEL, STEP, Call, Kind, Log, Span
from moesaic.profiling.spans import before, length, outside, shared, union
from moesaic.profiling.traces import DEVICE_WORK, Event, Trace

_LIBRARIES = (
    ("torch", re.compile(r"^(void )?nccl")),
    ("deepep", re.compile(r"deep_ep::(\w+::)*int(ra|er)node\w*::\w*(dispatch|combine|notify)")),
    ("symmetric", re.compile(r"^_peer_")),
)


class Timing(NamedTuple):
    """The fields of a `Summary`, and each call's place in the job."""

    window: float
    compute: float
    hidden: float
    unnamed: float
    kinds: list[Kind]
    traffic: list[list[int]]
    calls: list[Call]
    places: list[dict[str, int]]


class _Found(NamedTuple):
    flights: dict[int, Span]  # by message
    exposed: dict[int, list[Span]]
    compute: list[Span]
    unnamed: list[Span]


class _Launch(msgspec.Struct):
    correlation: int = -1  # the same for a launch and all that it put on the GPU


def time_collectives(trace: Trace, log: Log, rank: int, on_gpu: bool) -> Timing:
    steps = [event.span for event, _ in trace.ranges if event.name == STEP]
    found = _on_gpu(trace, log) if on_gpu else _on_cpu(trace, log, steps)
    # What comes before the first step is the profiler's own setting up.
    set_up = [(float("-inf"), steps[0][0] if steps else float("inf"))]
    compute, unnamed = outside(found.compute, set_up), outside(found.unnamed, set_up)
    places: dict[int, dict[str, int]] = {}
    step: dict[str, int] = {}
    for event, mark in trace.ranges:
        step = {STEP: mark.details.get(STEP, 0)} if event.name == STEP else step
        for number in mark.messages:
            places.setdefault(number, step | log.messages[number].place)
    traffic: dict[Kind, list[int]] = {}
    numbers: dict[Kind, int] = {}
    calls = []
    for number, message in enumerate(log.messages):
        kind = message.kind
        traffic[kind] = list(map(sum, zip(traffic.get(kind, [0] * kind.ranks), message.bytes, strict=True)))
        moved = message.moved(rank)
        exposed = [(round(start, 3), round(end, 3)) for start, end in found.exposed.get(number, ())]
        flight = found.flights.get(number)
        hidden = shared([flight] if flight else [], compute)
        calls.append(Call(numbers.setdefault(kind, len(numbers)), moved, flight, exposed, hidden))
    busy = union([*steps, *compute, *found.flights.values()])
    return Timing(
        window=busy[-1][1] - busy[0][0] if busy else 0.0,
        compute=length(compute),
        hidden=shared(found.flights.values(), compute),
        unnamed=length(unnamed),
        kinds=list(traffic),
        traffic=list(traffic.values()),
        calls=calls,
        places=[places.get(number, {}) for number in range(len(calls))],
    )


def _on_cpu(trace: Trace, log: Log, steps: list[Span]) -> _Found:
    """A collective is exposed while the rank's thread starts it or waits for it. gloo's own range shows its end."""
    phases: defaultdict[int, list[Span]] = defaultdict(list)
    for event, mark in trace.ranges:
        for number in mark.messages:
            phases[number].append(event.span)
    flights = {number: (spans[0][0], spans[-1][1]) for number, spans in phases.items()}
    gloo = sorted((event.span, event.name) for event in trace.events if event.name.startswith("gloo:"))
    open_spans = union(flights.values())
    unnamed = [span for span, _ in gloo if not shared([span], open_spans)]
    queues: defaultdict[str, deque[int]] = defaultdict(deque)
    for number in flights:
        queues[_gloo_family(log.messages[number].kind.operation)].append(number)
    for (start, end), name in gloo:
        waiting = queues[_gloo_family(name)]
        while waiting and flights[waiting[0]][1] < start:
            waiting.popleft()
        if waiting and flights[waiting[0]][0] <= start:
            launched, finished = flights[number := waiting.popleft()]
            flights[number] = launched, min(end, finished)
    exposed = {number: before(spans, flights[number][1]) for number, spans in phases.items()}
    compute = outside(steps, union(span for spans in exposed.values() for span in spans))
    return _Found(flights, exposed, compute, unnamed)


def _gloo_family(name: str) -> str:
    """gloo runs a reduce-scatter as an all-reduce."""
    return next((word for word in ("gather", "reduce") if word in name), "other")


def _on_gpu(trace: Trace, log: Log) -> _Found:
    """A collective is in flight from its first kernel to its last, and exposed wherever nothing computes."""
    decode = msgspec.json.Decoder(_Launch).decode
    launches = {
        decode(event.args).correlation: event.span[0]
        for event in trace.events
        if event.cat in ("cuda_runtime", "cuda_driver")
    }
    ranges = [(event.span, mark.messages) for event, mark in trace.ranges if mark.messages]
    work = sorted((event for event in trace.events if event.cat in DEVICE_WORK), key=lambda event: event.span)
    compute = union(event.span for event in work if not _library(event.name))

    launched: defaultdict[int, list[Event]] = defaultdict(list)  # by range; -1 for none
    for kernel in (event for event in work if _library(event.name)):
        time = launches.get(decode(kernel.args).correlation, float("-inf"))
        at = bisect_right(ranges, time, key=lambda each: each[0][0]) - 1
        launched[at if at >= 0 and time <= ranges[at][0][1] else -1].append(kernel)
    unnamed = [kernel.span for kernel in launched.pop(-1, [])]
    kernels: defaultdict[int, list[Span]] = defaultdict(list)
    for at, events in launched.items():
        numbers, spans = ranges[at][1], [event.span for event in events]
        if not log.messages[numbers[0]].kind.in_graph:
            kernels[numbers[0]] += spans
        elif owners := _owners(events, numbers, log):
            for number, span in zip(owners, spans, strict=True):
                kernels[number].append(span)
        else:
            unnamed += spans
    flights = {number: (min(spans)[0], max(end for _, end in spans)) for number, spans in kernels.items()}
    # Between a low-latency send and its receive, nothing waits for it: a GPU that idles there waits for its host.
    exposed = {
        number: outside(
            spans if log.messages[number].kind.operation in FINISHED_BY_KERNEL else [flights[number]], compute
        )
        for number, spans in kernels.items()
    }
    return _Found(flights, exposed, compute, unnamed)


@functools.lru_cache(1024)
def _library(kernel: str) -> str:
    return next((name for name, pattern in _LIBRARIES if pattern.search(kernel)), "")


def _is_prelude(kernel: Event) -> bool:
    """DeepEP's normal mode agrees on the counts in a kernel of its own."""
    return "notify" in kernel.name


def _owners(kernels: list[Event], numbers: list[int], log: Log) -> list[int] | None:
    """The message of each communication kernel of a replay; None unless they are the kernels that were captured.

    A group runs its kernels one after another, in the order of capture, but may overtake another group.
    """
    main = [kernel for kernel in kernels if not _is_prelude(kernel)]
    expected = sorted(log.messages[number].kind.library for number in numbers)
    if sorted(_library(kernel.name) for kernel in main) != expected:
        return None
    queues: defaultdict[tuple[str, int], deque[int]] = defaultdict(deque)
    for position, number in enumerate(numbers):
        kind = log.messages[number].kind
        queues[kind.library, kind.ranks].append(position)
    free_from = dict.fromkeys(queues, float("-inf"))
    owners = []
    for kernel in kernels:
        library, (start, end) = _library(kernel.name), kernel.span
        groups = [group for group, queue in queues.items() if queue and group[0] == library]
        if not groups:
            return None
        *_, group = min((free_from[group] > start, queues[group][0], group) for group in groups)
        owners.append(numbers[queues[group][0] if _is_prelude(kernel) else queues[group].popleft()])
        free_from[group] = end
    return owners
