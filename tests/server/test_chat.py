import json

import pytest

from moesaic.protocol.steps import unpack
from tests.server.stand_in import Server, byte_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
THINKING = {"extra_body": {"chat_template_kwargs": {"thinking": True}}}


def prompt_of(server):
    return byte_tokenizer().decode(unpack(server.scheduler.requests[-1].token_ids).tolist(), skip_special_tokens=False)


def chat(server, stream, **fields):
    """The one choice; a stream is put together by the official client."""
    fields = {"model": "stand-in", "messages": HELLO} | fields
    if not stream:
        return server.client.chat.completions.create(**fields).choices[0]
    with server.client.chat.completions.stream(**fields) as events:
        return events.get_final_completion().choices[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "output", "reasoning", "content", "calls"),
    [
        ({}, " Hi 🙂\n", None, " Hi 🙂\n", 0),
        ({}, "<think>\nhm\n</think>\n\nHi", "hm", "Hi", 0),
        (THINKING, "hm</think>Hi", "hm", "Hi", 0),
        ({"reasoning_effort": "high"}, "hm</think>Hi", "hm", "Hi", 0),
        ({"tools": TOOLS}, f"Sure.\n{CALL}\n{CALL}", None, "Sure.", 2),
        ({"tools": TOOLS, "parallel_tool_calls": False}, CALL * 2, None, None, 1),
        ({"tools": TOOLS} | THINKING, f"hm {CALL}", "hm", None, 1),
        ({"tools": TOOLS}, CALL[:-15], None, CALL[:-15], 0),
        ({"tools": TOOLS, "tool_choice": "required"}, f"\n\n{CALL}", None, None, 1),
    ],
)
def test_reasoning_content_and_calls(server, stream, fields, output, reasoning, content, calls):
    server.scheduler.say(output)
    choice = chat(server, stream, **fields)
    message = choice.message
    assert (message.role, message.content or None) == ("assistant", content)
    assert getattr(message, "reasoning", None) == getattr(message, "reasoning_content", None) == reasoning
    made = message.tool_calls or []
    assert [(call.function.name, json.loads(call.function.arguments)) for call in made] == [("add", {"a": 1})] * calls
    assert len({call.id for call in made}) == calls
    assert choice.finish_reason == ("tool_calls" if calls else "stop")


def test_kimis_call_ids_count_on_through_the_conversation(tmp_path):
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{}"}}]}
    own = "<|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{}<|tool_call_end|>"
    with Server(tmp_path, tool_call_parser="kimi_k2") as server:
        for choice in ("auto", "required"):
            server.scheduler.say(f"<|tool_calls_section_begin|>{own * 2}<|tool_calls_section_end|>")
            calls = chat(server, True, messages=[*HELLO, past], tools=TOOLS, tool_choice=choice).message.tool_calls
            assert [call.id for call in calls] == ["functions.add:1", "functions.add:2"]


def test_the_template_gets_plain_messages_and_bos_comes_once(server):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "2"},
    ]
    assert chat(server, False, messages=messages, max_completion_tokens=3).message.content == "xxx"
    assert prompt_of(server) == (
        '<s>[system]a\nb[assistant]<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>[tool]2[assistant]'
    )


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_tools_are_offered_unless_the_choice_is_none(server, choice):
    chat(server, False, tools=TOOLS, tool_choice=choice, max_tokens=1)
    assert (json.dumps(TOOLS) in prompt_of(server)) == (choice == "auto")


def test_a_tag_in_the_users_text_opens_no_reasoning(server):
    server.scheduler.say("Hi")
    assert chat(server, False, messages=[{"role": "user", "content": "What is <think>"}]).message.content == "Hi"


@pytest.mark.parametrize("stream", [False, True])
def test_logprobs(server, stream):
    server.scheduler.say("é")
    entries = chat(server, stream, logprobs=True, top_logprobs=2).logprobs.content
    assert [(entry.bytes, entry.logprob) for entry in entries[:2]] == [([0xC3], -1.95), ([0xA9], -1.69)]
    assert [(top.token, top.logprob) for top in entries[0].top_logprobs] == [("A", -0.1), ("B", -0.2)]
