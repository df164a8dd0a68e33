"""`/v1/messages`, through the official client and against its types."""

import itertools

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message

from moesaic.server.bodies import read_fields
from moesaic.server.chat.messages_request import MessagesBody, read_turn
from tests.server.sdk_events import check_messages_events, named_events
from tests.server.stand_in import CONTEXT, Server
from tests.server.test_chat import CALL, HELLO, prompt_of
from tests.server.test_responses import fail_in_mid_stream

ADD = {"name": "add", "input_schema": {"type": "object", "properties": {"a": {"type": "integer"}}}}
ASK = {"model": "stand-in", "max_tokens": 200, "messages": HELLO}


def post(server, **fields):
    return server.http.post("/v1/messages?beta=true", json=ASK | fields)


def stream(server, **fields):
    return check_messages_events(named_events(post(server, stream=True, **fields)))


def test_the_event_sequence_and_the_whole_message_agree(server):
    server.scheduler.say(f"hm</think>So.{CALL}")
    fields = {"tools": [ADD], "thinking": {"type": "enabled", "budget_tokens": 50}}
    events = stream(server, **fields)
    kinds = (event.get("delta", {}).get("type", event["type"]).removeprefix("content_block_") for event in events)
    assert [kind for kind, _ in itertools.groupby(kinds)] == [
        "message_start",
        *("start", "thinking_delta", "signature_delta", "stop"),
        *("start", "text_delta", "stop"),
        *("start", "input_json_delta", "stop"),
        *("message_delta", "message_stop"),
    ]
    assert server.scheduler.requests[-1].sampling.thinking_budget.tokens == 50
    counted = server.anthropic.messages.count_tokens(model="stand-in", messages=HELLO, **fields).input_tokens
    assert events[0]["message"]["usage"]["input_tokens"] == counted - 1
    with server.anthropic.messages.stream(**ASK, **fields) as streamed:
        joined = streamed.get_final_message()
    for message in (joined, Message.model_validate(post(server, **fields).json())):
        thinking, text, call = message.content
        assert (thinking.thinking, text.text, call.name, call.input) == ("hm", "So.", "add", {"a": 1})
        usage = message.usage
        assert (message.stop_reason, usage.input_tokens, usage.cache_read_input_tokens) == ("tool_use", counted - 1, 1)
        assert (usage.output_tokens, usage.output_tokens_details.thinking_tokens) == (len(server.scheduler.script), 2)


def test_what_claude_code_sends(server):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1f3a;"}, {"type": "text", "text": "S"} | cached]
    calls = [{"type": "tool_use", "id": name, "name": "add", "input": {"a": 1}} for name in "xy"]
    results = [
        {"type": "text", "text": "reminder"},
        {"type": "tool_result", "tool_use_id": "y", "content": "no", "is_error": True},
        {"type": "tool_result", "tool_use_id": "x", "content": [{"type": "text", "text": "2"}, {"type": "image"}]},
    ]
    messages = [
        *HELLO,
        {"role": "system", "content": "skills"},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": ""}, *calls]},
        {"role": "user", "content": results},
    ]
    fields = {
        "metadata": {"user_id": "1"},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    assert post(server, system=system, messages=messages, tools=[ADD | cached], max_tokens=1, **fields).is_success
    assert prompt_of(server).partition("[system]")[2] == (
        "S[user]Hello[system]skills[assistant]" + CALL.replace("\n", "") * 2 + "[tool]2\n[An image or a file was left "
        "out here: this model reads text only.][tool]Error: no[user]reminder[assistant]<think>\n"
    )


@pytest.mark.parametrize(("display", "shown"), [("summarized", "hm"), ("omitted", "")])
def test_thinking_comes_back_even_if_it_was_not_shown(server, display, shown):
    server.scheduler.say("hm</think>So.")
    fields = ASK | {"thinking": {"type": "adaptive", "display": display}}
    with server.anthropic.messages.stream(**fields) as streamed:
        messages = [streamed.get_final_message(), server.anthropic.messages.create(**fields)]
    for message in messages:
        assert message.content[0].thinking == shown
        again = {"role": "assistant", "content": [block.to_dict() for block in message.content]}
        turn = read_turn(read_fields(ASK | {"messages": [again]}, MessagesBody))
        assert turn.messages == [{"role": "assistant", "content": "So.", "reasoning_content": "hm"}]


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "One. Two.", "end_turn", None),
        ({"max_tokens": 3}, "One", "max_tokens", None),
        ({"stop_sequences": [" T"]}, "One.", "stop_sequence", " T"),
        ({"system": "s" * (CONTEXT - 33)}, "On", "model_context_window_exceeded", None),
    ],
)
def test_stop_reasons(server, fields, text, reason, sequence):
    server.scheduler.say("One. Two.")
    message = server.anthropic.messages.create(**ASK | fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, sequence)


def test_a_final_assistant_message_is_continued(server):
    post(server, messages=[*HELLO, {"role": "assistant", "content": "It is"}], max_tokens=1)
    assert prompt_of(server).endswith("[assistant]It is")


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [ADD], "tool_choice": {"type": "any"}}, "add"),
        ({"tools": [ADD], "tool_choice": {"type": "tool", "name": "add"}}, "add"),
        ({"tools": [ADD | {"strict": True}]}, "add"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"const": "this"}}}}, "this"),
    ],
)
def test_what_is_enforced(server, fields, named):
    post(server, max_tokens=1, **fields)
    assert named in server.scheduler.requests[-1].sampling.grammar


def test_a_broken_call_never_ends_as_one_to_run(server):
    server.scheduler.say(CALL)
    assert stream(server, tools=[ADD], max_tokens=38)[-2]["delta"]["stop_reason"] == "max_tokens"
    server.scheduler.say(malformed := CALL.replace("1}", "1 2}"))
    assert stream(server, tools=[ADD])[-1]["type"] == "error"
    with (
        pytest.raises(anthropic.APIError, match="malformed"),
        server.anthropic.messages.stream(**ASK, tools=[ADD]) as streamed,
    ):
        streamed.get_final_message()
    whole = post(server, tools=[ADD]).json()
    assert (whole["content"], whole["stop_reason"]) == ([{"type": "text", "text": malformed}], "end_turn")


def test_a_failure_in_mid_stream(server):
    events = check_messages_events(fail_in_mid_stream(server, "/v1/messages", ASK | {"max_tokens": CONTEXT}))
    assert events[-1]["error"] == {"type": "api_error", "message": "Refused by the script."}


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"model": "other"}, 404, "not_found_error", "'stand-in'"),
        ({"system": "s" * CONTEXT}, 400, "invalid_request_error", "prompt is too long"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "invalid_request_error", "text only"),
        ({"tools": [{"type": "web_search_20250305", "name": "a"}]}, 400, "invalid_request_error", "web_search"),
        ({}, 503, "overloaded_error", "Refused"),
    ],
)
def test_errors_have_anthropics_form(server, fields, status, kind, words):
    server.scheduler.refusal = "overloaded"
    response = post(server, **fields)
    error = ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (status, kind) and words in error.message


def test_the_key_may_come_in_x_api_key(tmp_path):
    with Server(tmp_path, api_key="secret") as server:
        server.scheduler.say("Hi")
        assert server.anthropic.with_options(api_key="secret").messages.create(**ASK).content[0].text == "Hi"
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            server.anthropic.messages.create(**ASK)
