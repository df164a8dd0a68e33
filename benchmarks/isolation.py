"""Sends costly requests to a real server, at one and at ten times their size, and times another stream meanwhile.

python -m benchmarks.isolation [--only WORD ...] [--repeats 3] [serve's flags]

The model is tiny and random, with Granite's tokenizer. Steps are paced to 20 ms, so that as on a GPU they take little
of the processor and about the same time for 1 token as for 32. The job is ended if it passes the memory cap. The exit
status is 1 if it ends, or if an input stretches the stream's longest gap past ten times its median in every repeat.
"""

import argparse
import contextlib
import functools
import http.client
import itertools
import json
import multiprocessing
import os
import resource
import runpy
import socket
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import huggingface_hub
import psutil

from moesaic.protocol.steps import StepPlan
from moesaic.protocol.transport import Link

TOKENIZER = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 49155,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 131072,
    "eos_token_id": 0,
}
# On a CPU, a step with more prompt than this is many decode steps long, whatever the prompt is.
FLAGS = "--chunked-prefill-size 32 --max-running-requests 32 --max-queued-requests 128 --max-total-tokens 131072"
KEY = "benchmark"
LETTER_A = 83
STEP_SECONDS = 0.02
MEMORY_CAP_GIB, MOST_TIMES_USUAL = 4, 10


def serve_paced():
    receive, due = Link.receive, 0.0

    def receive_in_time(link):
        nonlocal due
        if isinstance(message := receive(link), StepPlan):
            time.sleep(max(due - time.monotonic(), 0))
            due = time.monotonic() + STEP_SECONDS
        return message

    Link.receive = receive_in_time
    runpy.run_module("moesaic", run_name="__main__")


def post(port, path, body, key=KEY):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    payload = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", path, payload, {"Authorization": f"Bearer {key}"})
    return connection.getresponse()


def outcome(port, body, path="/v1/completions"):
    response = post(port, path, body)
    size = sum(map(len, iter(functools.partial(response.read, 2**20), b"")))
    return f"{response.status}" + (f", {size / 1e6:.1f} MB" if size > 1e5 else "")


def connect(port, opening=b""):
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    connection.sendall(opening)
    return connection


def reference_chain(port, scale):
    """Each schema is new, so that no result is remembered."""
    length = 1500 * scale
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    schema = {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"const": time.time()}}}
    return outcome(port, {"prompt": "Hi", "structured_outputs": {"json": schema}})


def nested_repeats(port, scale, start=""):
    return outcome(port, {"prompt": "Hi", "regex": start + "((a{1000}){1000}){1000}", "n": 8 * scale, "temperature": 0})


def header(port, scale):
    with connect(port, b"GET /v1/models HTTP/1.1\r\nCookie: ") as connection:
        connection.sendall(b"x" * 10**6)
        status = connection.recv(12)[9:].decode()
        with contextlib.suppress(ConnectionError):
            for _ in range(100 * scale - 1):
                connection.sendall(b"x" * 10**6)
    return status


def held_connections(port, scale):
    unfinished = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n{"
    for connection in [connect(port, opening) for _ in range(600 * scale) for opening in (b"", unfinished)]:
        with connection:
            while connection.recv(4096):
                pass
    return "all closed"


def prompt_of(size):
    return b'{"prompt": "%b"}' % (b"All work and no play. " * (size // 22))


def abandoned_prompts(port, scale):
    body = prompt_of(4 * 10**6)
    head = f"POST /v1/completions HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}\r\n\r\n"
    for _ in range(4 * scale):
        with connect(port, head.encode() + body):
            time.sleep(0.05)
    start = time.perf_counter()
    status = outcome(port, {"prompt": "Hi", "max_tokens": 1, "user": "x" * 100_000})
    return f"the next is a {status} in {time.perf_counter() - start:.2f} s"


def scored_stream(port, scale):
    sampling = {"max_new_tokens": 400 * scale, "ignore_eos": True}
    body = {"text": "Hi", "sampling_params": sampling, "stream": True, "return_logprob": True, "top_logprobs_num": 20}
    return outcome(port, body, "/generate")


def scored_prompts(port, scale):
    body = {"prompt": [[100 + n for n in range(290)]] * scale, "n": 128, "echo": True, "logprobs": 20, "max_tokens": 0}
    return outcome(port, body)


def too_many_choices(port, scale):
    return outcome(port, {"prompt": ["Hi"] * 2 * scale, "n": 100, "temperature": 0})


def wrong_keys(port, scale):
    return ", ".join({str(post(port, "/generate", {}, "no").status) for _ in range(70 * scale)})


def costly_stops(port, scale):
    """Every token leaves the stream with the start of a stop string, which all the others begin to match too."""
    stops = [f"a{n:255}" for n in range(31)] + ["a" * 255 + "b"]
    body = {"prompt": "Hi", "n": 16, "max_tokens": 40 * scale, "stop": stops, "temperature": 0}
    return outcome(port, body | {"logit_bias": {LETTER_A: 100}})


def chat(port, **fields):
    return outcome(port, {"messages": [{"role": "user", "content": "Hi"}]} | fields, "/v1/chat/completions")


INPUTS = {
    "nothing": lambda port, scale: time.sleep(3 * scale) or "",
    "a chain of 1,500 $refs": reference_chain,
    "nested repeats in a regex, n 8": nested_repeats,
    "the same after a first token": functools.partial(nested_repeats, start="[bc]"),
    "a header of 100 MB": header,
    "600 idle connections and 600 unfinished bodies": held_connections,
    "a prompt of 16 MB": lambda port, scale: outcome(port, prompt_of(16 * 10**6 * scale)),
    "4 abandoned prompts of 4 MB": abandoned_prompts,
    "echo with logprobs 20, 37,000 tokens": scored_prompts,
    "15 MB of empty lists": lambda port, scale: outcome(port, b'{"user": [%b[]]}' % (b"[]," * 5 * 10**6 * scale)),
    "a /generate stream of 400 tokens with logprobs": scored_stream,
    "prompts times n of 200, above all places": too_many_choices,
    "70 wrong keys": wrong_keys,
    # At ten times their size, these are just within the limits on a body.
    "200,000 token ids": lambda port, scale: outcome(port, {"prompt": [1000] * 200_000 * scale}),
    "5,000 messages": lambda port, scale: chat(port, messages=[{"role": "user", "content": "Hi " * 30}] * 5000 * scale),
    "a choice of 1.5 MB": lambda port, scale: chat(port, structured_outputs={"choice": ["." * 1_500_000 * scale]}),
    "32 stop strings of 256 characters, n 16": costly_stops,
}


def watch_stream(port, pipe):
    """In a process of its own, which making a large request cannot pause. Sends back the gaps between chunks."""
    body = {"prompt": "Hi", "max_tokens": 60_000, "ignore_eos": True, "stream": True, "return_token_ids": True}
    body["temperature"] = 0
    times = []
    for line in post(port, "/v1/completions", body):
        if line.startswith(b'data: {"id"'):
            times.append(time.perf_counter())
            if len(times) == 20:
                pipe.send("flowing")
            elif pipe.poll():
                return pipe.send([after - before for before, after in itertools.pairwise(times[19:])])


def gaps_beside(port, work):
    near, far = multiprocessing.Pipe()
    watcher = multiprocessing.get_context("spawn").Process(target=watch_stream, args=(port, far), daemon=True)
    watcher.start()
    far.close()
    near.recv()
    start = time.perf_counter()
    result = work()
    seconds = time.perf_counter() - start
    time.sleep(0.3)
    near.send("stop")
    gaps = near.recv()
    watcher.join()
    return result, seconds, gaps


class MemoryCap(threading.Thread):
    def __init__(self, job):
        super().__init__(daemon=True)
        self.job, self.peak = job, 0
        self.start()

    def run(self):
        while self.job.poll() is None:
            total = 0
            with contextlib.suppress(psutil.Error):
                for process in (self.job, *self.job.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        total += process.memory_full_info().pss
            self.peak = max(self.peak, total)
            if total > MEMORY_CAP_GIB * 2**30:
                self.job.kill()
            time.sleep(0.5)


@contextlib.contextmanager
def server(flags):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(CONFIG))
        Path(folder, "tokenizer.json").symlink_to(huggingface_hub.hf_hub_download(TOKENIZER, "tokenizer.json"))
        Path(folder, "chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
        ours = f"--load-format dummy --port {port} --api-key {KEY} --max-restarts 0 --log-level warning {FLAGS}"
        command = [sys.executable, "-m", "benchmarks.isolation", "serve", folder, *ours.split(), *flags]
        with psutil.Popen(command, env={"OMP_NUM_THREADS": "1"} | dict(os.environ)) as job:
            job.rlimit(psutil.RLIMIT_DATA, (MEMORY_CAP_GIB * 2**30,) * 2)  # for what grows between two samples
            try:
                while job.poll() is None:
                    with contextlib.suppress(ConnectionError):
                        if outcome(port, {"prompt": "Hi", "regex": "Hi"}) == "200":
                            break
                    time.sleep(0.5)
                yield port, job
            finally:
                job.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", nargs="+", default=[""], help="the inputs whose names hold one of these")
    parser.add_argument("--repeats", type=int, default=3, help="the most runs of an input that misses the bound")
    args, flags = parser.parse_known_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    missed = []
    with server(flags) as (port, job):
        cap = MemoryCap(job)
        for (name, send), scale in itertools.product(INPUTS.items(), (1, 10)):
            if not any(word in name for word in args.only):
                continue
            for _ in range(args.repeats):
                usual = statistics.median(gaps_beside(port, lambda: time.sleep(0.5))[2])
                cap.peak = 0
                result, seconds, gaps = gaps_beside(port, functools.partial(send, port, scale))
                print(
                    f"{name}, x{scale}: {result} after {seconds:.2f} s | usual gap {usual * 1000:.1f} ms, longest "
                    f"{max(gaps) * 1000:.0f} ms ({max(gaps) / usual:.1f} times) | {cap.peak / 2**30:.2f} GiB | "
                    f"load {os.getloadavg()[0]:.1f}",
                    flush=True,
                )
                if max(gaps) <= MOST_TIMES_USUAL * usual:
                    break
            else:
                missed.append(f"{name}, x{scale}")
    sys.exit(f"Over {MOST_TIMES_USUAL} times the usual gap: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    serve_paced() if sys.argv[1:2] == ["serve"] else main()
