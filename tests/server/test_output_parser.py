# ruff: noqa: RUF001, E501
"""Each family's output, cut at every offset and truncated at every offset."""

import itertools
import json
import random

import pytest

from moesaic.config.errors import ConfigError
from moesaic.frontend.formats import TOOL_FORMATS, choose_reasoning, choose_tool_format
from moesaic.frontend.output_parser import Expected, OutputParser
from moesaic.frontend.parsing.events import Arguments, CallStart, Content, Reasoning, ToolCall, gather

SCHEMAS = {"find": {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}, "now": {}}
ARGUMENTS = {"zip": "12345", "days": 3, "tags": ["é", {"a": None}], "note": 'a <b> "c"\nd'}
LISTED = {"find": {"properties": SCHEMAS["find"]["properties"] | {"tags": {"type": "array"}}}}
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
        "minimax_m2",
        '<minimax:tool_call>\n<invoke name="find">\n'
        + "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in BARE.items())
        + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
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


def events_in(name, pieces, **expected):
    parser = OutputParser(Expected(**{"form": TOOL_FORMATS[name], "schemas": SCHEMAS, "reasons": True} | expected))
    return [event for piece in pieces for event in parser.feed(piece)] + parser.feed("", last=True)


def parse(name, pieces, thinking=False, **expected):
    parts = gather(events_in(name, pieces, thinking=thinking, **expected))
    texts = ("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Reasoning, Content))
    return *texts, [(part.name, json.loads(part.arguments)) for part in parts if isinstance(part, ToolCall)]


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
@pytest.mark.parametrize(
    ("text", "thinking", "reasoning", "content"),
    [
        ("<think>hm CALLS</think>", False, "hm", ""),
        ("hm CALLS\nand so.\n</think>\nDone.", True, "hmand so.", "Done."),
        ("OPENER\nCALLS", False, "", ""),
        ("hm CALLS Done.", True, "hm", "Done."),
        ("CALLS\n<think>hm</think>\nDone.", False, "hm", "Done."),
        ("So.</think>\nCALLS</think>", False, "", "So."),
        ("Close with </think>. CALLS", False, "", "Close with </think>."),
        ("So. <think>hm</think>\nCALLS", False, "hm", "So."),
        ("<think>hm</think>So.\n<think>, hm CALLS</think>", False, "hm, hm", "So."),
        ("Open with <think>. CALLS", False, "", "Open with <think>."),
        ("As in\n<think>hm</think> here. CALLS", False, "", "As in\n<think>hm</think> here."),
        ("As in SKETCH...</think>CALLS", True, "As in SKETCH...", ""),
    ],
)
def test_no_marker_reaches_the_content_wherever_the_calls_stand(name, markup, text, thinking, reasoning, content):
    sketch = markup[: markup.index("12345")]
    text = text.replace("CALLS", markup).replace("SKETCH", sketch).replace("OPENER", TOOL_FORMATS[name].openers[0])
    for pieces in (text, [text]):
        assert parse(name, pieces, thinking) == (reasoning.replace("SKETCH", sketch), content, CALLS)
    assert sum(isinstance(event, CallStart) for event in events_in(name, text, thinking=thinking)) == 2


@each_format
def test_a_call_in_the_reasoning_is_text_if_a_grammar_governs_only_what_follows(name, markup):
    assert parse(name, f"{markup}</think>{markup}", True, calls_in_reasoning=False) == (markup, "", CALLS)


@each_format
def test_a_call_needs_no_opener(name, markup):
    text = "Look.\n" + markup.removeprefix(TOOL_FORMATS[name].openers[0])
    assert parse(name, text) == ("", "Look.", CALLS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen", 'Send {"name": "now", "arguments": {}} to it.'),
        ("qwen3_coder", "Write <function=other>\n</function> or <tool_call> there."),
        ("glm", "The <tool_call> tag, and\nother<arg_key>."),
    ],
)
def test_prose_about_calls_is_text(name, text):
    assert {type(event) for event in events_in(name, text)} == {Content}
    assert parse(name, text) == ("", text, [])


@each_format
def test_a_call_that_is_cut_short_is_content_and_its_streamed_arguments_are_never_json(name, markup):
    for cut in range(len(markup)):
        reasoning, content, calls = parse(name, ["Look: " + markup[:cut]])
        assert not reasoning and calls == CALLS[: len(calls)]
        assert markup[:cut].endswith(content.removeprefix("Look:")) if calls else content == "Look: " + markup[:cut]
        streamed = []
        for event in events_in(name, [markup[:cut]]):
            if isinstance(event, CallStart):
                streamed.append("")
            elif isinstance(event, Arguments):
                streamed[-1] += event.text
        for arguments in streamed[len(calls) :]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(arguments)


@each_format
@pytest.mark.parametrize("thinking", [False, True])
def test_arguments_are_reported_as_they_are_written(name, markup, thinking):
    for start in (markup[: markup.index("12345")], markup[: markup.index('["é"') + 2]):
        parser = OutputParser(Expected(form=TOOL_FORMATS[name], schemas=LISTED, reasons=True, thinking=thinking))
        assert parser.feed(start + "x" * 300 + "\t")[0] == CallStart("find")
        assert parser.feed("more") == [Arguments("more")]


@each_format
def test_a_continued_call_is_reported_whole_and_an_earlier_one_is_not(name, markup):
    for cut, calls in (markup.index("345"), CALLS), (markup.index("now") + 1, CALLS[1:]), (len(markup), []):
        assert parse(name, markup[cut:], prefix="Said. " + markup[:cut]) == ("", "", calls)
    assert parse(name, " more", prefix="Said") == ("", " more", [])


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


@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("functions.get-it:3", "get-it"),
        ("functions.unknown:3", "unknown"),
        ("get-it:3", "get-it"),
        ("functions.get-it", "get-it"),
        ("functions_get_it_3", "get-it"),
        ("functionsgetit3", "get-it"),
        ("functions_run2_1", "run2"),
        ("functions_run_2", "run"),
        ("functionsrun21", None),
        ("call_x7", None),
    ],
)
def test_kimis_ids_name_a_tool_only_beyond_doubt(written, name):
    text = f"<|tool_call_begin|>{written}<|tool_call_argument_begin|>{{}}<|tool_call_end|>"
    _, _, calls = parse("kimi_k2", "<|tool_calls_section_begin|>" + text, schemas={"get-it": {}, "run": {}, "run2": {}})
    assert calls == ([(name, {})] if name else [])


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        ({"type": "string"}, ["null", "7", '"a"', "[1]", "True"]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, [None, "7", "a"]),
        ({"type": ["string", "array"]}, [[1], "null", "[1"]),
        ({"enum": ["1", None]}, ["1", None]),
        ({"$ref": "#/$defs/a~1b"}, ["1", "true"]),
        ({"anyOf": [{"$ref": "#/$defs/a~1b"}, {"type": "null"}]}, ["1", None]),
        ({"allOf": [{"type": ["string", "integer"]}, {"$ref": "#/$defs/a~1b"}]}, ["1"]),
        ({"const": "2"}, ["2"]),
        ({"type": ["string", "integer"], "enum": ["2"]}, ["2"]),
        ({"maxLength": 9}, ["2"]),
        ({"type": "string", "nullable": True}, ["2", None]),
        ({"$ref": "#/properties/a"}, [7]),
        ({"type": {"not": "a schema"}, "anyOf": 3}, [7, True, "a"]),
    ],
)
def test_the_schema_tells_a_bare_string_from_json(schema, values):
    own = {"properties": {"a": schema}}
    roots = (own, {"allOf": [own]}, {"$ref": "#/$defs/own"}, {"additionalProperties": schema})
    for root, value in itertools.product(roots, values):
        bare = value if isinstance(value, str) else json.dumps(value)
        schemas = {"f": root | {"$defs": {"a/b": {"type": "string"}, "own": own}}}
        text = f"<tool_call>f<arg_key>a</arg_key><arg_value>{bare}</arg_value></tool_call>"
        assert parse("glm", text, schemas=schemas)[2] == [("f", {"a": value})]


@each_format
def test_a_template_that_writes_a_format_selects_it(name, markup):
    assert choose_tool_format(None, markup) == name


def test_parser_names():
    assert [choose_tool_format(name, "") for name in ("deepseek_v31", "glm45", "none")] == ["deepseekv31", "glm", None]
    assert choose_reasoning("deepseek-r1", "") and not choose_reasoning("none", "<think>")
    for choose in (choose_tool_format, choose_reasoning):
        with pytest.raises(ConfigError, match="llama3 is not known"):
            choose("llama3", "")
