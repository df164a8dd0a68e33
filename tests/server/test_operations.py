"""Start-up, restarts, shutdown, metrics and the load generator."""

import argparse
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from moesaic.cli.bench import serve as bench_serve
from moesaic.protocol.requests import Fatal, Status
from moesaic.server.metrics import status_line
from tests.server.stand_in import Server, events_of, until

COMPLETE = "/v1/completions"


def test_from_loading_to_a_drain(tmp_path):
    settings = {"api_key": "sesame", "admin_api_key": "rosebud", "skip_tokenizer_init": True}
    with Server(tmp_path, ready=False, **settings) as server, ThreadPoolExecutor() as threads:
        http, scheduler = server.http, server.scheduler
        paths = ("/health", "/metrics", "/ready", "/health_generate", "/v1/models", "/server_info", "/openapi.json")
        assert [http.get(path).status_code for path in paths] == [200, 200, 503, 503, 401, 401, 401]
        http.headers["Authorization"] = "Bearer sesame"
        early = http.post(COMPLETE, json={"prompt": [1]})
        assert early.status_code == 503 and "retry-after" in early.headers
        info = http.get("/server_info").text
        assert "stand-in" in info and "sesame" not in info and "rosebud" not in info
        assert http.get("/model_info").json()["model_path"] == str(tmp_path)

        scheduler.ready = True
        until(lambda: http.get("/ready").status_code == 200)
        assert http.get("/health_generate").status_code == 200 and len(scheduler.requests) == 1
        assert [http.post("/flush_cache" + end).status_code for end in ("", "%0A")] == [403, 404]
        assert "flush_cache" not in scheduler.actions
        assert http.post("/flush_cache", headers={"Authorization": "Bearer rosebud"}).status_code == 200
        assert "flush_cache" in scheduler.actions
        assert "--skip-tokenizer-init" in http.post(COMPLETE, json={"prompt": "text"}).text

        # While workers restart, a new stream waits and is kept alive. It then outlasts a SIGTERM.
        scheduler.ready, scheduler.paused = False, True
        until(lambda: http.get("/ready").status_code == 503)
        whole = threads.submit(http.post, COMPLETE, json={"prompt": [1], "max_tokens": 3})
        with http.stream("POST", COMPLETE, json={"prompt": [1], "max_tokens": 3, "stream": True}) as response:
            lines = response.iter_lines()
            assert next(lines) == ": keep-alive"
            until(lambda: len(scheduler.open) == 2)
            server.process.send_signal(signal.SIGTERM)
            until(lambda: "shutting down" in http.post(COMPLETE, json={}).text)
            scheduler.paused = False
            events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert [token for event in events for token in event["choices"][0]["token_ids"]] == [*b"xxx"]
        assert whole.result().json()["choices"][0]["token_ids"] == [*b"xxx"]
        assert server.process.wait(30) == 0


def test_a_failed_job_fails_its_requests_with_the_cause(tmp_path):
    with Server(tmp_path, skip_tokenizer_init=True) as server, ThreadPoolExecutor() as threads:
        body = {"prompt": [1], "max_tokens": 100_000}
        whole = threads.submit(server.http.post, COMPLETE, json=body)
        with server.http.stream("POST", COMPLETE, json=body | {"stream": True}) as streamed:
            until(lambda: len(server.scheduler.open) == 2)
            server.scheduler.to_broadcast.append(Fatal("Rank 3 ran out of memory."))
            streamed.read()
        assert events_of(streamed)[-1]["error"]["message"] == "Rank 3 ran out of memory."
        assert whole.result().status_code == 500 and "Rank 3" in whole.result().text
        assert server.process.wait(30) == 0


def scrape(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {(one.name, *sorted(one.labels.items())): one.value for family in families for one in family.samples}


def test_metrics_under_our_names_and_a_peers(server):
    before = scrape(server)
    server.http.post(COMPLETE, json={"prompt": "Hi", "max_tokens": 5, "n": 2})
    after = scrape(server)
    model = ("model_name", "stand-in")
    assert after["moesaic_running_requests", ("dp_rank", "1")] == 2
    assert after["vllm:num_requests_running", ("engine", "1"), model] == 2
    assert after["vllm:kv_cache_usage_perc", ("engine", "0"), model] == 0.25
    assert after["moesaic_cached_tokens_total",] == after["vllm:prefix_cache_hits_total", model] == 50
    grown = {key: after[key] - before[key] for key in after}
    assert grown["moesaic_time_to_first_token_seconds_count",] == 2
    assert grown["moesaic_inter_token_latency_seconds_bucket", ("le", "+Inf")] == 8
    assert grown["moesaic_requests_finished_total", ("finished_reason", "length")] == 2


def test_loads_and_models(server):
    load = server.http.get("/v1/loads").json()["loads"][1]
    assert load == {"dp_rank": 1, "num_running_reqs": 2, "num_waiting_reqs": 3, "num_tokens": 400, "token_usage": 0.25}
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("stand-in").id]


def test_the_status_line(server):
    idle = Status(ready=True)
    assert status_line(idle, idle, 5) is None
    assert status_line(idle, server.scheduler.status(), 2) == (
        "3 running, 6 waiting | prompt 100 tokens/s, 25% cached | output 3.5 tokens/s | cache 25% full | 1 preempted"
    )


def bench(server, tmp_path, *flags):
    parser = argparse.ArgumentParser()
    bench_serve.add_arguments(parser)
    common = ["--base-url", server.url, "--input-len", "9", "--output-len", "6", "--json", str(tmp_path / "out.json")]
    return bench_serve.run(parser.parse_args([*common, *flags])), json.loads((tmp_path / "out.json").read_text())


@pytest.mark.parametrize("flags", [("--max-concurrency", "150"), ("--endpoint", "chat", "--request-rate", "2000")])
def test_bench_serve_counts_every_token(server, tmp_path, flags):
    code, report = bench(server, tmp_path, "--num-prompts", "300", *flags)
    assert (code, report["completed"], report["output_tokens"]) == (0, 300, 1800)
    assert report["prompt_tokens"] == sum(len(request.token_ids) // 4 for request in server.scheduler.requests[1:])


def test_bench_serve_spreads_lengths_evenly(server, tmp_path, monkeypatch):
    asked, body = [], bench_serve._body
    monkeypatch.setattr(bench_serve, "_body", lambda *given: asked.append((len(given[2]), given[3])) or body(*given))
    lengths = "--input-len 8 --output-len 4 --length-spread 0.5"
    code, report = bench(server, tmp_path, "--num-prompts", "5", *lengths.split())
    assert [sorted(each) for each in zip(*asked[1:], strict=True)] == [[4, 6, 8, 10, 12], [2, 3, 4, 5, 6]]
    assert (code, report["output_tokens"]) == (0, 20)


def test_bench_serve_times_chunks_and_reports_failures():
    def event(text, reason=None, **more):
        return b"data: %b\n\n" % json.dumps({"choices": [{"text": text, "finish_reason": reason}]} | more).encode()

    last = event("c", "length", usage={"prompt_tokens": 4, "completion_tokens": 3})
    reads = [(1.5, b": keep-alive\n\n"), (2.0, event("a")), (2.25, event("b") + last[:9]), (3.0, last[9:])]
    report = bench_serve.summarise([bench_serve.Exchange(1.0, reads), bench_serve.Exchange(1.0, reads[:2])], 2.0)
    assert (report["completed"], report["failed"], report["output_tokens_per_second"]) == (1, 1, 1.5)
    assert (report["first_token_ms"]["p50"], report["inter_token_ms"]["max"]) == (1000, 750)
    assert report["per_output_token_ms"]["mean"] == 500


def test_what_sglangs_gateway_asks_and_sends(server):
    assert server.http.get("/server_info").json()["dp_size"] == 2
    assert [load["num_tokens"] for load in server.http.get("/get_load").json()] == [25 * 16] * 2
    server.scheduler.say("a")
    defaults = dict.fromkeys(("background", "no_logs", "return_bytes", "return_entropy", "return_hidden_states"), False)
    for path, body in (
        ("/generate", {"text": "a", "model": "stand-in"} | defaults),
        (COMPLETE, {"prompt": "a"}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}),
    ):
        assert server.http.post(path, json=body | {"data_parallel_rank": 1}).status_code == 200
        assert server.http.post(path, json=body | {"data_parallel_rank": 2}).status_code == 400
    assert [request.dp_rank for request in server.scheduler.requests] == [1] * 3
