import json

import pytest

from moesaic.protocol.sampling import ThinkingBudget
from moesaic.protocol.steps import unpack
from tests.server.stand_in import CONTEXT, Server, byte_tokenizer, events_of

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


def post(server, **fields):
    return server.http.post("/v1/chat/completions", json={"messages": HELLO} | fields)


def deltas_of(server, **fields):
    choices = [event["choices"][0] for event in events_of(post(server, stream=True, **fields))]
    return [choice["delta"] for choice in choices], choices[-1]["finish_reason"]


@pytest.mark.parametrize("tool_stream", [True, False])
def test_a_calls_arguments_arrive_while_it_is_written(server, tool_stream):
    server.scheduler.say(CALL.replace("1", json.dumps("long " * 60)))
    deltas, _ = deltas_of(server, tools=TOOLS, tool_stream=tool_stream)
    first, *rest = [call for delta in deltas for call in delta.get("tool_calls", ())]
    assert first["function"]["name"] == "add" and all(call.keys() == {"index", "function"} for call in rest)
    assert len(rest) > 3 if tool_stream else not rest
    assert json.loads("".join(call["function"]["arguments"] for call in (first, *rest))) == {"a": "long " * 60}


@pytest.mark.parametrize(
    ("output", "limit", "reason"), [(CALL, 36, "length"), (CALL.replace("1}", "1 2}"), 99, "stop")]
)
def test_a_broken_call_is_content_or_is_left_as_invalid_json(server, output, limit, reason):
    server.scheduler.say(output)
    whole = chat(server, False, tools=TOOLS, max_tokens=limit)
    assert (whole.finish_reason, whole.message.tool_calls) == (reason, None)
    assert len(whole.message.content) > 40 and output.startswith(whole.message.content)
    deltas, streamed_reason = deltas_of(server, tools=TOOLS, max_tokens=limit)
    arguments = "".join(call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ()))
    assert streamed_reason == reason and not any(delta.get("content") for delta in deltas)
    assert arguments.startswith("{") and "}" not in arguments


@pytest.mark.parametrize(
    ("fields", "output", "stop", "reasoning", "content", "tokens"),
    [
        (THINKING, "Q: hm</think>A.Q: more", "Q:", "Q: hm", "A.", 5),
        ({}, "\n<think>a\nb</think>\n\nA\nB", "\n", "a\nb", "A", 3),
        ({}, "\nA", "\n", None, "", 0),
        (THINKING, "a < b</think>A", "</think>", "a < b", "", 5),
        (THINKING, "never closed", "closed", "never closed", "", 12),
        (THINKING | {"tools": TOOLS}, f"hm{CALL}", "Q:", "hm", None, 2),
    ],
)
def test_stop_strings_wait_for_the_answer_and_reasoning_is_counted(
    server, fields, output, stop, reasoning, content, tokens
):
    server.scheduler.say(output)
    reply = server.client.chat.completions.create(model="stand-in", messages=HELLO, stop=stop, **fields)
    assert (reply.choices[0].message.reasoning, reply.choices[0].message.content) == (reasoning, content)
    assert reply.usage.completion_tokens_details.reasoning_tokens == tokens


@pytest.mark.parametrize(
    ("fields", "thinks", "budget"),
    [
        ({"thinking": {"type": "enabled"}}, True, None),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, True, 9),
        ({"thinking": {"type": "disabled"}, "reasoning_effort": "high"}, False, None),
        ({"enable_thinking": True, "thinking_budget": 0}, True, 0),
        ({"enable_thinking": True, "thinking_token_budget": -1}, True, None),
        ({"reasoning": {"effort": "low"}}, True, None),
        ({"reasoning": {"effort": "none"}}, False, None),
        ({"reasoning": {"max_tokens": 7}}, True, 7),
        ({"thinking_token_budget": 5}, False, 5),
    ],
)
def test_vendors_switches_and_budgets(server, fields, thinks, budget):
    assert post(server, max_tokens=1, **fields).status_code == 200
    assert prompt_of(server).endswith("<think>\n") == thinks
    asked = server.scheduler.requests[-1].sampling.thinking_budget
    assert asked == (None if budget is None else ThinkingBudget(budget, (259,), () if thinks else (258,)))


@pytest.mark.parametrize(
    ("fields", "content"),
    [
        ({"include_reasoning": False}, "Hi"),
        ({"reasoning": {"exclude": True}}, "Hi"),
        ({"separate_reasoning": False}, "<think>hm</think>\nHi"),
        ({"separate_reasoning": False, "regex": "Hi"}, "<think>hm</think>\nHi"),
    ],
)
def test_reasoning_can_be_hidden_or_left_in_the_content(server, fields, content):
    server.scheduler.say("<think>hm</think>\nHi")
    message = post(server, **fields).json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (None, content)


def test_vendors_fields_that_shape_the_prompt(server):
    post(server, max_tokens=1, verbosity="low", routed_dp_rank=1, prompt_cache_options={"mode": "implicit"})
    assert "Hello\n\nKeep your answers brief." in prompt_of(server) and server.scheduler.requests[-1].dp_rank == 1
    post(server, max_tokens=1, truncate_prompt_tokens=13)
    assert prompt_of(server) == "lo[assistant]"
    fields = {"prompt": "abcde", "truncate_prompt_tokens": -1, "max_tokens": CONTEXT - 3, "stop": "x"}
    assert server.http.post("/v1/completions", json=fields).status_code == 200 and prompt_of(server) == "cde"


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_takes_plain_text(server, stream):
    text = 'say "hi"\n\\'
    server.scheduler.say(f"<tool_call>{json.dumps({'name': 'run', 'arguments': {'input': text}})}</tool_call>")
    past = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "type": "custom", "custom": {"name": "run", "input": "ls"}}],
    }
    tool = {"type": "custom", "custom": {"name": "run"}}
    fields = {"messages": [*HELLO, past], "tools": [tool], "tool_choice": tool}
    messages = deltas_of(server, **fields)[0] if stream else [post(server, **fields).json()["choices"][0]["message"]]
    [call] = [call for message in messages for call in message.get("tool_calls", ())]
    assert (call["type"], call["custom"]) == ("custom", {"name": "run", "input": text})
    assert '"arguments": {"input": "ls"}' in prompt_of(server)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrow_the_grammar_and_not_the_prompt(server, mode):
    other = {"type": "function", "function": {"name": "other"}}
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [other]}}
    assert post(server, max_tokens=1, tools=[*TOOLS, other], tool_choice=choice).status_code == 200
    grammar = server.scheduler.requests[-1].sampling.grammar
    assert '"add"' in prompt_of(server) and "other" in grammar and "add\\x" not in grammar


def test_a_json_answer_may_quote_a_call(server):
    server.scheduler.say(answer := json.dumps({"a": "<tool_call>{'name': 'add'}</tool_call>"}))
    assert chat(server, False, tools=TOOLS, response_format={"type": "json_object"}).message.content == answer


def test_a_continued_message_goes_on_in_its_reasoning_or_its_call(server):
    def go_on(content, output, **fields):
        server.scheduler.say(output)
        messages = [*HELLO, {"role": "assistant", "content": content}]
        return post(server, messages=messages, continue_final_message=True, **fields)

    message = go_on("<think>Let", " me</think>So").json()["choices"][0]["message"]
    assert (message["reasoning"], message["content"]) == (" me", "So")
    message = go_on(f"So {CALL[:30]}", CALL[30:], tools=TOOLS).json()["choices"][0]["message"]
    assert (message["content"], message["tool_calls"][0]["function"]["arguments"]) == (None, '{"a": 1}')
    assert "ends inside a tool call" in go_on(CALL[:30], "", tools=TOOLS, tool_choice="required").text
