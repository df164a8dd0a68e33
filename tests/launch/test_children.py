"""What a supervisor learns of a child that has died or frozen."""

import copy
import os
import signal
import threading
import time
from pathlib import Path

import msgspec
import pytest

import moesaic
from moesaic.launch.children import Child
from moesaic.protocol.control import ExitReport
from tests.launch.jobs import wait_for


def as_the_package(name, call):
    """`call`, behind a frame that a stack dump shows as the package's own."""
    names = {"call": call}
    exec(compile(f"def {name}(): call()", str(Path(moesaic.__file__).with_name("made_up.py")), "exec"), names)
    return names[name]


def start(body):
    """A child with idle threads beside its main one, as a worker has. Returns once `body` has said that it runs."""
    reader, writer = os.pipe()

    def with_threads():
        for _ in range(6):
            threading.Thread(target=as_the_package("copy_pages", threading.Event().wait), daemon=True).start()
        body(lambda: os.write(writer, b"x"))

    child = Child("rank 0", with_threads, "error")
    os.close(writer)
    assert os.read(reader, 1)
    os.close(reader)
    return child


def nested(depth, call):
    return nested(depth - 1, call) if depth else call()


@pytest.mark.parametrize(("state", "depth"), [("running", 0), ("stopped", 0), ("running", 150)])
def test_the_place_is_that_of_the_main_thread(state, depth):
    def busy(announce):
        announce()
        while True:  # frames come and go, so any other thread would read a stack that changes under it
            copy.deepcopy({"a": [1, {"b": (2, [3])}]})

    for _ in range(40):
        child = start(lambda announce: nested(depth, as_the_package("step", lambda: busy(announce))))
        if state == "stopped":
            child.send_signal(signal.SIGSTOP)
            wait_for(lambda child=child: child.stopped, interval=0.001)
        found = child.exit_report().state
        child.ask_for_stack()
        child.wait_for_stack(time.monotonic() + 60)
        place = child.place()
        child.close()
        assert (found, place) == (state, "step (made_up.py:1)")


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_the_place_of_a_crash_is_that_of_the_thread_that_crashed(in_a_thread):
    crash = as_the_package("crash", lambda: signal.raise_signal(signal.SIGSEGV))

    def body(announce):
        announce()
        thread = threading.Thread(target=crash)
        (thread.start if in_a_thread else thread.run)()
        time.sleep(60)

    child = start(body)
    child.wait(60)
    report = child.exit_report()
    child.close()
    assert (report.cause, report.place) == ("was killed by SIGSEGV", "crash (made_up.py:1)")


def test_a_worker_that_is_killed_while_it_writes_its_verdict_has_still_been_killed():
    def body():
        child._verdict.write(msgspec.msgpack.encode(ExitReport(state="raised", traceback="x" * 9000))[:4096])
        os.kill(os.getpid(), signal.SIGKILL)

    child = Child.__new__(Child)  # so that the forked body finds it
    child.__init__("rank 0", body, "error")
    child.wait(60)
    assert child.exit_report().cause.startswith("was killed by SIGKILL")
    child.close()
