"""What an operator sees of requests and can do to them, and the options for browsers and TLS."""

import json
import logging
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import trustme

import moesaic
from moesaic.config.errors import ConfigError
from moesaic.config.settings import Settings
from moesaic.frontend.errors import RequestError
from moesaic.launch.network import check_certificate
from moesaic.server import rejections
from tests.server.stand_in import CONTEXT, Server, events_of, until
from tests.server.test_operations import scrape

COMPLETE, ABORT = "/v1/completions", "/abort_request"
ENDLESS = {"prompt": "a", "max_tokens": 100_000}


@pytest.mark.parametrize(
    ("path", "body"),
    [(COMPLETE, {"prompt": "a"}), (COMPLETE, {"prompt": "a", "stream": True}), (COMPLETE, {}), ("/no", {})],
)
def test_every_reply_has_the_requests_id(server, path, body):
    def answered(*given):
        return server.http.post(path, json=body, headers=[("X-Request-Id", one) for one in given]).headers[
            "x-request-id"
        ]

    assert answered("trace 7/a") == "trace 7/a"
    made = {answered(), answered(), answered("é".encode()), answered("x" * 257)}
    assert len(made) == 4 and all(re.fullmatch("[0-9a-f]{32}", one) for one in made)


@pytest.fixture
def own_server(tmp_path):
    """Other tests may have used up the shared server's lines of log."""
    with Server(tmp_path) as server:
        yield server


def test_rejections_are_logged_and_counted_by_cause_without_their_text(own_server):
    server = own_server
    secret = {"prompt": "my secret"}
    cases = {
        "invalid_request": (COMPLETE, secret | {"temperature": "my secret"}),
        "unsupported_parameter": (COMPLETE, secret | {"my secret": 1}),
        "context_length_exceeded": (COMPLETE, secret | {"max_tokens": CONTEXT}),
        "grammar": (COMPLETE, secret | {"regex": "(my secret"}),
        "model_not_found": (COMPLETE, secret | {"model": "my secret"}),
        "not_found": ("/my secret", secret),
        "overloaded": (COMPLETE, secret | {"stream": True}),
    }
    before, server.scheduler.refusal = scrape(server), "overloaded"
    for cause, (path, body) in cases.items():
        status = server.http.post(path, json=body, headers={"X-Request-Id": f"<{cause}>"}).status_code
        line = until(lambda cause=cause: re.search(f".* id=<{cause}>", server.log.read_text()))[0]
        assert f"cause={cause} status={status} route={'-' if cause == 'not_found' else path}" in line
    grown = {key[1][1]: value - before[key] for key, value in scrape(server).items() if "rejected" in key[0]}
    assert +Counter(grown) == Counter(cases.keys()) and "secret" not in server.log.read_text()


def test_a_flood_of_rejections_is_counted_in_full_but_logged_in_part(caplog):
    counts = Counter()
    log = rejections.Rejections(counts)
    with caplog.at_level(logging.INFO):
        for _ in range(1000):
            log.record(RequestError("no", status=413), {})
    assert counts == {"too_large": 1000} and len(caplog.records) == rejections.LOGGED_LINES + 1


def test_histograms_of_times_and_lengths(server):
    before = scrape(server)
    server.http.post(COMPLETE, json={"prompt": [1] * 7, "max_tokens": 3, "n": 2})
    grown = {key: value - before[key] for key, value in scrape(server).items()}
    sums = {"queue_time_seconds": 1, "prefill_time_seconds": 4, "prompt_tokens": 14, "generated_tokens": 6}
    for name, total in sums.items():
        assert (grown[f"moesaic_request_{name}_count",], grown[f"moesaic_request_{name}_sum",]) == (2, total)
    assert [grown["moesaic_request_prompt_tokens_bucket", ("le", bound)] for bound in ("5.0", "10.0")] == [0, 2]
    assert grown["vllm:request_generation_tokens_sum", ("model_name", "stand-in")] == 6


def test_version(server):
    assert server.http.get("/version").json() == {"version": moesaic.__version__}


@pytest.mark.parametrize("name", ["header", "rid", "reply"])
def test_a_stream_is_aborted_by_any_of_its_names(server, name):
    body = ENDLESS | {"stream": True, "rid": "rid", "n": 2}
    with (
        server.http.stream("POST", COMPLETE, json=ENDLESS | {"stream": True}) as _bystander,
        server.http.stream("POST", COMPLETE, json=body, headers={"X-Request-Id": "header"}) as response,
    ):
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        rid = next(events)["id"] if name == "reply" else name
        assert [server.http.post(ABORT, json={"rid": one}).json()["aborted"] for one in (rid[:-1], rid)] == [0, 2]
        assert [event["choices"][0]["finish_reason"] for event in events][-2:] == ["abort"] * 2
        until(lambda: len(server.scheduler.open) == 1)


def test_requests_that_are_aborted_in_the_queue_still_get_their_replies(server):
    server.scheduler.paused = True
    bodies = [
        (COMPLETE, ENDLESS | {"echo": True, "logprobs": 2}),
        ("/generate", {"text": "a", "return_logprob": True, "logprob_start_len": 0}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "stream": True}),
    ]
    with ThreadPoolExecutor() as threads:
        replies = [threads.submit(server.http.post, path, json=body) for path, body in bodies]
        until(lambda: len(server.scheduler.open) == 3)
        assert server.http.post(ABORT, json={}).status_code == 400
        assert server.http.post(ABORT, json={"abort_all": True}).json()["aborted"] == 3
    completion, native, chat = (reply.result() for reply in replies)
    assert completion.json()["choices"][0]["finish_reason"] == "abort"
    assert native.json()["meta_info"]["finish_reason"]["type"] == "abort"
    assert events_of(chat)[-1]["choices"][0]["finish_reason"] == "abort"


AGENT_BODIES = {
    "/v1/responses": {"input": "a", "max_output_tokens": 100_000},
    "/v1/messages": {"model": "stand-in", "messages": [{"role": "user", "content": "a"}], "max_tokens": 100_000},
}


@pytest.mark.parametrize("path", AGENT_BODIES)
def test_the_agents_routes_have_the_same_ids_counts_and_aborts(server, path):
    body, before = AGENT_BODIES[path], scrape(server)
    refused = server.http.post(path, json=body | {"metadata": [[]] * 2**18}, headers={"X-Request-Id": "mine"})
    assert (refused.status_code, refused.headers["x-request-id"]) == (400, "mine")
    assert (refused.json().get("type"), refused.headers.get("request-id")) == (
        ("error", "mine") if "messages" in path else (None, None)
    )
    too_large = "moesaic_rejected_requests_total", ("cause", "too_large")
    assert scrape(server)[too_large] == before[too_large] + 1
    with server.http.stream("POST", path, json=body | {"stream": True}) as response:
        events = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        first = next(events)
        reply_id = (first.get("message") or first["response"])["id"]
        assert server.http.post(ABORT, json={"rid": reply_id}).json()["aborted"] == 1
        assert list(events)[-1]["type"] in ("message_stop", "response.incomplete")


def test_browsers_are_not_let_in_unless_asked(server):
    assert (
        "access-control-allow-origin" not in server.http.get("/version", headers={"Origin": "https://a.test"}).headers
    )


@pytest.mark.parametrize("text", ['["https://a.test", "http://[::1]:80"]', "https://a.test, http://[::1]:80"])
def test_origins_come_in_either_spelling(text):
    assert Settings(model="m", allowed_origins=text).origins == ["https://a.test", "http://[::1]:80"]
    with pytest.raises(ConfigError, match="--allowed-origins"):
        Settings(model="m", allowed_origins=text.replace("https://", ""))


def test_tls_cors_and_keys_together(tmp_path):
    authority, certificate, key = trustme.CA(), tmp_path / "chain.pem", tmp_path / "key.pem"
    issued = authority.issue_cert("127.0.0.1")
    certificate.write_bytes(issued.cert_chain_pems[0].bytes() + authority.cert_pem.bytes())
    issued.private_key_pem.write_to_path(key)
    check_certificate(str(certificate), str(key))
    for wrong in (None, str(tmp_path / "missing.pem")):
        with pytest.raises(ConfigError, match="Cannot load the TLS certificate"):
            check_certificate(str(certificate), wrong)

    settings = {"ssl_certfile": str(certificate), "ssl_keyfile": str(key), "allowed_origins": "https://a.test"}
    with Server(tmp_path, api_key="user", admin_api_key="admin", **settings) as server:
        asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        preflights = [server.http.options(COMPLETE, headers=asks | {"Origin": f"https://{x}.test"}) for x in "ab"]
        assert [one.status_code for one in preflights] == [200, 400]
        server.http.headers["Origin"] = "https://a.test"
        refused = server.http.post(COMPLETE, json={})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, "https://a.test")
        assert scrape(server)["moesaic_rejected_requests_total", ("cause", "invalid_api_key")] == 1

        server.http.headers["Authorization"] = "Bearer user"
        streamed = server.http.post(COMPLETE, json={"prompt": "a", "stream": True, "max_tokens": 3})
        assert "".join(event["choices"][0]["text"] for event in events_of(streamed)) == "xxx"
        assert server.http.get("/health", headers={"Cookie": "x" * 2**17}).status_code == 431
        assert [server.http.post(ABORT, json=body).status_code for body in ({"rid": "a"}, {"abort_all": True})] == [
            200,
            403,
        ]
        with pytest.raises(httpx.TransportError):
            server.http.get(server.url.replace("https", "http") + "/health")
