"""A trained checkpoint on two ranks under torchrun, against transformers and through the official clients."""

import gc
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import httpx
import openai
import pydantic
import pytest
import torch
import transformers

from tests.launch.jobs import free_port
from tests.server.sdk_events import check_messages_events, check_responses_events
from tests.server.stand_in import until

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTIONS = ("Why is the sky blue?", "Translate into Japanese: Good morning, my friend! 🙂")
SCORED = "The  capital of France is Paris , naïvely."
NEW_TOKENS = 20
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city"}
# Granite 3.1 is told how to call tools only by its own system message; this is that message without the date.
CALL_TOOLS = (
    "You are a helpful AI assistant with access to the following tools. When a tool is required to answer the "
    "user's query, respond with <|tool_call|> followed by a JSON list of tools used."
)
OSLO = {"role": "user", "content": "What is the weather in Oslo?"}
RESULT = '{"temperature_celsius": 17}'


def ask(question):
    # Granite's own system message holds the date, which could change between the reference and the server.
    return [{"role": "system", "content": "You are a helpful assistant."}, {"role": "user", "content": question}]


@pytest.fixture(scope="module")
def reference():
    """Computed first and let go, so that only one copy of the model is in memory at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, clean_up_tokenization_spaces=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    results = {}
    with torch.inference_mode():
        for question in QUESTIONS:
            prompt = tokenizer.apply_chat_template(ask(question), add_generation_prompt=True, return_tensors="pt")
            output = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0]
            length = prompt["input_ids"].shape[1]
            results[question] = tokenizer.decode(output[length:], skip_special_tokens=True), length
        token_ids = tokenizer(SCORED, return_tensors="pt")["input_ids"]
        results[SCORED] = (
            model(token_ids).logits[0, :-1].log_softmax(1).gather(1, token_ids[0, 1:, None])[:, 0].tolist()
        )
    del model
    gc.collect()
    return results


@pytest.fixture(scope="module")
def client(reference):
    port = free_port()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    flags = f"--attn-dp-size 2 --ep-size 2 --device cpu --dtype float32 --max-total-tokens 2048 --port {port}"
    process = subprocess.Popen([*torchrun, "--nproc-per-node", "2", "-m", "moesaic.launch", MODEL, *flags.split()])

    def ready():
        assert process.poll() is None
        try:
            return httpx.get(f"http://127.0.0.1:{port}/ready", trust_env=False).status_code == 200
        except httpx.TransportError:
            return False

    try:
        until(ready, seconds=400, pause=0.5)
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused", max_retries=0)
    finally:
        process.terminate()
        process.wait(60)


def test_streamed_greedy_text_is_what_transformers_gives(client, reference):
    def stream(question):
        *chunks, last = client.chat.completions.create(
            model=MODEL,
            messages=ask(question),
            temperature=0,
            max_tokens=NEW_TOKENS,
            stream=True,
            stream_options={"include_usage": True},
        )
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage.prompt_tokens

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(stream, QUESTIONS)) == [reference[question] for question in QUESTIONS]


def test_prompt_logprobs_are_what_transformers_gives(client, reference):
    [choice] = client.completions.create(model=MODEL, prompt=SCORED, echo=True, logprobs=1, max_tokens=0).choices
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(reference[SCORED], abs=1e-3)


def test_a_streamed_tool_call_round_trip(client):
    tool = {"type": "function", "function": WEATHER | {"parameters": CITY}}
    fields = {"model": MODEL, "tools": [tool], "temperature": 0, "max_tokens": 40}
    messages = [{"role": "system", "content": CALL_TOOLS}, OSLO]
    with client.chat.completions.stream(messages=messages, **fields) as events:
        choice = events.get_final_completion().choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}

    messages += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    with client.chat.completions.stream(messages=messages, **fields) as events:
        assert "17" in events.get_final_completion().choices[0].message.content


def test_a_streamed_round_trip_on_responses(client):
    tool = {"type": "function", "parameters": CITY} | WEATHER
    fields = {"model": MODEL, "instructions": CALL_TOOLS, "tools": [tool], "temperature": 0, "max_output_tokens": 40}

    def respond(items):
        events = list(client.responses.create(input=items, stream=True, **fields))
        check_responses_events([event.to_dict() for event in events])
        return events[-1].response, "".join(event.delta for event in events if event.type.endswith(".delta"))

    response, arguments = respond([OSLO])
    [call] = response.output
    assert (response.status, call.name, json.loads(arguments)) == ("completed", "get_weather", {"city": "Oslo"})
    response, text = respond([OSLO, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}])
    assert "17" in text and text == response.output_text


def test_a_streamed_round_trip_on_messages(client):
    url = str(client.base_url).removesuffix("/v1/")
    messages = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0).messages
    fields = {"model": MODEL, "system": CALL_TOOLS, "tools": [WEATHER | {"input_schema": CITY}], "max_tokens": 40}
    fields["extra_body"] = {"temperature": 0}

    def respond(history):
        with messages.stream(messages=history, **fields) as stream:
            # The SDK adds events of its own to those that were sent.
            check_messages_events([event.to_dict() for event in stream if event.type not in ("text", "input_json")])
            return stream.get_final_message()

    message = respond([OSLO])
    [call] = message.content
    assert (message.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Oslo"})
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    assert "17" in respond([OSLO, {"role": "assistant", "content": message.content}, result]).content[0].text


def test_a_structured_parse(client):
    class Person(pydantic.BaseModel):
        name: str
        age: int
        pet: Literal["cat", "dog"]

    messages = ask("Mira is 31 and has a dog. Describe her in JSON.")
    answer = client.chat.completions.parse(model=MODEL, messages=messages, response_format=Person, temperature=0)
    assert answer.choices[0].message.parsed == Person(name="Mira", age=31, pet="dog")
