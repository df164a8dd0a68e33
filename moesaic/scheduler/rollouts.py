"""Pausing, new weights and released memory. Their state is kept here because the scheduler outlives the workers.

Calls take turns. Each is a generator that yields commands for the workers, and is sent their answers.
"""

import itertools
import logging
import time
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeAlias, get_args

import msgspec

from moesaic.protocol import weights as messages
from moesaic.protocol.commands import Answer
from moesaic.protocol.weights import FileStamp, Loaded, MemoryTag, RolloutCall, WeightCommand, WeightFiles
from moesaic.scheduler.commands import Done
from moesaic.scheduler.scheduler import Scheduler

logger = logging.getLogger(__name__)

Task: TypeAlias = Generator[WeightCommand, Answer, Answer]


@dataclass
class _Arriving:
    """An update whose buckets have begun to come."""

    version: str | None
    fault: str = ""  # why it cannot take effect as it is
    spoiled: bool = False  # nor with any further bucket


class RolloutController:
    def __init__(self, scheduler: Scheduler) -> None:
        self.files = WeightFiles()
        self.stamps: dict[int, FileStamp | None] = {}  # by rank
        self._paused = False  # by a call for that
        self._released: set[MemoryTag] = set()
        self._blank = False  # the weights have been released since they were last loaded
        self._scheduler = scheduler
        self._tasks: deque[tuple[Task, Done]] = deque()
        self._command: WeightCommand | None = None
        self._arriving: _Arriving | None = None
        self._numbers = itertools.count()
        self._updates = 0

    @property
    def paused(self) -> bool:
        return self._paused or bool(self._released) or self._blank

    @property
    def has_slow_command(self) -> bool:
        return not isinstance(self._command, messages.Settle | None)

    def call(self, call: RolloutCall, reply: Done) -> None:
        job = self._scheduler.job
        if isinstance(call, messages.UpdateCall) and job.update_dir is None:
            return reply(Answer(error=messages.UPDATES_ARE_OFF))
        if isinstance(call, messages.MemoryCall) and not job.settings.enable_memory_saver:
            return reply(Answer(error=messages.SAVER_IS_OFF))
        self._begin(self._perform(call), reply)

    def workers_lost(self) -> None:
        if self._arriving is not None and not self._arriving.spoiled:
            self._arriving.fault, self._arriving.spoiled = "The workers restarted in the middle of it.", True
        if self._released:  # new workers take all of their memory
            self._begin(self._keep_released(), lambda _: None)

    def _begin(self, task: Task, reply: Done) -> None:
        self._tasks.append((task, reply))
        if len(self._tasks) == 1:
            self._advance(None)

    def _advance(self, answer: Answer | None) -> None:
        self._command = None
        while self._tasks:
            task, reply = self._tasks[0]
            try:
                self._command = next(task) if answer is None else task.send(answer)
            except StopIteration as done:
                self._tasks.popleft()
                reply(done.value)
                answer = None
            else:
                return self._scheduler.commands.send(self._command, self._advance)

    def _perform(self, call: RolloutCall) -> Task:
        match call:
            case messages.Pause():
                return (yield from self._pause(call))
            case messages.Continue():
                return (yield from self._continue())
            case messages.UpdateFromDisk():
                yield from self._drop_arriving()
                return (yield from self._load(call.model_path, call.weight_version, call.abort_all_requests))
            case messages.UpdateFromTrainer():
                return (yield from self._receive(call))
            case messages.ReleaseMemory():
                return (yield from self._release(set(call.tags or get_args(MemoryTag))))
            case messages.ResumeMemory():
                return (yield from self._resume(set(call.tags or get_args(MemoryTag))))
        if isinstance(call, messages.JoinTrainer) and self._arriving and self._arriving.fault:
            yield from self._drop_arriving()  # a trainer is starting over
        return (yield call)

    def _pause(self, call: messages.Pause) -> Task:
        self._paused = self._scheduler.paused = True
        if call.mode == "abort":
            self._scheduler.abort_all()
        yield from self._settle()
        if call.mode == "retract":
            self._scheduler.retract()
        return Answer({"message": "Generation is paused."})

    def _continue(self) -> Task:
        if (arriving := self._arriving) is not None and arriving.fault:
            yield from self._drop_arriving()
            state = "is still paused. Send the update again, or continue again to serve" if self._paused else "serves"
            version = self._scheduler.weight_version
            return Answer(error=f"The update was dropped. {arriving.fault} The job {state} version {version!r}.")
        if arriving is not None and (answer := (yield from self._load(None, arriving.version))).error:
            return answer
        self._paused = False
        self._scheduler.paused = self.paused
        return Answer({"message": "Generation continues" + " once all memory is resumed" * self.paused + "."})

    def _release(self, tags: set[MemoryTag]) -> Task:
        scheduler = self._scheduler
        scheduler.paused = True
        yield from self._settle()
        self._released |= tags
        self._blank |= "weights" in tags
        if "kv_cache" in tags:
            scheduler.flush_cache()
            scheduler.retract()
        return (yield from self._keep_released())

    def _keep_released(self) -> Task:
        """Only a restart makes the command fail."""
        while self._released and (yield messages.ReleaseMemory(sorted(self._released))).error:
            pass
        return Answer({"message": "The memory is released."})

    def _resume(self, tags: set[MemoryTag]) -> Task:
        """Weights are read only once all memory is back, since a trainer sends new ones before it asks for the rest."""
        if (answer := (yield messages.ResumeMemory(sorted(tags)))).error:
            return answer
        self._released -= tags
        if self._blank and not self._released:
            if (answer := (yield messages.RefillWeights())).error:
                return Answer(error=f"{answer.error} The job has no weights. Resume again, or update them.")
            self._blank = False
        self._scheduler.paused = self.paused
        return Answer({"message": "The memory is resumed."})

    def _receive(self, call: messages.UpdateFromTrainer) -> Task:
        if not len(call.names) == len(call.dtypes) == len(call.shapes):
            return Answer(error="names, dtypes and shapes must have one entry each for every tensor.")
        if self._arriving and (self._arriving.spoiled or self._arriving.version != call.weight_version):
            yield from self._drop_arriving()
        arriving = self._arriving = self._arriving or _Arriving(call.weight_version)
        amends = self._updates > 0 and call.weight_version in (None, self._scheduler.weight_version)
        answer = yield messages.ReceiveWeights(call, next(self._numbers), amends)
        if answer.error is not None:
            logger.warning("A weight update failed, and has changed nothing. %s", answer.error)
            arriving.fault, arriving.spoiled = answer.error, True
            return answer
        if missing := answer.result["missing"]:
            arriving.fault = f"It lacks {missing} tensor(s), such as {answer.result['example']}."
            return Answer({"message": f"The update has not taken effect yet. {arriving.fault}"})
        arriving.fault = ""
        if answer.result["amendment"]:
            arriving.version = self._scheduler.weight_version
            if self._paused:  # more may follow, and each load reads all weights
                return Answer({"message": "These tensors take effect when generation continues."})
        return (yield from self._load(None, arriving.version, call.abort_all_requests))

    def _load(self, folder: str | None, version: str | None, aborts: bool = False) -> Task:
        scheduler, start = self._scheduler, time.monotonic()
        scheduler.paused = True
        yield from self._settle()
        if "weights" in self._released:
            answer = Answer(error='The weights\' memory is released. Resume the tag "weights" first.')
        elif folder is None and self._arriving and self._arriving.spoiled:
            answer = Answer(error=self._arriving.fault)
        else:
            answer = yield messages.LoadWeights(folder, next(self._numbers))
        self._arriving = None
        if answer.error is None:
            loaded = msgspec.convert(answer.result, Loaded)
            self.files, self.stamps = loaded.files, dict(enumerate(loaded.stamps))
            self._updates += 1
            self._blank = False
            scheduler.weight_version = version or f"update-{self._updates}"
            if aborts:
                scheduler.abort_all()
            scheduler.flush_cache()
            scheduler.retract()
            scheduler.counters["weight_updates"] += 1
            logger.info("Loaded weights of version %r in %.1f s.", scheduler.weight_version, time.monotonic() - start)
            answer = Answer({"message": "The weights are updated."})
        else:
            answer = Answer(error=f"{answer.error} The job keeps version {scheduler.weight_version!r}.")
        scheduler.paused = self.paused
        # Not awaited, since it can wait for a restart. Commands keep their order.
        scheduler.commands.send(messages.DiscardWeights(), lambda _: None)
        return answer

    def _settle(self) -> Generator[WeightCommand, Answer, None]:
        """Once paused: until no step in flight has tokens. A restart ends them too."""
        if self._scheduler.planner is not None:
            yield messages.Settle()

    def _drop_arriving(self) -> Generator[WeightCommand, Answer, None]:
        arriving, self._arriving = self._arriving, None
        if arriving is not None:
            yield messages.DiscardWeights()
