# ruff: noqa: RUF001, E501
"""Each family's output, cut at every offset and truncated at every offset."""

import json
import random

import pytest

from moesaic.config.errors import ConfigError
from moesaic.frontend.chat_template import ChatTemplate
from moesaic.frontend.errors import RequestError
from moesaic.frontend.formats import TOOL_FORMATS, choose_reasoning, choose_tool_format
from moesaic.frontend.output_parser import OutputParser
from tests.server.stand_in import make_job, write_checkpoint

SCHEMAS = {"find": {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}, "now": {}}
ARGUMENTS = {"zip": "12345", "days": 3, "tags": ["é", {"a": None}], "note": 'a <b> "c"\nd'}
CALLS = [("find", ARGUMENTS), ("now", {})]
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
BARE = {
    key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for key, value in ARGUMENTS.items()
}


def glm(gap):
    pairs = "".join(f"<arg_key>{key}</arg_key>{gap}<arg_value>{value}</arg_value>{gap}" for key, value in BARE.items())
    return f"<tool_call>find{gap}{pairs}</tool_call>{gap}<tool_call>now{gap}</tool_call>"


# Both calls, as each family's chat template writes them.
SAMPLES = [
    (
        "deepseekv3",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n```json\n{JSON}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseekv31",
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    (
        "deepseekv32",
        '<｜DSML｜function_calls>\n<｜DSML｜invoke name="find">\n'
        + "".join(
            f'<｜DSML｜parameter name="{key}" string="{json.dumps(value == ARGUMENTS[key])}">{value}</｜DSML｜parameter>\n'
            for key, value in BARE.items()
        )
        + '</｜DSML｜invoke>\n<｜DSML｜invoke name="now">\n</｜DSML｜invoke>\n</｜DSML｜function_calls>',
    ),
    (
        "kimi_k2",
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0<|tool_call_argument_begin|>{JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    ("glm", glm("\n")),
    ("glm", glm("")),
    (
        "qwen",
        f'<tool_call>\n{{"name": "find", "arguments": {JSON}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>',
    ),
    (
        "qwen3_coder",
        "<tool_call>\n<function=find>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in BARE.items())
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    ("granite", f'<|tool_call|>[{{"name": "find", "arguments": {JSON}}}, {{"name": "now", "arguments": {{}}}}]'),
]
each_format = pytest.mark.parametrize(("name", "markup"), SAMPLES, ids=[name for name, _ in SAMPLES])


def parse(name, pieces, thinking=False):
    parser = OutputParser(TOOL_FORMATS[name], SCHEMAS, reasons=True, thinking=thinking)
    parts = [*map(parser.feed, pieces), parser.feed("", last=True)]
    calls = [(call.name, json.loads(call.arguments)) for part in parts for call in part.calls]
    return "".join(part.reasoning for part in parts), "".join(part.content for part in parts), calls


@each_format
@pytest.mark.parametrize(
    ("lead", "thinking", "reasoning", "content"),
    [
        ("", False, "", ""),
        (" Let me <look>.\n\n", False, "", " Let me <look>."),
        ("\n<think>\nI need a tool.\n</think>\n\nWait.\n", False, "I need a tool.", "Wait."),
        ("I need a tool.\n</think>\n\n", True, "I need a tool.", ""),
        ("I never close this. ", True, "I never close this.", ""),
        ("I could write OPENER here.</think>", True, "I could write OPENER here.", ""),
    ],
)
def test_every_cut_gives_the_same_result(name, markup, lead, thinking, reasoning, content):
    opener = TOOL_FORMATS[name].openers[0]
    text, expected = lead.replace("OPENER", opener) + markup, (reasoning.replace("OPENER", opener), content, CALLS)
    assert parse(name, text, thinking) == expected
    for cut in range(len(text) + 1):
        assert parse(name, [text[:cut], text[cut:]], thinking) == expected


@each_format
def test_truncated_markup_comes_back_as_content(name, markup):
    for cut in range(len(markup)):
        reasoning, content, calls = parse(name, ["Look: " + markup[:cut]])
        if calls:  # the first call was a whole block of its own
            rest = markup[:cut].partition("</tool_call>")[2].lstrip()
            assert (content, calls) == ("Look:" + rest, CALLS[:1])
        else:
            assert (reasoning, content) == ("", "Look: " + markup[:cut])


@each_format
def test_scrambled_markup_is_cut_proof_and_never_lost(name, markup):
    rng = random.Random(0)
    form = TOOL_FORMATS[name]
    bits = [*form.openers, form.closer, "<think>", "</think>", " ", "\n", "a", "<", markup, markup[:70], markup[40:]]
    for _ in range(150):
        text, thinking = "".join(rng.choices(bits, k=rng.randint(0, 12))), rng.random() < 0.5
        cuts = sorted(rng.choices(range(len(text) + 1), k=len(text) // 4))
        whole = parse(name, [text], thinking)
        assert parse(name, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], thinking) == whole
        if not (whole[2] or thinking or "think>" in text):
            assert whole == ("", text, [])


def test_an_argument_may_quote_the_closer():
    text = '<tool_call>{"name": "now", "arguments": {"a": "</tool_call>"}}</tool_call>'
    assert parse("qwen", text) == ("", "", [("now", {"a": "</tool_call>"})])


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string"}, ["null", "7", '"a"', "[1]", "True"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, [None, "7", "a"]),
        ({"type": ["string", "array"]}, [[1], "null", "[1"]),
        ({"enum": ["1", None]}, ["1", None]),
        ({"type": {"not": "a schema"}, "anyOf": 3}, [7, True, "a"]),
    ],
)
def test_the_schema_tells_a_bare_string_from_json(schema, values):
    for value in values:
        bare = value if isinstance(value, str) else json.dumps(value)
        parser = OutputParser(TOOL_FORMATS["glm"], {"f": {"properties": {"a": schema}}})
        [call] = parser.feed(f"<tool_call>f<arg_key>a</arg_key><arg_value>{bare}</arg_value></tool_call>").calls
        assert json.loads(call.arguments) == {"a": value}


@each_format
def test_a_template_that_writes_a_format_selects_it(name, markup):
    assert choose_tool_format(None, markup) == name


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


def test_parser_names():
    assert [choose_tool_format(name, "") for name in ("deepseek_v31", "glm45", "none")] == ["deepseekv31", "glm", None]
    assert choose_reasoning("deepseek-r1", "") and not choose_reasoning("none", "<think>")
    for choose in (choose_tool_format, choose_reasoning):
        with pytest.raises(ConfigError, match="llama3 is not known"):
            choose("llama3", "")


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
