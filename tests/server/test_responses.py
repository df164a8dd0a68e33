"""`/v1/responses`, through the official client and against its types."""

import itertools

import pydantic
import pytest
from openai.types.responses import Response

from moesaic.server.chat.responses_request import ResponsesBody, read_turn
from tests.server.sdk_events import check_responses_events, named_events
from tests.server.stand_in import CONTEXT, until
from tests.server.test_chat import CALL, prompt_of

ADD = {"type": "function", "name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
PATCH_CALL = '<tool_call>{"name": "patch", "arguments": {"input": "+ \\"é\\"\\n"}}</tool_call>'


def post(server, **fields):
    return server.http.post("/v1/responses", json={"input": "Hi"} | fields)


def stream(server, **fields):
    return check_responses_events(named_events(post(server, stream=True, **fields)))


def without_ids(output):
    return [{key: value for key, value in item.items() if key not in ("id", "call_id")} for item in output]


def test_the_event_sequence_and_the_whole_response_agree(server):
    server.scheduler.say(f"hm</think>So.{CALL}{PATCH_CALL}")
    fields = {"tools": [ADD, PATCH], "reasoning": {"effort": "high"}, "instructions": "S", "metadata": {"a": "b"}}
    events = stream(server, **fields)

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind.removeprefix("response.") for kind, _ in itertools.groupby(event["type"] for event in events)] == [
        *("created", "in_progress"),
        *item("content_part.added", "reasoning_text.delta", "reasoning_text.done", "content_part.done"),
        *item("content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *item("function_call_arguments.delta", "function_call_arguments.done"),
        *item("custom_tool_call_input.delta", "custom_tool_call_input.done"),
        "completed",
    ]
    texts = ["hm", "So.", '{"a": 1}', '+ "é"\n']
    assert ["".join(one.get("delta", "") for one in events if one.get("output_index") == n) for n in range(4)] == texts
    whole = post(server, **fields).json()
    assert without_ids(whole["output"]) == without_ids(events[-1]["response"]["output"])
    response = Response.model_validate(whole)
    reasoning, message, call, custom = response.output
    assert [reasoning.content[0].text, message.content[0].text, call.arguments, custom.input] == texts
    usage = response.usage
    assert (usage.input_tokens_details.cached_tokens, usage.output_tokens_details.reasoning_tokens) == (1, 2)
    assert "start: /.+/" in prompt_of(server) and response.metadata == {"a": "b"}


def test_a_round_trip_sends_the_output_back(server):
    server.scheduler.say(f"So.{CALL}{PATCH_CALL}")
    items = [{"role": "developer", "content": "D"}, {"role": "user", "content": [{"type": "input_text", "text": "Q"}]}]
    fields = {"model": "stand-in", "instructions": "S", "tools": [ADD, PATCH]}
    with server.client.responses.stream(input=items, **fields) as events:
        _, call, custom = output = events.get_final_response().output
    image = [{"type": "input_image", "image_url": "data:"}]
    items += [
        *output,
        {"role": "developer", "content": "note"},
        {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": image},
        {"type": "function_call_output", "call_id": call.call_id, "output": "2"},
    ]
    server.scheduler.say("Done.")
    assert server.client.responses.create(input=items, **fields).output_text == "Done."
    assert prompt_of(server).partition("[system]")[2] == (
        "S\n\nD[user]Q[assistant]So."
        + CALL.replace("\n", "")
        + PATCH_CALL
        + "[tool]2[tool][An image or a file was left "
        "out here: this model reads text only.][system]note[assistant]"
    )


def test_what_codex_sends(server):
    server.scheduler.say("<think>hm</think>" + CALL.replace("add", "sums__add"))
    tools = [{"type": "namespace", "name": "sums", "description": "", "tools": [ADD]}, {"type": "web_search"}]
    fields = {"store": False, "include": ["reasoning.encrypted_content"], "client_metadata": {"turn_id": "1"}}
    output = stream(server, tools=tools, reasoning={"summary": "auto"}, **fields)[-1]["response"]["output"]
    assert (output[1]["namespace"], output[1]["name"]) == ("sums", "add") and "web_search" not in prompt_of(server)

    sealed = {"type": "reasoning", "summary": [], "encrypted_content": output[0]["encrypted_content"]}
    foreign = sealed | {"encrypted_content": "gAAAA"}
    turn, _ = read_turn(ResponsesBody(input=[foreign, sealed, output[1]]))
    [message] = turn.messages
    assert (message["reasoning_content"], message["tool_calls"][0]["function"]["name"]) == ("hm", "sums__add")


def test_structured_text(server):
    class Point(pydantic.BaseModel):
        across: int

    server.scheduler.say('{"across": 1}')
    assert server.client.responses.parse(model="stand-in", input="Hi", text_format=Point).output_parsed.across == 1
    assert "across" in server.scheduler.requests[-1].sampling.grammar


@pytest.mark.parametrize(
    ("output", "limit", "status"), [(CALL, 38, "incomplete"), (CALL.replace("1}", "1 2}"), 99, "completed")]
)
def test_a_broken_call_is_incomplete(server, output, limit, status):
    server.scheduler.say(output)
    events = stream(server, tools=[ADD], max_output_tokens=limit)
    [call] = events[-1]["response"]["output"]
    assert (events[-1]["type"], call["status"]) == (f"response.{status}", "incomplete") and "}" not in call["arguments"]
    assert "response.function_call_arguments.done" not in {event["type"] for event in events}
    whole = post(server, tools=[ADD], max_output_tokens=limit).json()
    assert (whole["status"], [item["type"] for item in whole["output"]]) == (status, ["message"])


@pytest.mark.parametrize("output", [PATCH_CALL[:-18], PATCH_CALL.replace('"}}', '", "more": 1}}')])
def test_a_broken_custom_call_is_never_done(server, output):
    server.scheduler.say(output)
    events = stream(server, tools=[PATCH])
    assert not [event for event in events if event["type"].endswith(".done")]
    assert events[-1]["response"]["output"][0]["status"] == "incomplete"


def fail_in_mid_stream(server, path, fields):
    with server.http.stream("POST", path, json=fields | {"stream": True}) as response:
        until(lambda: server.scheduler.open)
        server.scheduler.refusal = "internal"
        response.read()
    return named_events(response)


def test_a_failure_in_mid_stream(server):
    last = check_responses_events(fail_in_mid_stream(server, "/v1/responses", {"input": "Hi"}))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")


def test_the_output_limit_shrinks_to_the_context_and_a_prewarm_has_no_output(server):
    server.scheduler.say("Hi")
    usage = post(server, max_output_tokens=CONTEXT).json()["usage"]
    assert server.scheduler.requests[-1].sampling.max_tokens == CONTEXT - usage["input_tokens"]
    warmed = post(server, prompt_cache_options={"prewarm": True}).json()
    assert (warmed["status"], warmed["output"]) == ("completed", [])


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]", "stores no responses"),
        ({"input": []}, "input", "no message"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "computer_call"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0]", "text only"),
        ({"tools": [{"type": "file_search"}]}, "tools[0]", "file_search"),
        ({"tools": [ADD], "tool_choice": {"type": "function", "name": "sub"}}, "tool_choice", "'sub'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format", "schema"),
        ({"n": 2}, "n", "not supported"),
    ],
)
def test_refusals(server, fields, param, words):
    response = post(server, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and words in error["message"]
