# ruff: noqa: RUF001, E501
"""Messages to a prompt: untidy histories, templates' quirks, and messages that are continued."""

import json

import pytest

from moesaic.config.errors import ConfigError
from moesaic.frontend.chat_template import ChatTemplate
from moesaic.frontend.errors import RequestError
from tests.server.stand_in import make_job, write_checkpoint
from tests.server.test_output_parser import SCHEMAS

ASK = {"role": "user", "content": "Q <think>"}
WALKS_ARGUMENTS = (
    "{% for m in messages %}{% for c in m.tool_calls %}{% for k, v in c.function.arguments.items() %}"
    "<arg_key>{{ k }}={{ v }}{% endfor %}{% endfor %}{% endfor %}"
)
# Like Qwen's and GLM's, it trims an answer and rewrites its reasoning.
REWRITES = (
    "{% for m in messages %}[{{ m.role }}]{% if m.role == 'assistant' %}<think>\\n{{ m.reasoning_content }}</think>"
    "{{ m.content.split('</think>')[-1].strip() }}{% for c in m.tool_calls %}<tool_call>{{ c.function.name }}</tool_call>{% endfor %}"
    "{% else %}{{ m.content }}{% endif %}[end]{% endfor %}{% if add_generation_prompt %}[assistant]<think>{% endif %}"
).replace("\\n", "{{ '\\n' }}")


def template_of(folder, source):
    return ChatTemplate(make_job(write_checkpoint(folder, source)), {})


def called(*calls):
    made = [{"id": call_id, "function": {"name": name, "arguments": arguments}} for call_id, name, arguments in calls]
    return {"role": "assistant", "content": None, "tool_calls": made}


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"a": "x\ty"}', "a=x\ty"),
        (json.dumps('{"a": 1}'), "a=1"),
        ({"a": 1}, "a=1"),
        ('{"a": "cu', 'invalid_arguments={"a": "cu'),
        ("[1]", "invalid_arguments=[1]"),
        (7, "invalid_arguments=7"),
        ('{"a": "\\ud800"}', 'invalid_arguments={"a": "\\ud800"}'),
        pytest.param("[" * 9999, "invalid_arguments=" + "[" * 9999, id="deep"),
        ("null", ""),
        (" ", ""),
        (None, ""),
    ],
)
def test_a_past_call_renders_whatever_its_arguments_are(tmp_path, arguments, shown):
    prompt = template_of(tmp_path, WALKS_ARGUMENTS).render([called(("1", "f", arguments))])
    assert prompt.removeprefix("<arg_key>") == shown


def test_a_bad_message_is_named(tmp_path):
    with pytest.raises(RequestError, match=r"messages\[1\], tool_calls"):
        template_of(tmp_path, WALKS_ARGUMENTS).render([ASK, {"role": "assistant", "tool_calls": [{"function": {}}]}])


def test_kimi_sees_the_ids_that_it_was_trained_on(tmp_path):
    source = (
        "{# <|tool_calls_section_begin|> #}{% for m in messages %}{% for c in m.tool_calls %}call {{ c.id }},{% endfor %}"
        "{% if m.role == 'tool' %}{{ m.content }} {{ m.tool_call_id }},{% endif %}{% endfor %}"
    )

    def result(call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    messages = [called(("x", "a", ""), ("y", "b", "")), result("y", "B"), result("x", "A")]
    messages += [called(("x", "c", ""), ("x", "d", "")), result("x", "C"), result("x", "D")]
    assert template_of(tmp_path, source).render(messages).replace("functions.", "") == (
        "call a:0,call b:1,A a:0,B b:1,call c:2,call d:3,C c:2,D d:3,"
    )
    assert messages[0]["tool_calls"][0]["id"] == "x"


def test_later_system_messages_suit_a_template_that_takes_one(tmp_path):
    source = (
        "{% for m in messages %}{{ raise_exception('first only') if m.role == 'system' and not loop.first }}"
        "[{{ m.role }}]{{ m.content }}{% endfor %}"
    )
    messages = [{"role": role, "content": role[0]} for role in ("system", "developer", "user", "system")]
    assert template_of(tmp_path, source).render(messages) == "[system]s\n\nd[user]u[user]s"


@pytest.mark.parametrize(
    ("final", "end", "thinking"),
    [
        ({"content": " One, two, \n"}, "<think>\n</think> One, two, \n", False),
        ({"content": None}, "<think>\n</think>", False),
        ({"content": "Write <think> so"}, "<think>\n</think>Write <think> so", False),
        ({"content": "<think>\nhm, "}, "<think>\nhm, ", True),
        ({"content": "<think>hm</think>So"}, "<think>hm</think>So", False),
        ({"content": "hm</think>So"}, "<think>hm</think>So", False),
        ({"content": "", "reasoning": "hm, "}, "<think>\nhm, ", True),
        ({"content": "So", "reasoning_content": "hm"}, "<think>\nhm</think>So", False),
        ({"content": [{"type": "text", "text": "<tool_call>"}]}, "<think>\n</think><tool_call>", False),
        (called(("1", "f", "{}")), "<think>\n</think><tool_call>f</tool_call>", False),
    ],
)
def test_a_final_message_is_continued_as_it_was_sent(tmp_path, final, end, thinking):
    prompt = template_of(tmp_path, REWRITES).prompt([ASK, {"role": "assistant"} | final], continue_final_message=True)
    assert (prompt.text, prompt.thinking) == (f"[user]Q <think>[end][assistant]{end}", thinking)


def test_a_continued_message_keeps_reasoning_that_the_template_drops(tmp_path):
    source = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}{{ '[assistant]<think>' if add_generation_prompt }}"
    final = {"role": "assistant", "reasoning": "hm", "content": "So"}
    assert (
        template_of(tmp_path, source)
        .render([ASK, final], continue_final_message=True)
        .endswith("t]<think>hm</think>So")
    )


def test_a_chosen_template_file(tmp_path):
    path = tmp_path / "mine.jinja"
    job = make_job(write_checkpoint(tmp_path), chat_template=str(path))
    for content in (None, b""):
        if content is not None:
            path.write_bytes(content)
        with pytest.raises(ConfigError, match=r"mine\.jinja"):
            ChatTemplate(job, {})
    path.write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\nend")
    assert ChatTemplate(job, {}).render([{"role": "user", "content": "a"}]) == "a\nend"


def test_a_template_like_deepseeks_is_told_of_the_tools(tmp_path):
    source = (
        "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% for call in m.tool_calls %}"
        "{{ call.function.name + '<｜tool▁sep｜>' + call.function.arguments }}{% endfor %}{% endfor %}"
    )
    template = ChatTemplate(make_job(write_checkpoint(tmp_path, source)), {})
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": '{"a":1}'}}]}
    tools = [{"type": "function", "function": {"name": "find", "parameters": SCHEMAS["find"]}}]
    prompt = template.render([{"role": "system", "content": "Be brief."}, past], tools)
    assert prompt.startswith("[system]Be brief.\n\n## Tools") and json.dumps(SCHEMAS["find"]) in prompt
    assert prompt.endswith('[assistant]find<｜tool▁sep｜>{"a":1}')


@pytest.mark.parametrize(
    ("body", "shown"),
    [
        ("{# <|tool_call|> #}{{ message.content }}", '<|tool_call|>[{"name": "find", "arguments": {"a": 1}}]'),
        (
            "{% if message.role == 'assistant' and message['content'] is none %}{{ message.tool_calls[0].function.name }}{% endif %}",
            "find",
        ),
    ],
    ids=["granite", "deepseek"],
)
def test_a_past_call_is_never_dropped(tmp_path, body, shown):
    source = "{% for message in messages %}" + body + "{% endfor %}"
    past = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "find", "arguments": '{"a":1}'}}],
    }
    assert ChatTemplate(make_job(write_checkpoint(tmp_path, source)), {}).render([past]) == shown


@pytest.mark.parametrize(
    ("source", "tools", "words"),
    [
        ("{{ messages }}", [{"function": {"name": "a"}}], "no place for tools"),
        ("{{ ''.__class__.__mro__ }}", None, "unsafe"),
    ],
)
def test_templates_that_cannot_serve(tmp_path, source, tools, words):
    template = ChatTemplate(make_job(write_checkpoint(tmp_path, source)), {})
    with pytest.raises(RequestError, match=words):
        template.render([{"role": "user", "content": "a"}], tools)
