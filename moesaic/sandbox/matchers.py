"""A matcher for each constrained request, each in its own process.

One process indexes the vocabulary. It is forked to compile each grammar, and that fork is forked for each request.
"""

import contextlib
import logging
import os
import resource
import select
import time
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

import msgspec

from moesaic.config.vocabulary import VocabularyFiles, read_vocabulary
from moesaic.sandbox.channel import Channel
from moesaic.sandbox.messages import (
    GRAMMAR_MIB,
    ORDINARY_MIB,
    SILENCE_SECONDS,
    TOO_COSTLY,
    Advance,
    Compile,
    Result,
    Vocabulary,
)

logger = logging.getLogger(__name__)

KEPT_GRAMMARS = 16  # that no request uses now
# Of one grammar. A request with many choices would otherwise take every core, and blow up in all of them at once.
PARALLEL_MASKS = min(8, len(os.sched_getaffinity(0)))


@dataclass(eq=False)
class _Grammar:
    channel: Channel
    requests: int = 0
    working: int = 0
    excess_mib: int = 0  # of its matchers together
    queue: deque[tuple["Matcher", Advance]] = field(default_factory=deque)


@dataclass(eq=False)
class Matcher:
    grammar: _Grammar
    channel: Channel
    result: Result | None = None  # of its last `advance`, once that is done
    deadline: float = 0.0
    excess_mib: int = 0


class Matchers:
    def __init__(self, model_dir: str, vocabulary: Vocabulary) -> None:
        self._model_dir, self._vocabulary = model_dir, vocabulary
        self._files: VocabularyFiles | None = None
        self._root: Channel | None = None
        self._grammars: dict[str, _Grammar] = {}  # the last used last
        self._working: dict[int, Matcher] = {}  # by descriptor
        self._poller = select.poll()
        self._unflushed: set[Channel] = set()

    def read_files(self) -> VocabularyFiles:
        """Once: the checkpoint's folder may be away when a request first needs them."""
        self._files = self._files or read_vocabulary(self._model_dir)
        return self._files

    def prepare(self) -> Channel:
        """Have the vocabulary indexed in the background, unless it is."""
        if self._root is not None and not self._root.alive:
            logger.warning("The process that holds the vocabulary for grammars has ended. Starting another.")
            self._root.close()
            self._root = None
        if self._root is None:
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            with contextlib.suppress(ValueError, OSError):  # each matcher is a descriptor
                resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            content = msgspec.msgpack.encode(self.read_files())
            files = open(os.memfd_create("vocabulary"), "wb")  # noqa: SIM115
            files.write(content)
            files.flush()
            self._root = Channel.spawn()
            self._root.send(self._vocabulary, files)
        return self._root

    def open(self, text: str) -> Matcher:
        """Raises OSError if there is no process or descriptor to spare."""
        grammar = self._grammars.get(text)
        if grammar is None or not grammar.channel.alive:
            root = self.prepare()
            grammar = _Grammar(root.fork())
            grammar.channel.send(Compile(text))
            self._unflushed.add(root)
        if (known := self._grammars.pop(text, grammar)) is not grammar:
            known.channel.close()
        self._grammars[text] = grammar
        matcher = Matcher(grammar, grammar.channel.fork())
        grammar.requests += 1
        self._unflushed.add(grammar.channel)
        return matcher

    def close(self, matcher: Matcher) -> None:
        grammar = matcher.grammar
        grammar.queue = deque(entry for entry in grammar.queue if entry[0] is not matcher)
        if matcher.channel.fileno() in self._working:
            self._finish(matcher, Result())
        matcher.channel.close()
        grammar.requests -= 1
        grammar.excess_mib -= matcher.excess_mib
        if not grammar.requests:
            for text in [text for text, one in self._grammars.items() if not one.requests][:-KEPT_GRAMMARS]:
                self._grammars.pop(text).channel.close()

    def advance(self, matcher: Matcher, order: Advance) -> None:
        """Its last `advance` must be done."""
        matcher.result = None
        matcher.grammar.queue.append((matcher, order))
        self._send_queued(matcher.grammar)

    def wait(self, matchers: Collection[Matcher], seconds: float) -> bool:
        """Whether these were done within that time. It takes in the results of all others too."""
        waiting, deadline = list(matchers), time.monotonic() + seconds
        self._poll(0)
        while True:
            while waiting and waiting[-1].result is not None:
                waiting.pop()
            now = time.monotonic()
            if not waiting or now >= deadline:
                break
            self._poll(min(deadline - now, 0.001) if self._unflushed else deadline - now)
        for matcher in [one for one in self._working.values() if now > one.deadline]:
            self._finish(matcher, TOO_COSTLY)
        return not waiting

    def _poll(self, seconds: float) -> None:
        for channel in self._unflushed:
            channel.flush()
        self._unflushed = {channel for channel in self._unflushed if not channel.flushed}
        for descriptor, _ in self._poller.poll(seconds * 1000):
            matcher = self._working[descriptor]
            if (result := matcher.channel.receive()) is not None:
                self._finish(matcher, result)

    def _send_queued(self, grammar: _Grammar) -> None:
        while grammar.queue and grammar.working < PARALLEL_MASKS:
            matcher, order = grammar.queue.popleft()
            grammar.working += 1
            matcher.deadline = time.monotonic() + SILENCE_SECONDS
            self._working[matcher.channel.fileno()] = matcher
            self._poller.register(matcher.channel, select.POLLIN)
            matcher.channel.send(order)
            if not matcher.channel.flushed:
                self._unflushed.add(matcher.channel)

    def _finish(self, matcher: Matcher, result: Result) -> None:
        if result is TOO_COSTLY and self._root is not None and not self._root.alive:
            result = Result(error="the process that holds the vocabulary has ended. The server's log has the cause.")
        if (more := result.grown_mib - ORDINARY_MIB - matcher.excess_mib) > 0:
            matcher.excess_mib += more
            matcher.grammar.excess_mib += more
            result = TOO_COSTLY if matcher.grammar.excess_mib > GRAMMAR_MIB else result
        matcher.result = result
        self._poller.unregister(matcher.channel)
        del self._working[matcher.channel.fileno()]
        matcher.grammar.working -= 1
        self._send_queued(matcher.grammar)
