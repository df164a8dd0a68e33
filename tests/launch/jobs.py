"""Starts real jobs, talks to them over HTTP, and checks that they leave no process behind."""

import contextlib
import ctypes
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
import uuid

import psutil

PYTHON = sys.executable
SERVE = [PYTHON, "-m", "moesaic", "serve"]
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
SMALL = ["--port", "0", "--device", "cpu", "--max-total-tokens", "4096"]
PATIENCE = 400 if os.path.exists("/dev/nvidiactl") else 120  # a GPU compiles its kernels first
# Below the ports that the kernel hands out, or another job could get one before the test's own has bound it.
_FIRST_PORT = 20000 + 800 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_PORTS = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 800, 8))  # each DP group's events take the next port


def free_port():
    for port in itertools.islice(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError(f"The tests' ports, from {_FIRST_PORT} up, are all in use.")


def wait_for(condition, explain=lambda: "timed out", interval=0.05):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, explain()
        time.sleep(interval)
    return result


class Jobs:
    """The commands of one job. They share a log."""

    def __init__(self, folder):
        self.commands = []
        self.url = None
        self._log, self._mark = folder / "log", uuid.uuid4().hex
        self._scratch = tempfile.TemporaryDirectory()  # a killed job cannot remove its sockets
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def start(self, *command, **environment):
        environment = os.environ | {key: str(value) for key, value in environment.items()}
        environment |= {"TEST_JOB": self._mark, "TMPDIR": self._scratch.name}
        with self._log.open("ab") as log:
            process = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        self.commands.append(process)
        return process

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, pattern):
        def found():
            alive = any(command.poll() is None for command in self.commands)
            match = re.search(pattern, self.log)
            assert match or alive, self.log
            return match

        return wait_for(found, lambda: self.log)

    def wait_until_ready(self):
        self.url = self.wait_for_log(r"Ready at (\S+)\.\n")[1]
        wait_for(lambda: self.status("/ready") == 200, lambda: self.log)

    def wait_for_exit(self):
        """The commands' exit statuses, once every process of the job is gone."""
        wait_for(lambda: all(c.poll() is not None for c in self.commands) and not self.processes(), lambda: self.log)
        return [command.returncode for command in self.commands]

    def processes(self):
        """Those that these commands started, however far down, even if they are now orphans."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_JOB") == self._mark:
                    found.append(process)
        return found

    def open(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})
        return self._opener.open(request, timeout=PATIENCE)

    def ask(self, path, body=None):
        with self.open(path, body) as response:
            return json.load(response)

    def status(self, path, body=None):
        try:
            with self.open(path, body) as response:
                return response.status
        except urllib.error.HTTPError as error:
            return error.code

    def worker(self, rank):
        return psutil.Process(self.ask("/server_info")["ranks"][rank]["pid"])

    def stream(self, prompt, max_tokens, **options):
        return Stream(self, dict(prompt=prompt, max_tokens=max_tokens, temperature=0) | options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for command in self.commands:
            command.wait()
        self._scratch.cleanup()


class Stream:
    def __init__(self, jobs, body):
        self.tokens, self.error = [], None
        self._response = jobs.open("/v1/completions", body | dict(stream=True, ignore_eos=True, return_token_ids=True))

    def read(self, tokens=None):
        """Until the stream ends, or has given this many tokens."""
        for line in self._response:
            if line.startswith(b"data: {"):
                event = json.loads(line[6:])
                self.error = event.get("error", self.error)
                self.tokens += [token for choice in event.get("choices", ()) for token in choice["token_ids"]]
                if tokens and len(self.tokens) >= tokens:
                    break
        return self.tokens


class Nodes:
    ADDRESSES = ("10.77.0.1", "10.77.0.2")

    def __init__(self, prefix):
        self.names = [f"{prefix}-{node}" for node in range(2)]

    def on(self, node):
        """A prefix that runs a command on that node. Each gets half of the cores, since each would use all it sees."""
        cores = sorted(os.sched_getaffinity(0))
        return ["ip", "netns", "exec", self.names[node], "taskset", "-c", ",".join(map(str, cores[node::2] or cores))]

    def set_link(self, state):
        self._ip("-n", self.names[1], "link", "set", "wire", state)

    def __enter__(self):
        """This thread moves to node 0, where the API is."""
        first, second = self.names
        for name in self.names:
            self._ip("netns", "add", name)
        self._ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", second)
        for name, address in zip(self.names, self.ADDRESSES, strict=True):
            self._ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("lo", "wire"):
                self._ip("-n", name, "link", "set", device, "up")
        self._home = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self._move_to(os.open(f"/run/netns/{first}", os.O_RDONLY))
        return self

    def __exit__(self, *exception):
        self._move_to(self._home)
        for name in self.names:
            self._ip("netns", "del", name)

    def _ip(self, *arguments):
        subprocess.run(["ip", *arguments], check=True)

    def _move_to(self, namespace):
        assert ctypes.CDLL(None).setns(namespace, 0) == 0
        os.close(namespace)
