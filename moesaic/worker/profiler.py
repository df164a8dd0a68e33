"""A rank's part in `/start_profile` and `/stop_profile`. All ranks are always in the same state."""

import logging
import socket
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.autograd import profiler

from moesaic.arithmetic import ceil_div
from moesaic.profiling.clocks import Clock, Reading, read_clock
from moesaic.profiling.folder import MERGED, Parcel, write_profile
from moesaic.profiling.records import STEP, Log, Summary
from moesaic.profiling.timing import time_collectives
from moesaic.profiling.traces import Trace
from moesaic.protocol.commands import Answer, StartProfile, StopProfile
from moesaic.protocol.steps import StepPlan, unpack
from moesaic.worker.commands import CommandError
from moesaic.worker.runner import ModelRunner
from moesaic.worker.sampling.sampler import Sampled

logger = logging.getLogger("moesaic")

# A trace grows in memory, so a profile that is left on ends after this many layers have run. A CPU's have more ops.
GPU_LAYERS, CPU_LAYERS = 6000, 1000
CLOCK_BARRIERS = 16
CHUNK_BYTES = 8 << 20  # a trace travels to rank 0 through the device's memory, of which little is spare


@dataclass
class _Recording:
    profile: profiler.profile
    most_steps: int
    origin: int
    first_reading: Reading
    steps: int = 0
    graph_steps: int = 0
    tokens: int = 0


class Profiler:
    def __init__(self, runner: ModelRunner) -> None:
        self._runner = runner
        self._world, self._device = runner.decoder.groups.world, runner.decoder.kernels.device
        self._folder: Path | None = None  # on rank 0
        self._recording: _Recording | None = None
        self._unclaimed: Answer | None = None  # of a profile that ended by itself

    def start(self, command: StartProfile) -> dict[str, Any]:
        if self._recording:
            raise CommandError("A profile is already being recorded. End it with /stop_profile.")
        fault = self._check_folder() if self._world.rank == 0 else ""
        if not self._world.least(not fault, self._device):
            raise CommandError(fault)
        on_gpu, (origin, reading) = self._device.type == "cuda", self._read_clock()
        steps = command.num_steps or ceil_div(GPU_LAYERS if on_gpu else CPU_LAYERS, len(self._runner.job.model.layers))
        # `torch.profiler` wraps this one, and would stall the job for seconds to import torch's compiler.
        profile = profiler.profile(
            use_kineto=True,
            use_device="cuda" if on_gpu else None,
            with_stack=command.with_stack,
            record_shapes=command.record_shapes,
        )
        profile.__enter__()
        self._recording, self._unclaimed = _Recording(profile, steps, origin, reading), None
        self._barrier()  # the profiler takes longer to start on some ranks, and the first step would be blamed
        self._runner.tracer.start(eager=command.eager)
        return {"num_steps": steps}

    def stop(self, _: StopProfile) -> dict[str, Any]:
        answer = self._finish(self._recording) if self._recording else self._unclaimed
        self._unclaimed = None
        if answer is None:
            raise CommandError(
                "No profile is being recorded. Begin one with /start_profile. A restart of the workers discards it."
            )
        if answer.error is not None:
            raise CommandError(answer.error)
        return answer.result

    def run(self, plan: StepPlan) -> Sampled:
        """`ModelRunner.run`, counted and named while there is a recording."""
        runner, recording, header = self._runner, self._recording, plan.header
        if recording is None or not (group_tokens := unpack(header.group_tokens)).any():
            return runner.run(plan)
        tokens = int(group_tokens[runner.job.layout.dp_rank(self._world.rank)])
        with runner.tracer.range(STEP, {"step": header.step, "tokens": tokens, "graph bucket": header.graph_bucket}):
            sampled = runner.run(plan)
        recording.steps += 1
        recording.graph_steps += header.graph_bucket > 0 and not runner.tracer.eager
        recording.tokens += tokens
        if recording.steps == recording.most_steps:
            self._unclaimed = self._finish(recording)
        return sampled

    def _check_folder(self) -> str:
        """Better found now than when there is a trace to lose."""
        named = self._runner.job.settings.profile_dir
        try:
            if self._folder is None:
                self._folder = Path(named or tempfile.mkdtemp(prefix="moesaic-profiles-")).expanduser().absolute()
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._folder).close()
        except (OSError, RuntimeError) as error:
            return f"Cannot write traces to {named or 'a temporary folder'} (--profile-dir) on rank 0's node: {error}."
        return ""

    def _finish(self, recording: _Recording) -> Answer:
        self._recording = None
        recording.profile.__exit__(None, None, None)
        log, clock = self._runner.tracer.stop(), Clock(recording.origin, recording.first_reading, self._read_clock()[1])
        try:
            parcel = self._pack(recording, log, clock)
        except Exception as error:  # a trace is not worth a restart of the job
            logger.exception("The profile failed.")
            parcel = Parcel(error=f"could not export its trace: {error!r}")
        parcels, answer = self._gather(msgspec.msgpack.encode(parcel)), Answer()
        if self._folder is not None:
            try:
                path = write_profile(self._folder, recording.origin, parcels)
            except OSError as error:
                answer = Answer(error=f"The profile could not be written to {self._folder}: {error}.")
                logger.error("%s", answer.error)
            else:
                answer = Answer({"path": str(path), "trace": str(path / MERGED), "steps": recording.steps})
                logger.info("Wrote a profile of %d steps to %s.", recording.steps, path)
        for _ in parcels:  # every rank takes part in all of the transfers
            pass
        return answer

    def _pack(self, recording: _Recording, log: Log, clock: Clock) -> Parcel:
        job, rank, host = self._runner.job, self._world.rank, socket.gethostname()
        on_gpu = self._device.type == "cuda"
        with tempfile.TemporaryDirectory(prefix="moesaic-") as scratch:
            recording.profile.export_chrome_trace(exported := f"{scratch}/trace.json")
            trace = Trace(Path(exported).read_bytes(), log, clock, rank, host)
        timing = time_collectives(trace, log, rank, on_gpu)._asdict()
        trace.draw(timing["calls"], timing["kinds"], timing.pop("places"))
        summary = Summary(
            started=recording.origin,
            rank=rank,
            host=host,
            device=torch.cuda.get_device_name() if on_gpu else "CPU",
            model=job.settings.served_model_name or job.settings.model,
            layout=job.layout,
            clock_error=clock.error,
            steps=recording.steps,
            graph_steps=recording.graph_steps,
            tokens=recording.tokens,
            **timing,
        )
        return Parcel(trace.packed(), msgspec.json.encode(summary))

    def _gather(self, own: bytes) -> Iterator[Parcel]:
        """Rank 0 gets one rank's parcel at a time, and the others get none."""
        world, source = self._world, torch.frombuffer(bytearray(own), dtype=torch.uint8)
        for sender, size in enumerate(self._share([len(own)]).flatten().tolist()):
            chunks = []
            for start in range(0, size if sender else 0, CHUNK_BYTES):
                count, sent, received = min(CHUNK_BYTES, size - start), [0] * world.size, [0] * world.size
                sent[0], received[sender] = count * (world.rank == sender), count * (world.rank == 0)
                chunk = source[start:][: sent[0]].to(self._device)
                chunks.append(world.all_to_all(chunk, sent, received).wait().cpu().numpy().tobytes())
            if world.rank == 0:
                yield msgspec.msgpack.decode(b"".join(chunks) if sender else own, type=Parcel)

    def _read_clock(self) -> tuple[int, Reading]:
        """Also rank 0's time."""
        times = []
        for _ in range(CLOCK_BARRIERS):
            times.append(time.time_ns())
            self._barrier()
            times.append(time.time_ns())
        shared = self._share([_machine(), *times]).numpy()
        meetings = shared[:, 1:].reshape(self._world.size, CLOCK_BARRIERS, 2)
        return int(meetings[0, -1, 1]), read_clock(meetings, shared[:, 0].tolist(), self._world.rank)

    def _barrier(self) -> None:
        self._share([0])

    def _share(self, values: list[int]) -> torch.Tensor:
        """[ranks, values], on the host."""
        return self._world.all_gather(torch.tensor([values], device=self._device), "profiler").wait().cpu()


def _machine() -> int:
    """The same for ranks that read one clock."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return zlib.crc32(socket.gethostname().encode() + (boot.read_bytes() if boot.exists() else b""))
