"""Bad requests, keys, and clients that leave or stop reading."""

import asyncio
import json
import random
import socket
from collections import Counter

import httpx
import pytest
from starlette.responses import Response

from moesaic.config.settings import Settings
from moesaic.frontend import limits
from moesaic.server.guard import Guard
from moesaic.server.rejections import Rejections
from tests.server.stand_in import CONTEXT, until

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HI = {"prompt": "Hi"}
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}


def schema(value):
    return HELLO | {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": value}}}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        (COMPLETE, b"{", 400, "not valid JSON"),
        (COMPLETE, b"[]", 400, "JSON object"),
        (COMPLETE, b'{"prompt": "a", "guided_json": {}}', 400, "Use structured_outputs"),
        (COMPLETE, b'{"prompt": "\xff"}', 400, "UTF-8"),
        (COMPLETE, b'{"prompt": "\\ud800"}', 400, "not valid JSON"),
        (COMPLETE, b'{"prompt": "a", "temperature": NaN}', 400, "not valid JSON"),
        (COMPLETE, b'{"user": ' + b"[" * 70 + b"]" * 70 + b"}", 400, "nested"),
        pytest.param(COMPLETE, b"[" * 100_000, 400, "nested", id="very deep"),
        pytest.param(COMPLETE, b" " * (limits.BODY_BYTES + 1), 413, "16 MiB", id="huge"),
        (COMPLETE, {}, 400, "prompt"),
        (COMPLETE, {"prompt": []}, 400, "empty"),
        (COMPLETE, {"prompt": [1, "a"]}, 400, "mixes"),
        (COMPLETE, {"prompt": [272]}, 400, "0 to 271"),
        (COMPLETE, {"prompt": [-1]}, 400, "holds -1"),
        (COMPLETE, {"prompt": [[1], [2**70]]}, 400, "0 to 271"),
        (COMPLETE, {"prompt": ["a"] * 100, "n": 100}, 400, "2048"),
        (COMPLETE, HI | {"max_tokens": CONTEXT}, 400, "maximum context length"),
        (COMPLETE, HI | {"max_tokens": -1}, 400, "max_tokens"),
        (COMPLETE, HI | {"temperature": -1}, 400, "temperature"),
        (COMPLETE, HI | {"temperature": "hot"}, 400, "temperature"),
        (COMPLETE, HI | {"temprature": 1}, 400, "Did you mean temperature?"),
        (COMPLETE, HI | {"seed": 2**64}, 400, "seed"),
        (COMPLETE, HI | {"best_of": 2}, 400, "best_of is not supported"),
        (COMPLETE, HI | {"suffix": "end"}, 400, "suffix is not supported"),
        (COMPLETE, HI | {"n": 129}, 400, "n is not valid"),
        (COMPLETE, HI | {"logprobs": 21}, 400, "logprobs"),
        (COMPLETE, HI | {"stop": ["a"] * 33}, 400, "stop"),
        (COMPLETE, HI | {"logit_bias": {"999": 1}}, 400, "logit_bias"),
        (COMPLETE, HI | {"stop_token_ids": [999]}, 400, "stop_token_ids"),
        (COMPLETE, HI | {"regex": "("}, 400, "cannot be enforced"),
        (COMPLETE, HI | {"regex": "a", "ignore_eos": True}, 400, "ignore_eos"),
        (COMPLETE, HI | {"model": "other"}, 404, "'stand-in'"),
        (CHAT, {"messages": []}, 400, "messages"),
        (CHAT, {"messages": [{"content": "a"}]}, 400, "role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "text parts"),
        (CHAT, {"messages": [{"role": "User", "content": "a"}]}, 400, "not 'User'"),
        (CHAT, HELLO | {"tool_choice": "required"}, 400, "tool_choice"),
        (CHAT, HELLO | {"tools": [{"type": "function"}]}, 400, "tools[0]"),
        (CHAT, HELLO | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "cannot render"),
        (CHAT, schema({"type": "nonsense"}), 400, "cannot be enforced"),
        (CHAT, schema({"type": "array", "uniqueItems": True}), 400, "uniqueItems"),
        (CHAT, schema({"const": "a" * limits.GRAMMAR_BYTES}), 400, "256 KiB"),
        ("/generate", {"text": "a", "sampling_params": {"ebnf": "x"}}, 400, "ebnf is not supported"),
        ("/detokenize", {"tokens": [-1]}, 400, "0 to 271"),
        ("/nowhere", {}, 404, "/nowhere"),
        ("/v1/models", {}, 405, "POST"),
    ],
)
def test_a_bad_request_is_told_why(server, path, body, status, words):
    response = server.http.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"} and words in error["message"]
    assert server.scheduler.requests == []


@pytest.mark.parametrize("rank", ["2", "-1", "one"])
def test_a_bad_dp_rank(server, rank):
    assert server.http.post(COMPLETE, json=HI, headers={"X-Data-Parallel-Rank": rank}).status_code == 400


def test_a_body_without_a_length_is_capped_too(server):
    assert server.http.post(COMPLETE, content=iter([b" " * 2**20] * 17)).status_code == 413


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("failure", "status"), [("overloaded", 503), ("invalid", 400), ("internal", 500)])
def test_the_schedulers_refusal_sets_the_status(server, stream, failure, status):
    server.scheduler.refusal = failure
    response = server.http.post(COMPLETE, json=HI | {"stream": stream})
    assert (response.status_code, response.json()["error"]["message"]) == (status, "Refused by the script.")
    assert ("retry-after" in response.headers) == (status == 503)


def send_and_ignore(server, body):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", server.port))
    payload = json.dumps(body)
    connection.sendall(
        f"POST {COMPLETE} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(payload)}\r\n\r\n{payload}".encode()
    )
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("queued", [False, True])
def test_leaving_aborts(server, stream, queued):
    server.scheduler.paused = queued
    with send_and_ignore(server, HI | {"stream": stream, "n": 2, "max_tokens": 100_000}):
        until(lambda: len(server.scheduler.open) == 2)
    until(lambda: len(server.scheduler.aborted) == 2)


def test_a_client_that_stops_reading_is_dropped(server):
    server.scheduler.burst = 16
    with send_and_ignore(server, HI | {"stream": True, "logprobs": 20, "max_tokens": CONTEXT - 3}) as connection:
        until(lambda: server.scheduler.aborted)
        received = b""
        while b"[DONE]" not in received:
            received = received[-400:] + connection.recv(2**20)
    assert b"tokens behind" in received


@pytest.mark.parametrize(
    ("keys", "loopback", "statuses"),
    [  # Statuses for no key, a wrong key, the API key and the admin key: on an ordinary route, then on an admin route.
        ({}, True, [200] * 8),
        ({}, False, [200] * 4 + [403] * 4),
        ({"api_key": "user"}, True, [401, 401, 200, 401] * 2),
        ({"api_key": "user"}, False, [401, 401, 200, 401] + [403] * 4),
        ({"admin_api_key": "admin"}, False, [200] * 4 + [401, 401, 401, 200]),
        ({"api_key": "user", "admin_api_key": "admin"}, True, [401, 401, 200, 200, 401, 401, 403, 200]),
    ],
)
def test_keys(keys, loopback, statuses):
    guard = Guard(
        Response(),
        Settings(model="m", **keys),
        loopback,
        Rejections(Counter()),
        public={"/health"},
        admin={"/admin"},
        paths=(),
    )
    headers = [{}, *({"Authorization": f"Bearer {key}".encode()} for key in ("usér", "user", "admin"))]

    async def ask():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(guard), base_url="http://test") as client:
            paths = ("/health", "/other", "/admin")
            return [(await client.get(path, headers=one)).status_code for path in paths for one in headers]

    assert asyncio.run(ask()) == [200] * 4 + statuses


def mutated(value, rng):
    """`value` with one part replaced by something odd, or left out."""
    if isinstance(value, dict | list) and value and rng.random() < 0.85:
        copy = value.copy()
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        copy[key] = mutated(value[key], rng)
        if rng.random() < 0.1:
            del copy[key]
        return copy
    return rng.choice([None, True, 0, -1, 1, 2**63, 1e300, 0.5, "", "é\0", "{", [], [[]], [None], [""], {}, {"a": {}}])


def test_mutated_requests_never_fail_the_server(server):
    form = {"type": "object", "properties": {"a": {"anyOf": [{"type": "string"}], "enum": ["b"]}}, "required": ["a"]}
    tool = {"type": "function", "function": {"name": "f", "parameters": form, "strict": True}}
    past = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, past]
    sampling = {
        "stop": ["a"],
        "seed": 1,
        "n": 2,
        "logit_bias": {"1": 1},
        "top_k": 2,
        "min_tokens": 0,
        "stop_token_ids": [1],
    }
    common = sampling | {"max_tokens": 4, "stream": True, "stream_options": {"include_usage": True}, "priority": 0}
    chat = {"messages": messages, "tools": [tool], "chat_template_kwargs": {"thinking": True}}
    custom = {"type": "custom", "custom": {"name": "f", "format": {"grammar": {"syntax": "regex", "definition": "a"}}}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"tools": [custom]}}
    continued = [
        *messages,
        {"role": "tool", "tool_call_id": "1"},
        {"role": "assistant", "content": "", "reasoning": "a"},
    ]
    vendors = {"thinking": {"budget_tokens": 1}, "reasoning": {"max_tokens": 1}, "truncate_prompt_tokens": 9}
    items = [
        messages[0],
        {"type": "reasoning", "summary": [], "encrypted_content": "moesaic:aG0="},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "a"}]},
    ]
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "a"},
        {"type": "tool_use", "id": "1", "name": "f", "input": {"a": "b"}},
        {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "a"}]},
    ]
    named = {"stream": True, "tool_choice": {"type": "tool", "name": "f"}, "thinking": {"budget_tokens": 1}}
    bodies = [
        (
            CHAT,
            vendors
            | {"messages": continued, "continue_final_message": True, "tools": [custom], "tool_choice": allowed},
        ),
        (
            "/v1/responses",
            {"input": items, "tools": [{"type": "function"} | tool["function"]], "text": {"verbosity": "low"}},
        ),
        (
            "/v1/messages",
            named
            | {
                "max_tokens": 40,
                "messages": [{"role": "assistant", "content": blocks}],
                "tools": [{"name": "f", "input_schema": form}],
            },
        ),
        (
            COMPLETE,
            common | {"prompt": [[1], "a"], "echo": True, "logprobs": 1, "structured_outputs": {"choice": ["a"]}},
        ),
        (CHAT, schema(form) | chat | {"tool_choice": tool, "logprobs": True, "continue_final_message": False}),
        (CHAT, common | chat),
        (
            "/generate",
            {"input_ids": [[1]], "sampling_params": [sampling | {"json_schema": "{}"}], "return_logprob": True},
        ),
        ("/tokenize", chat),
        ("/detokenize", {"tokens": [[1, 2]]}),
    ]
    server.scheduler.say('<tool_call>[{"name": "f"}]')
    server.scheduler.burst, rng = 50, random.Random(0)
    for path, body in bodies:
        assert server.http.post(path, json=body).status_code == 200
        for _ in range(200):
            odd = mutated(body, rng)
            assert server.http.post(path, content=json.dumps(odd)).status_code < 500, odd
