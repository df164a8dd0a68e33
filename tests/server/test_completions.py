import pytest

from moesaic.protocol.steps import unpack
from tests.server.stand_in import BOS, EOS, events_of, until

TEXT = "naïve 日本語 🙂 END of it"


def complete(server, stream, **fields):
    """Text, finish reason and usage, through the official client."""
    fields = {"model": "stand-in", "prompt": "Hi", "max_tokens": 100} | fields
    if not stream:
        answer = server.client.completions.create(**fields)
        return answer.choices[0].text, answer.choices[0].finish_reason, answer.usage
    *chunks, last = server.client.completions.create(stream=True, stream_options={"include_usage": True}, **fields)
    assert last.choices == [] and not any(chunk.choices[0].finish_reason for chunk in chunks[:-1])
    return "".join(chunk.choices[0].text for chunk in chunks), chunks[-1].choices[0].finish_reason, last.usage


@pytest.mark.parametrize("burst", [1, 7])
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "text", "reason", "tokens"),
    [
        ({}, TEXT, "stop", len(TEXT.encode()) + 1),
        ({"max_tokens": 2}, "na", "length", 2),
        ({"max_tokens": 3}, "na\ufffd", "length", 3),
        ({"stop": "本語"}, "naïve 日", "stop", 16),
        ({"stop": ["ENDING", "of"]}, "naïve 日本語 🙂 END ", "stop", 28),
        ({"stop": "it!"}, TEXT, "stop", len(TEXT.encode()) + 1),
        ({"stop": "ve", "extra_body": {"include_stop_str_in_output": True}}, "naïve", "stop", 6),
        ({"stop": " ", "extra_body": {"min_tokens": 8}}, "naïve 日本語", "stop", 17),
        ({"extra_body": {"stop_token_ids": [ord("v")]}}, "naï", "stop", 5),
    ],
)
def test_text_and_its_end(server, stream, burst, fields, text, reason, tokens):
    server.scheduler.say(TEXT)
    server.scheduler.burst = burst
    got, finish_reason, usage = complete(server, stream, **fields)
    assert (got, finish_reason) == (text, reason)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (3, tokens, 3 + tokens)
    assert usage.prompt_tokens_details.cached_tokens == 1


def test_a_stop_string_aborts_the_request(server):
    assert complete(server, False, stop="xxx", max_tokens=100_000)[0] == ""
    assert until(lambda: server.scheduler.aborted) == [server.scheduler.requests[0].id]


def test_fields_reach_the_scheduler_over_the_checkpoints_defaults(server):
    fields = {"top_k": 5, "min_p": 0.1, "seed": 3, "presence_penalty": 1, "logit_bias": {"65": -5}, "top_p": 0.5}
    body = {"prompt": "Hi", "priority": -2, "cache_salt": "mine", "best_of": 1, "user": "u", "stop": None} | fields
    assert server.http.post("/v1/completions", json=body, headers={"X-Data-Parallel-Rank": "1"}).status_code == 200
    [request] = server.scheduler.requests
    assert unpack(request.token_ids).tolist() == [BOS, *b"Hi"]
    assert (request.priority, request.cache_salt, request.dp_rank) == (-2, "mine", 1)
    assert {name: getattr(request.sampling, name) for name in fields} == fields | {"logit_bias": {65: -5}}
    assert (request.sampling.temperature, request.sampling.max_tokens) == (0.6, 16)


def test_batches_and_n(server):
    answer = server.client.completions.create(
        model="stand-in", prompt=["a", [98, 99, 100]], n=2, seed=1, echo=True, max_tokens=2
    )
    assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(["axx"] * 2 + ["bcdxx"] * 2))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (5, 8)
    seeds = [request.sampling.seed for request in server.scheduler.requests]
    assert seeds[0] == 1 != seeds[1] and seeds[:2] == seeds[2:]


@pytest.mark.parametrize("stream", [False, True])
def test_echo_with_logprobs(server, stream):
    server.scheduler.say("é!")
    body = {"prompt": "Hi", "echo": True, "logprobs": 1, "stream": stream, "return_token_ids": True}
    response = server.http.post("/v1/completions", json=body)
    choices = [event["choices"][0] for event in (events_of(response) if stream else [response.json()])]
    table = {key: [one for choice in choices for one in choice["logprobs"][key]] for key in choices[0]["logprobs"]}
    assert "".join(choice["text"] for choice in choices) == "Hié!"
    assert [token for choice in choices for token in choice["token_ids"]] == [*"é!".encode(), EOS]
    assert table["tokens"] == ["<s>", "H", "i", "bytes:\\xc3", "bytes:\\xa9", "!", "</s>"]
    assert table["token_logprobs"] == [None, -0.72, -1.05, -1.95, -1.69, -0.33, -2.57]
    assert table["top_logprobs"][:2] == [None, {"A": -0.1, "H": -0.72}]
    assert table["text_offset"] == [0, 0, 1, 2, 2, 3, 4]


def test_scoring_a_prompt_generates_nothing(server):
    answer = server.client.completions.create(model="stand-in", prompt=[72, 105], echo=True, logprobs=0, max_tokens=0)
    [choice] = answer.choices
    assert (choice.text, choice.logprobs.token_logprobs, answer.usage.completion_tokens) == ("Hi", [None, -1.05], 0)


def test_generate_has_sglangs_form(server):
    server.scheduler.say("ok")
    body = {"text": "Hi", "return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 1}
    whole = server.http.post("/generate", json=body).json()
    assert (whole["text"], whole["output_ids"]) == ("ok", [*b"ok", EOS])
    info = whole["meta_info"]
    assert (info["finish_reason"], info["prompt_tokens"]) == ({"type": "stop", "matched": EOS}, 3)
    assert info["input_token_logprobs"] == [[-0.72, 72, None], [-1.05, 105, None]]
    assert info["output_top_logprobs"] == [[[-0.1, 65, None]]] * 3

    texts = [event["text"] for event in events_of(server.http.post("/generate", json=body | {"stream": True}))]
    assert texts[-1] == "ok" and all("ok".startswith(text) for text in texts)
    batch = {"input_ids": [[1], [2, 3]], "sampling_params": [{"max_new_tokens": 1}, {"max_new_tokens": 2}]}
    assert [one["text"] for one in server.http.post("/generate", json=batch).json()] == ["o", "ok"]


def test_tokenize_and_back(server):
    tokens = server.http.post("/tokenize", json={"prompt": "日 x"}).json()["tokens"]
    assert tokens == [BOS, *"日 x".encode()]
    assert server.http.post("/detokenize", json={"tokens": tokens}).json()["text"] == "日 x"
    chat = server.http.post("/tokenize", json={"messages": [{"role": "user", "content": "x"}]}).json()
    assert chat["tokens"] == [BOS, *b"[user]x[assistant]"]
