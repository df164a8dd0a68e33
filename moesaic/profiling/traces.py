"""One rank's torch trace, recast so that all ranks' events can stand in one file."""

import gzip
from collections.abc import Iterable
from typing import Any

import msgspec

from moesaic.profiling.clocks import Clock
from moesaic.profiling.records import Call, Kind, Log, Mark, Span
from moesaic.profiling.spans import length

DEVICE_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_ON_DEVICE = (*DEVICE_WORK, "gpu_user_annotation")
_HOST, _DEVICE, _COLLECTIVES = range(3)
_THREADS = 1000  # of one process. Perfetto wants every thread's number to be unique in the file.
_MAIN = "worker"
_SHORTEST = 0.001


class Event(msgspec.Struct, omit_defaults=True, gc=False):
    """In Chrome's trace format."""

    ph: str
    name: str = ""
    cat: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float | None = None
    dur: float | None = None
    id: int | None = None  # of a flow, such as from a launch to its kernel
    bp: str = ""
    args: msgspec.Raw = msgspec.Raw()

    @property
    def span(self) -> Span:
        start = self.ts or 0.0
        return start, start + (self.dur or 0.0)


class _Exported(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    base_time_nanoseconds: int = 0


def _raw(details: dict[str, Any]) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(details))


class Trace:
    """A rank is three processes in it: its host, its GPU, and its collectives."""

    def __init__(self, exported: bytes, log: Log, clock: Clock, rank: int, host: str) -> None:
        self.events: list[Event] = []
        self.ranges: list[tuple[Event, Mark]] = []  # ours, on the host, in order
        self._rank, self._host = rank, host
        self._threads: dict[tuple[int, object], int] = {}
        self._ends: dict[str, list[float]] = {}  # of each line of each track
        # A kernel's name may hold stray bytes.
        source = msgspec.json.decode(exported.decode(errors="replace"), type=_Exported)
        rate, shift = clock.conversion(source.base_time_nanoseconds)
        for event in source.trace_events:
            if event.ph not in ("X", "s", "f") or not isinstance(event.pid, int) or event.pid < 0 or event.ts is None:
                continue
            event.ts = round(event.ts * rate + shift, 3)
            if event.id is not None:
                event.id += rank << 32
            name, _, number = event.name.rpartition("#")
            if event.cat.endswith("user_annotation") and name and number.isdecimal():
                mark = log.marks[int(number)]
                event.name, event.args = name, _raw(mark.details)
                if event.cat == "user_annotation":
                    self.ranges.append((event, mark))
            self.events.append(event)
        self.ranges.sort(key=lambda each: each[0].span)
        self._lay_out(self.events[:])

    def _lay_out(self, events: list[Event]) -> None:
        """A kernel starts while the one before it drains, and Perfetto drops events that overlap on one line."""
        streams = {(event.pid, event.tid) for event in events if event.cat in _ON_DEVICE}
        lines: dict[tuple[object, float | None], str] = {}  # by stream and start, for the flows that end there
        for event in sorted(events, key=lambda event: (event.ph != "X", event.ts)):
            if (event.pid, event.tid) not in streams:
                self._place(event, _HOST, _MAIN if event.tid == event.pid else f"thread {event.tid}")
                continue
            stream = f"stream {event.tid}"
            if event.ph != "X":
                line = lines.get((event.tid, event.ts), stream)
            elif event.cat in DEVICE_WORK:
                line = lines[event.tid, event.ts] = self._free_line(stream, event)
            else:
                line = self._free_line(f"{stream} ranges", event)
            self._place(event, _DEVICE, line)

    def _free_line(self, track: str, event: Event) -> str:
        """A track's events must come in the order of their starts."""
        ends, (start, end) = self._ends.setdefault(track, []), event.span
        line = next((line for line, last in enumerate(ends) if last <= start), len(ends))
        ends[line : line + 1] = [end + _SHORTEST]
        return f"{track} +{line}" if line else track

    def draw(self, calls: list[Call], kinds: list[Kind], details: Iterable[dict[str, int]]) -> None:
        """Show each collective's flight."""
        flown = [(call.flight, call, more) for call, more in zip(calls, details, strict=True) if call.flight]
        for (start, end), call, more in sorted(flown, key=lambda each: each[0]):
            exposed = round(length(call.exposed), 3)
            args = _raw(more | {"bytes": call.bytes, "exposed us": exposed})
            event = Event("X", kinds[call.kind].label, "collective", ts=start, dur=round(end - start, 3), args=args)
            self.events.append(event)
            self._place(event, _COLLECTIVES, self._free_line("in flight", event))

    def packed(self) -> bytes:
        """The events, each followed by a comma, in gzip. Pieces in gzip can be joined without being unpacked."""
        return gzip.compress(msgspec.json.encode(self.events)[1:-1] + b"," * bool(self.events), compresslevel=3)

    def _place(self, event: Event, process: int, thread: str) -> None:
        pid = 3 * self._rank + process + 1
        if (tid := self._threads.get((pid, thread))) is None:
            known = sum(owner == pid for owner, _ in self._threads)
            tid = self._threads[pid, thread] = pid if thread == _MAIN else (pid + 1) * _THREADS + known
            if not known:
                name = f"rank {self._rank} {(f'on {self._host}', 'GPU', 'collectives')[process]}"
                self.events.append(Event("M", "process_name", pid=pid, args=_raw({"name": name})))
                self.events.append(Event("M", "process_sort_index", pid=pid, args=_raw({"sort_index": pid})))
            self.events.append(Event("M", "thread_name", pid=pid, tid=tid, args=_raw({"name": thread})))
        event.pid, event.tid = pid, tid


def envelope(origin: int) -> tuple[bytes, bytes]:
    """What goes before and after any number of `Trace.packed` to make a file."""
    opening = b'{"displayTimeUnit":"ms","baseTimeNanoseconds":%d,"traceEvents":[' % origin
    closing = msgspec.json.encode(Event("M", "process_labels", pid=1, args=_raw({"labels": "Moesaic"}))) + b"]}"
    return gzip.compress(opening), gzip.compress(closing)
