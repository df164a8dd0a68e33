"""A sandbox process. The kernel ends it when it passes a limit, and its client sees the socket close.

It has one thread, so it can fork. A fork shares the vocabulary and the compiled grammar until it writes to them.
"""

import contextlib
import gc
import os
import re
import resource
import signal
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from moesaic.config.vocabulary import Pieces, VocabularyFiles, parse_vocabulary
from moesaic.sandbox import messages
from moesaic.sandbox.messages import LENGTH, Advance, Check, Compile, Fork, Order, Result, Vocabulary

_NICENESS = 5  # where cores are short, the steps come first


class _Tokens:
    """What llguidance asks of a tokenizer. Every token but EOS is plain text, as the API's grammars expect."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, descriptor: int) -> None:
        content = os.pread(descriptor, os.fstat(descriptor).st_size, 0)
        os.close(descriptor)
        self._tokenizer = parse_vocabulary(msgspec.msgpack.decode(content, type=VocabularyFiles))
        pieces = Pieces(self._tokenizer)
        self.tokens = [pieces[token] for token in range(vocabulary.size)]
        self.special_token_ids = list(vocabulary.eos_token_ids)
        self.eos_token_id = vocabulary.eos_token_ids[0]

    def __call__(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)


class _Sandbox:
    _vocabulary: LLTokenizer
    _matcher: LLMatcher

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._decoder: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)
        self._confined = False
        self._forked_mib = 0

    def serve(self) -> None:
        """Until the client hangs up."""
        with contextlib.suppress(ConnectionError):
            while True:
                length, descriptors, _, _ = socket.recv_fds(self._connection, LENGTH.size, 1)
                length += self._read(LENGTH.size - len(length))
                self._obey(self._decoder.decode(self._read(*LENGTH.unpack(length))), descriptors)
        self._connection.close()

    def _obey(self, order: Order, descriptors: list[int]) -> None:
        match order:
            case Vocabulary():
                tokens = TokenizerWrapper(_Tokens(order, descriptors[0]))
                self._vocabulary = LLTokenizer(tokens, eos_token=list(order.eos_token_ids))
            case Fork():
                self._fork(socket.socket(fileno=descriptors[0]))
            case Check(grammar):
                self._confine()
                with _time_limit(messages.COMPILE_SECONDS):
                    problem = LLMatcher.validate_grammar(grammar)
                self._answer(Result(error=_cause(problem) if problem else None))
            case Compile(grammar):
                self._confine()
                with _time_limit(messages.COMPILE_SECONDS):
                    self._matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
                _limit_memory(messages.REQUEST_MIB)
                with _time_limit(messages.TOKEN_SECONDS):
                    self._matcher.compute_bitmask()  # every fork starts with this one
            case Advance(tokens, drafts):
                start = time.thread_time()
                # After a preemption, `tokens` is all the output so far.
                with _time_limit(messages.TOKEN_SECONDS * (1 + len(drafts) + len(tokens) // 1000)):
                    masks, error = self._advance(tokens, drafts)
                grown_mib = (_memory_bytes() >> 20) - self._forked_mib
                self._answer(Result(b"".join(masks), time.thread_time() - start, error, grown_mib))

    def _advance(self, tokens: list[int], drafts: list[int]) -> tuple[list[bytes], str | None]:
        matcher = self._matcher
        matcher.consume_tokens(tokens)
        masks = [matcher.compute_bitmask()]
        if matcher.is_error():
            return [], _cause(matcher.get_error())
        if drafts:
            matcher = matcher.deep_copy()  # not every grammar can be rolled back
        for draft in drafts:
            if not matcher.consume_token(draft):
                break
            masks.append(matcher.compute_bitmask())
            if matcher.is_error():
                return [], _cause(matcher.get_error())
        return masks, None

    def _fork(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):  # with no process to spare, the client sees its socket close
            if os.fork() == 0:
                self._connection, connection = connection, self._connection
                self._forked_mib = _memory_bytes() >> 20
        connection.close()

    def _confine(self) -> None:
        """Comes before the first look at a user's grammar."""
        if not self._confined:
            self._confined = True
            os.nice(_NICENESS)
            _limit_memory(messages.COMPILE_MIB)
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a panic would quote the request

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (part := self._connection.recv(size - len(data), socket.MSG_WAITALL)):
                raise ConnectionResetError
            data += part
        return data

    def _answer(self, result: Result) -> None:
        payload = msgspec.msgpack.encode(result)
        self._connection.sendall(LENGTH.pack(len(payload)) + payload)


def _cause(error: str) -> str:
    """llguidance's message, without its excerpt of our grammar or its dump of the parser."""
    return re.sub(r"^at \d+\(\d+\): ", "", re.split(r"\n *\d+ \| |\n<state>", error)[0]).strip()[:400]


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """SIGPROF has no handler, so it ends the process even in native code."""
    signal.setitimer(signal.ITIMER_PROF, seconds)
    yield
    signal.setitimer(signal.ITIMER_PROF, 0)


def _memory_bytes() -> int:
    with open("/proc/self/statm", "rb", buffering=0) as sizes:
        return int(sizes.read(64).split()[0]) * resource.getpagesize()


def _limit_memory(more_mib: int) -> None:
    size = _memory_bytes() + more_mib * 2**20
    most = resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, (size if most == resource.RLIM_INFINITY else min(size, most), most))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a Ctrl-C that the client handles must not fail its next request
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # some containers forbid it
        Path("/proc/self/oom_score_adj").write_text("1000")  # when memory runs out, the kernel takes these first
    gc.freeze()  # or a fork's first collection copies every page of the modules
    _Sandbox(socket.socket(fileno=int(sys.argv[1]))).serve()
    with contextlib.suppress(ChildProcessError):
        os.wait()  # for all of its forks: in a container, nobody may be there to reap an orphan
    os._exit(0)
