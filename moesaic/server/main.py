"""The API process."""

import asyncio
import contextlib
import functools
import gc
import ipaddress
import logging
import resource
import signal
import socket
import sys
import time
from types import FrameType
from typing import Any, cast

import uvicorn

from moesaic.config.job import Job
from moesaic.frontend import limits
from moesaic.frontend.errors import EngineError
from moesaic.frontend.input_processor import InputProcessor
from moesaic.protocol.control import PROGRESS_LOG
from moesaic.protocol.requests import FromScheduler
from moesaic.protocol.transport import Link
from moesaic.server.connections import Connection
from moesaic.server.engine import Engine
from moesaic.server.metrics import status_line
from moesaic.server.rejections import Rejections
from moesaic.server.routes import Api
from moesaic.server.threads import Threads

_STATUS_LINE_SECONDS = 5

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    drain_seconds: float
    deadline: float | None = None  # for open requests, once a signal has come

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        drains = sig == signal.SIGTERM and self.deadline is None
        self.deadline = time.monotonic() + (self.drain_seconds if drains else 0)


async def _keep_time(engine: Engine) -> None:
    before, since = engine.status, time.monotonic()
    while True:
        engine.tick()
        await asyncio.sleep(1)
        if (seconds := time.monotonic() - since) >= _STATUS_LINE_SECONDS:
            if line := status_line(before, engine.status, seconds):
                log.info(line)
            before, since = engine.status, since + seconds


async def _pause() -> None:
    logging.getLogger(PROGRESS_LOG).debug("Alive.")
    await asyncio.sleep(0.05)


async def _stop_when_told(server: _Server, engine: Engine) -> None:
    """Serve until a signal or the job's failure. While draining, health checks answer and new requests get 503."""
    while server.deadline is None and not engine.failed:
        await _pause()
    engine.closing = engine.closing or "The server is shutting down."
    while not engine.idle and time.monotonic() < (server.deadline or 0):
        await _pause()
    engine.fail_all(EngineError(engine.closing, 503))
    server.should_exit = True


async def _serve(input_processor: InputProcessor, scheduler_address: str, listener: socket.socket) -> None:
    engine = Engine(Link(scheduler_address, b"api", FromScheduler))
    threads, rejections, settings = Threads(), Rejections(engine.stats.rejected), input_processor.job.settings
    loopback = ipaddress.ip_address(listener.getsockname()[0]).is_loopback
    config = uvicorn.Config(
        Api(input_processor, engine, threads, loopback).app(rejections),
        http=cast(Any, functools.partial(Connection, rejections)),
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",  # its warnings are about malformed requests, which we log at a bounded rate
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=4096,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    server = _Server(config)
    server.drain_seconds = input_processor.job.settings.drain_timeout
    try:
        async with asyncio.TaskGroup() as tasks:
            chores = [tasks.create_task(_keep_time(engine)), tasks.create_task(_stop_when_told(server, engine))]
            await server.serve([listener])
            for chore in chores:
                chore.cancel()
    finally:
        threads.close()
        engine.close()


def run_api(job: Job, scheduler_address: str, listener: socket.socket) -> None:
    """Serve until told to stop. SIGTERM lets open requests finish; a second one, or SIGINT, ends them."""
    input_processor = InputProcessor(job)
    if input_processor.tokenizer is not None:
        input_processor.chat_template.compile()
    # Each stream is a descriptor, and the usual soft limit is 1,024.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Connections inherit this: the kernel drops one whose client has vanished, or takes none of what it is sent.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.UNREAD_SECONDS * 1000)
    sys.setswitchinterval(0.001)  # how long a thread that prepares a huge request can keep the loop waiting
    gc.set_threshold(10_000)  # or parsing one large body sets off many collections, each over all of it
    gc.freeze()  # or every full collection walks the imported modules, and pauses all streams
    with asyncio.Runner(loop_factory=uvicorn.Config("", log_config=None).get_loop_factory()) as runner:
        runner.run(_serve(input_processor, scheduler_address, listener))
