"""The real API process in front of a scripted scheduler, over the real sockets."""

import json
import socket
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

import anthropic
import httpx
import msgspec
import openai
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from moesaic.config.job import Job
from moesaic.config.layout import Layout
from moesaic.config.settings import Settings
from moesaic.config.vocabulary import byte_alphabet
from moesaic.models.families import read_model_spec
from moesaic.protocol.requests import Abort, Call, GroupLoad, Output, Outputs, Reply, Status, Submit, ToScheduler
from moesaic.protocol.sampling import TokenLogprobs, pack_logprobs
from moesaic.protocol.steps import Capacity, unpack
from moesaic.protocol.transport import Hub

# Token n below 256 is byte n, so every character outside ASCII arrives in pieces.
ADDED = ("<s>", "</s>", "<think>", "</think>", "<tool_call>", "</tool_call>")
BOS, EOS = 256, 257
CONTEXT = 200_000
TEMPLATE = (
    "{{ bos_token }}{% if tools %}[tools]{{ tools | tojson }} Call with <tool_call>.{% endif %}"
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}"
    "{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>\n{% endif %}{% endif %}"
)
CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": CONTEXT,
    "eos_token_id": EOS,
}


def byte_tokenizer(added=ADDED):
    tokenizer = Tokenizer(models.BPE({letter: byte for byte, letter in byte_alphabet().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(added))
    return tokenizer


def write_checkpoint(folder, template=TEMPLATE, added=ADDED):
    """Everything but weights, with the tokenizer described as DeepSeek describes its own."""
    byte_tokenizer(added).save(str(folder / "tokenizer.json"))
    described = {
        "tokenizer_class": "LlamaTokenizerFast",
        "add_bos_token": True,
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(described))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_p": 0.95}))
    return folder


def make_job(folder, **settings):
    settings = Settings(model=str(folder), served_model_name="stand-in", **settings)
    return Job(settings=settings, model=read_model_spec(folder), layout=Layout(2, 2), model_dir=str(folder))


def until(condition, seconds=60, pause=0.01):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
    return value


def logprobs_of(token, top):
    """A token's log-probability is minus a hundredth of its id, and the likeliest are "A", "B" and so on."""
    return TokenLogprobs(-token / 100, [65 + rank for rank in range(top)], [-0.1 * (rank + 1) for rank in range(top)])


class Scheduler(threading.Thread):
    """Answers every request with `script`, `burst` tokens a step. Without a script it says "x" for ever."""

    def __init__(self, address, ready=True):
        super().__init__(daemon=True)
        self.hub = Hub(address, ToScheduler)
        self.ready = self.has_loaded = ready
        self.open, self.to_broadcast, self.stopping = {}, [], False
        self.reset()
        self.start()

    def reset(self):
        self.script, self.burst, self.paused, self.refusal = None, 1, False, None
        self.requests, self.aborted, self.actions = [], [], []
        self.result = {}  # of every call

    def say(self, text):
        self.script = [*byte_tokenizer().encode(text).ids, EOS]

    def run(self):
        name = None
        while not self.stopping:
            while self.hub.poll(0.001 if self.open else 0.02):
                name, message = self.hub.receive()
                self.hear(name, message)
            while self.to_broadcast:
                self.hub.send(name, self.to_broadcast.pop())
            if self.open and not self.paused:
                self.hub.send(name, Outputs([self.step(*entry) for entry in list(self.open.values())]))
        self.hub.close()

    def hear(self, name, message):
        if isinstance(message, Submit):
            self.requests += message.requests
            self.open |= {request.id: (request, []) for request in message.requests}
        elif isinstance(message, Abort):
            self.aborted += [request for request in message.ids if self.open.pop(request, None)]
        elif isinstance(message, Call):
            self.actions.append(message.action)
            self.hub.send(name, Reply(message.id, self.status(), result=self.result))

    def status(self):
        self.has_loaded |= self.ready
        capacity = Capacity(page_size=16, pages=100, rows=8, step_tokens=64, context_length=CONTEXT)
        return Status(
            ready=self.ready,
            capacity=capacity if self.has_loaded else None,
            loads=[GroupLoad(dp_rank=n, running=n + 1, waiting=3, used_pages=25, cached_pages=5) for n in range(2)],
            counters={"prompt_tokens": 200, "cached_tokens": 50, "generated_tokens": 7, "preemptions": 1},
        )

    def step(self, request, made):
        sampling, first = request.sampling, not made
        output = Output(request.id, [], cached_tokens=int(first), timing=(0.5, 2.0) if first else None)
        if self.refusal:
            output = Output(request.id, [], "error", failure=self.refusal, message="Refused by the script.")
        while output.finish_reason is None and len(output.token_ids) < self.burst:
            made.append(self.script[len(made)] if self.script else ord("x"))
            output.token_ids.append(made[-1])
            if made[-1] in (EOS, *(sampling.stop_token_ids or ())):
                output.finish_reason = "stop"
            elif len(made) == sampling.max_tokens:
                output.finish_reason = "length"
        if sampling.logprobs is not None:
            output.logprobs = [logprobs_of(token, sampling.logprobs) for token in output.token_ids]
        if first and sampling.prompt_logprobs is not None:
            later = unpack(request.token_ids).tolist()[1:]
            output.prompt_logprobs = pack_logprobs([logprobs_of(token, sampling.prompt_logprobs) for token in later])
        if output.finish_reason:
            del self.open[request.id]
        return output


class Server:
    def __init__(self, folder, ready=True, limits=None, **settings):
        """`limits` replaces figures of `frontend/limits.py`."""
        self.scheduler = Scheduler("tcp://127.0.0.1:*", ready)
        self.log = folder / "api.log"
        job = make_job(write_checkpoint(folder), **settings)
        with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener, self.log.open("w") as log:
            self.port = listener.getsockname()[1]
            arguments = [msgspec.json.encode(job), self.scheduler.hub.address, str(listener.fileno())]
            self.process = subprocess.Popen(
                [sys.executable, "-c", _RUN_API, *arguments, json.dumps(limits or {})],
                pass_fds=[listener.fileno()],
                stderr=log,
                cwd=Path(__file__).parents[2],
            )
        certificate = settings.get("ssl_certfile")
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self.port}"
        verify = ssl.create_default_context(cafile=certificate) if certificate else True
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=verify)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0)
        until(lambda: self.http.get("/ready" if ready else "/health").status_code == 200)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        self.scheduler.stopping = True
        self.scheduler.join()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()


def events_of(response):
    """The JSON events of a finished stream."""
    payloads = [line.removeprefix("data: ") for line in response.text.split("\n") if line.startswith("data: ")]
    assert payloads[-1] == "[DONE]"
    return [json.loads(payload) for payload in payloads[:-1]]


_RUN_API = """
import logging, socket, sys, msgspec
from moesaic.config.job import Job
from moesaic.frontend import limits
vars(limits).update(msgspec.json.decode(sys.argv[4]))
from moesaic.server.main import run_api
logging.basicConfig(level=logging.INFO)
run_api(msgspec.json.decode(sys.argv[1], type=Job), sys.argv[2], socket.socket(fileno=int(sys.argv[3])))
"""
