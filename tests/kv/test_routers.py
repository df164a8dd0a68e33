"""A prefill job and a decode job behind SGLang's gateway and llm-d's sidecar, and with peers that they must refuse."""

import contextlib
import json
import re
import urllib.error

import pytest

from tests.checkpoints import copy_with_tensors, read_tensors
from tests.kv.jobs import Server, as_completion, decode_job, generate_body, prefill_job
from tests.launch.jobs import PYTHON, Jobs, free_port, wait_for
from tests.models.agreement import assert_agrees, random_tokens

pytest.importorskip("nixl_cu13")


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("deepseek_v3")


@pytest.fixture(scope="module")
def both(model, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("jobs"), ["--served-model-name", "tiny"]
    with (
        prefill_job(folder, model, *name) as prefill,
        decode_job(folder, model, [], *name, "--remote-prefill-timeout", 3) as decode,
    ):
        prefill.wait_until_ready()
        decode.wait_until_ready()
        yield prefill, decode


def streamed(jobs, path, body):
    with jobs.open(path, body | dict(stream=True)) as reply:
        return [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]


def chat(text, **fields):
    return dict(model="tiny", messages=[dict(role="user", content=text * 20)], temperature=0, max_tokens=12) | fields


def said(reply):
    return reply["choices"][0]["message"]["content"]


@contextlib.contextmanager
def sglangs_gateway(folder, *flags):
    pytest.importorskip("smg")
    port = free_port()
    with Jobs(folder) as gateway:
        gateway.url = f"http://127.0.0.1:{port}"
        gateway.start(
            *(PYTHON, "-m", "smg.launch_router", *flags, "--host", "127.0.0.1", "--port", port),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            *("--worker-startup-check-interval", 1),
            HF_HUB_OFFLINE=1,
            SPT_NOENV=1,  # or it overwrites the environment by which `Jobs` finds it
        )

        def serves():
            try:
                return gateway.status("/v1/chat/completions", chat("Are you up? ")) == 200
            except urllib.error.URLError:
                return False

        wait_for(serves, lambda: gateway.log)
        yield gateway


def test_whole_replicas_behind_sglangs_gateway(model, tmp_path):
    name = ["--served-model-name", "tiny"]
    with Server(tmp_path, model, *name) as first, Server(tmp_path, model, *name) as second:
        first.wait_until_ready(), second.wait_until_ready()
        with sglangs_gateway(tmp_path, "--policy", "cache_aware", "--worker-urls", first.url, second.url) as gateway:
            wait_for(lambda: sum(each["is_healthy"] for each in gateway.ask("/workers")["workers"]) == 2)
            bodies = [chat(f"{letter * 5} ") for letter in "abcdefgh"]
            replies = [[gateway.ask("/v1/chat/completions", body) for body in bodies] for _ in range(2)]
        assert all(reply["usage"]["prompt_tokens_details"]["cached_tokens"] > 100 for reply in replies[1])
        assert list(map(said, replies[1])) == [said(first.ask("/v1/chat/completions", body)) for body in bodies]


def test_sglangs_gateway(both, model, tmp_path):
    prefill, decode = both
    jobs = "--prefill", prefill.url, prefill.bootstrap_port, "--decode", decode.url
    with sglangs_gateway(tmp_path, "--pd-disaggregation", *jobs) as gateway:
        before, prompt = decode.metric("remote_prefill_tokens"), random_tokens(150, seed=0)
        reply = gateway.ask("/generate", generate_body(prompt, score_prompt=True) | dict(model="tiny"))
        assert_agrees(as_completion(prompt, reply, score_prompt=True), model)
        assert decode.metric("remote_prefill_tokens") == before + 149

        chunks = streamed(gateway, "/v1/chat/completions", chat("Stream this. "))
        text = "".join(choice["delta"].get("content") or "" for chunk in chunks for choice in chunk["choices"])
        assert text == said(prefill.ask("/v1/chat/completions", chat("Stream this. ")))
        batch = dict(model="tiny", prompt=["one " * 20, "two " * 30], temperature=0, n=2)
        assert gateway.ask("/v1/completions", batch)["choices"] == prefill.ask("/v1/completions", batch)["choices"]
        assert decode.metric("remote_prefill_tokens") >= before + 149 + 260 + 200
        assert decode.metric("remote_prefill_fallbacks") == 0


def through_sidecar(prefill, body, path="/v1/chat/completions"):
    """The decode job's body, by the calls of `handleNIXLV2` in llm-d-router at ebab687."""
    unset = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
    first = {name: value for name, value in body.items() if name != "stream_options"}
    first |= dict(stream=False, max_tokens=1, max_completion_tokens=1, min_tokens=1)
    reply = prefill.ask(
        path, first | dict(kv_transfer_params=dict(do_remote_decode=True, do_remote_prefill=False) | unset)
    )
    return body | dict(kv_transfer_params=reply["kv_transfer_params"])


def test_llm_ds_sidecar_with_a_grammar_and_log_probabilities(both):
    prefill, decode = both
    body, before = chat("Count. ", regex="[0-9]{6}", logprobs=True), decode.metric("remote_prefill_tokens")
    reply, alone = (
        decode.ask("/v1/chat/completions", through_sidecar(prefill, body)),
        prefill.ask("/v1/chat/completions", body),
    )
    assert re.fullmatch("[0-9]{6}", said(reply)) and said(reply) == said(alone)
    ours, expected = ([each["logprob"] for each in one["choices"][0]["logprobs"]["content"]] for one in (reply, alone))
    assert ours == pytest.approx(expected, abs=1e-3)
    assert decode.metric("remote_prefill_tokens") - before == reply["usage"]["prompt_tokens"] - 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        (dict(bootstrap_host="a;b"), "bootstrap_host is not valid"),
        (dict(bootstrap_host="127.0.0.1", bootstrap_port=0), "bootstrap_port is not valid"),
        (dict(kv_transfer_params=dict(do_remote_prefill=True)), "needs remote_host and remote_port"),
        (dict(kv_transfer_params=dict(do_remote_decode=True)), "took this job for a prefill job"),
    ],
)
def test_bad_pairings_are_refused(both, fields, words):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        both[1].ask("/v1/chat/completions", chat("Hi. ") | fields)
    assert refusal.value.code == 400 and words in refusal.value.read().decode()


def test_a_prefill_job_that_does_not_fit_is_named_and_not_used(both, model, tmp_path):
    decode, other = both[1], {name: -tensor for name, tensor in read_tensors(model).items()}
    with (
        prefill_job(tmp_path, copy_with_tensors(model, tmp_path / "other", other)) as retrained,
        prefill_job(tmp_path, model, "--kv-cache-dtype", "fp8_e4m3") as quantised,
        prefill_job(tmp_path, model, MOESAIC_JOB_SECRET="another") as stranger,
    ):
        for seed, (prefill, cause) in enumerate(
            [(retrained, "The digest of the weights is"), (quantised, "format is kv"), (stranger, "MOESAIC_JOB_SECRET")]
        ):
            prefill.wait_until_ready()
            before, pairing = decode.metric("remote_prefill_fallbacks"), dict(bootstrap_port=prefill.bootstrap_port)
            assert_agrees(decode.complete(random_tokens(60, 100 + seed), bootstrap_host="127.0.0.1", **pairing), model)
            assert decode.metric("remote_prefill_fallbacks") == before + 1 and prefill.metric("prompt_tokens") == 0
            assert re.search(rf"127.0.0.1:{prefill.bootstrap_port}\. .*{cause}", decode.log), decode.log
