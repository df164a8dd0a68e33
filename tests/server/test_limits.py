"""What one client may cost the API: its connection, its body, its prompt and its reply."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from moesaic.frontend import json_shape, limits
from moesaic.frontend.errors import RequestError
from moesaic.frontend.input_processor import InputProcessor
from tests.server.stand_in import CONTEXT, Server, events_of, make_job, until, write_checkpoint
from tests.server.test_operations import scrape
from tests.server.test_sandbox import reference_chain

COMPLETE = "/v1/completions"
HEAD = f"POST {COMPLETE} HTTP/1.1\r\nHost: x\r\n"
KEY = "Authorization: Bearer k\r\n"
HEALTH = "GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


@pytest.fixture(scope="module")
def strict(tmp_path_factory):
    low = {"REQUEST_SECONDS": 1, "IDLE_SECONDS": 1, "HELD_BODY_BYTES": 300_000, "LOGPROBS": 1000}
    with Server(tmp_path_factory.mktemp("strict"), limits=low, api_key="k") as server:
        server.http.headers.update({"Authorization": "Bearer k", "Connection": "close"})
        yield server


def connect(server, text=""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(text.encode())
    return connection


def until_closed(connection):
    with connection, connection.makefile("rb") as reader:
        return reader.read().decode()


def rejected(server, cause):
    return scrape(server)["moesaic_rejected_requests_total", ("cause", cause)]


def test_connections_that_go_nowhere_are_closed(strict):
    before = rejected(strict, "timeout")
    openings = {
        "": "",
        HEAD: "408",
        HEAD + KEY + "Content-Length: 9\r\n\r\n{": "408",
        HEAD + "Content-Length: 9\r\n\r\n{": "401",
        HEALTH: "200",
    }
    connections = [connect(strict, opening) for opening in openings]
    blank_lines = connect(strict, HEALTH)
    blank_lines.recv(4096)
    blank_lines.sendall(b"\r\n")
    replies = list(map(until_closed, connections))
    assert [(reply[9:12], reply.count("HTTP/1.1")) for reply in replies] == [(s, bool(s)) for s in openings.values()]
    assert "too slowly" in json.loads(replies[2].partition("\r\n\r\n")[2])["error"]["message"]
    assert "HTTP" not in until_closed(blank_lines)
    assert rejected(strict, "timeout") == before + 2


@pytest.mark.parametrize(("chunk", "status"), [(1, "408"), (2 * limits.BODY_BYTES_PER_SECOND, "200")])
def test_a_body_may_take_long_if_it_keeps_coming(strict, chunk, status):
    body = json.dumps({"prompt": "a", "max_tokens": 1})
    connection = connect(strict, f"{HEAD}{KEY}Connection: close\r\nContent-Length: {15 * chunk + len(body)}\r\n\r\n")
    for _ in range(15):
        connection.sendall(b" " * chunk)
        time.sleep(0.1)
    connection.sendall(body.encode())
    assert connection.recv(12).decode().endswith(status)
    connection.close()


def test_a_reply_may_take_longer_than_a_request(strict):
    strict.scheduler.paused = True
    body = json.dumps({"prompt": "a", "max_tokens": 1})
    connection = connect(strict, f"{HEAD}{KEY}Content-Length: {len(body)}\r\n\r\n{body}{HEALTH[:20]}")
    time.sleep(1.3)
    connection.sendall(HEALTH[20:].encode())
    strict.scheduler.paused = False
    assert until_closed(connection).count("200 OK") == 2


@pytest.mark.parametrize(
    ("text", "status"),
    [
        (HEALTH.replace("x", "x" * (limits.HEADER_BYTES - 100)), 200),
        (HEALTH.replace("x", "x" * limits.HEADER_BYTES), 431),
        (HEAD + "Cookie: " + "x" * 2**22, 431),
        (HEAD + "A: b\r\n" * 20_000 + "\r\n", 431),
        ("GET /" + "x" * 2**20, 431),
        (HEAD + "Transfer-Encoding: chunked\r\n\r\n0\r\n" + "A: b\r\n" * 200_000, 431),
        ("\x16\x03\x01 not HTTP", 400),
    ],
    ids=["within", "whole", "endless", "many", "URL", "trailers", "malformed"],
)
def test_headers(server, text, status):
    with connect(server, text) as connection:
        assert connection.recv(12) == b"HTTP/1.1 %d" % status


def test_pipelining_is_bounded(server):
    before = rejected(server, "too_large")
    with connect(server, HEALTH * 1000):
        until(lambda: rejected(server, "too_large") == before + 1)


def test_large_bodies_share_a_budget_that_small_ones_ignore(strict):
    def status(padding):
        return strict.http.post(COMPLETE, content=b'{"prompt": "a"}' + b" " * padding).status_code

    assert [status(200_000) for _ in range(3)] == [200] * 3
    with connect(strict, f"{HEAD}{KEY}Content-Length: 300000\r\n\r\n" + " " * 290_000) as hoarder:
        until(lambda: hoarder.send(b" " * 10) and status(200_000) == 503)
        assert status(60_000) == 200
    until(lambda: status(200_000) == 200)


def random_json(rng, depth=0):
    """A value, and its shape."""
    text = "".join(rng.choices('\\\\""[{]},a\né', k=rng.randrange(9)))
    if depth > 3 or rng.random() < 0.3:
        return rng.choice([(text, (1, 0, 0)), (7, (0, 0, 0))])
    members = [random_json(rng, depth + 1) for _ in range(rng.randrange(5))]
    values = [value for value, _ in members]
    parts, commas, depths = zip((1, max(len(members) - 1, 0), 0), *(shape for _, shape in members), strict=True)
    if rng.random() < 0.5:
        return values, (sum(parts), sum(commas), 1 + max(depths))
    return {f"{n}{text}": one for n, one in enumerate(values)}, (sum(parts) + len(values), sum(commas), 1 + max(depths))


def test_json_is_measured_exactly_wherever_it_is_sliced(monkeypatch):
    rng = random.Random(0)
    for _ in range(100):
        monkeypatch.setattr(json_shape, "_SLICE_BYTES", rng.choice([3, 7, 20, 1000]))
        value, shape = random_json(rng)
        assert json_shape.measure(json.dumps(value, ensure_ascii=False).encode()) == shape


def test_too_many_values_are_refused_but_brackets_in_text_are_not(server):
    lists, numbers = json.dumps([[]] * (limits.JSON_VALUES + 1)), [1] * (limits.JSON_VALUES + 2)
    past = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": lists}}]}
    for path, body, limit in (
        (COMPLETE, {"prompt": "a", "metadata": json.loads(lists)}, limits.JSON_VALUES),
        (COMPLETE, {"prompt": [1] * (limits.JSON_TOKEN_IDS + 2)}, limits.JSON_TOKEN_IDS),
        ("/v1/chat/completions", {"messages": [past]}, limits.JSON_VALUES),
        ("/v1/responses", {"input": "a", "metadata": {"a": numbers}}, limits.JSON_VALUES),
    ):
        refused = server.http.post(path, json=body)
        assert refused.status_code == 400 and f"more than {limit} " in refused.text
    assert server.http.post(COMPLETE, json={"prompt": "a", "metadata": lists}).status_code == 200
    assert server.http.post("/detokenize", json={"tokens": numbers}).json()["text"] == "\1" * len(numbers)


def test_a_reply_holds_only_so_much_of_the_requests_text(server):
    for prompt in ([261] * 11_000, "</tool_call>" * 11_000):  # a special token, whose text is shown here
        body = {"prompt": prompt, "n": 128, "max_tokens": 1, "skip_special_tokens": False}
        assert "at most 16 MiB" in server.http.post(COMPLETE, json=body | {"echo": True}).text
    assert "at most 16 MiB" in server.http.post("/detokenize", json={"tokens": [261] * 1_400_000}).text
    assert not server.scheduler.requests


def test_a_schema_that_crashes_the_grammar_engine_is_a_400(server):
    body = {"prompt": "a", "max_tokens": 1}
    crash = server.http.post(COMPLETE, json=body | {"structured_outputs": {"json": reference_chain(1500)}})
    assert crash.status_code == 400 and "crashed the grammar engine" in crash.text
    assert server.http.post(COMPLETE, json=body | {"regex": "x"}).status_code == 200


def test_a_prompt_that_is_far_too_long_is_refused_before_it_is_tokenised(tmp_path, monkeypatch):
    processor, seen = InputProcessor(make_job(write_checkpoint(tmp_path))), []
    encode = processor.tokenizer.encode
    monkeypatch.setattr(processor.tokenizer, "encode", lambda text, add: seen.append(len(text)) or encode(text, add))
    for text, must_fit, most_read in (("é" * limits.PROMPT_BYTES, False, 0), ("a " * 2**20, True, 1.2 * CONTEXT)):
        with pytest.raises(RequestError, match="maximum context length") as refusal:
            processor.encode(text, must_fit=must_fit)
        assert refusal.value.code == "context_length_exceeded" and sum(seen) <= most_read
    # Slices cut these tokens into many, yet the whole just fits.
    assert len(processor.encode("</tool_call>" * CONTEXT, False)) == CONTEXT
    assert len(processor.encode("a " * (CONTEXT + 1), False, must_fit=False)) == 2 * CONTEXT + 2


def test_log_probabilities_are_bounded_before_the_work_and_as_they_come(strict):
    strict.scheduler.reset()
    scored = {"prompt": [1] * 25, "echo": True, "logprobs": 19, "max_tokens": 0}
    assert "at most 1000 log-probabilities" in strict.http.post(COMPLETE, json=scored | {"n": 3}).text
    assert not strict.scheduler.requests
    assert strict.http.post(COMPLETE, json=scored).status_code == 200
    endless = {"prompt": [1], "logprobs": 19, "max_tokens": 10_000}
    assert strict.http.post(COMPLETE, json=endless).status_code == 400
    assert (
        "log-probabilities"
        in events_of(strict.http.post(COMPLETE, json=endless | {"stream": True}))[-1]["error"]["message"]
    )


def test_a_long_scored_prompt_streams_as_it_comes_whole(server):
    body = {"prompt": [65, 66] * 2000, "echo": True, "logprobs": 20, "max_tokens": 200}
    with ThreadPoolExecutor() as threads:
        streamed = threads.submit(server.http.post, COMPLETE, json=body | {"stream": True})
        whole = server.http.post(COMPLETE, json=body).json()["choices"][0]["logprobs"]
    tables = [event["choices"][0]["logprobs"] for event in events_of(streamed.result())]
    assert {name: [entry for table in tables for entry in table[name]] for name in whole} == whole
    assert whole["token_logprobs"] == [None, *(-token / 100 for token in [*body["prompt"][1:], *b"x" * 200])]


def test_a_generate_stream_does_not_grow_as_a_square(server):
    body = {"text": "a", "sampling_params": {"max_new_tokens": 400}, "return_logprob": True, "top_logprobs_num": 20}
    whole = server.http.post("/generate", json=body)
    streamed = server.http.post("/generate", json=body | {"stream": True})
    infos, final = [event["meta_info"] for event in events_of(streamed)], whole.json()["meta_info"]
    assert len(infos) > 1 and len(streamed.content) < 15 * len(whole.content)
    for info in infos:  # each still holds all so far
        assert info["output_top_logprobs"] == final["output_top_logprobs"][: info["completion_tokens"]]
    assert infos[-1] | {"id": ""} == final | {"id": ""}
