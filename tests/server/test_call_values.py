# ruff: noqa: RUF001
"""Calls with awkward values come back as they were written, in every format and wherever the text is cut."""

import json
import random

import pytest

from moesaic.frontend.formats import TOOL_FORMATS
from moesaic.frontend.parsing import cursor
from tests.server.test_output_parser import parse

TEXT = {"type": "string"}
SCHEMAS = {
    "save": {
        "properties": {
            "path": TEXT,
            "body": {"$ref": "#/$defs/text"},
            "count": {"type": "number"},
            "labels": {"type": "array"},
            "options": {"type": ["object", "null"]},
        },
        "$defs": {"text": TEXT},
    },
    "now": {},
}
BARE_FORMATS = [name for name, form in TOOL_FORMATS.items() if form.pairs]
BITS = (
    *(
        "",
        " ",
        "\n",
        "\n\n",
        "\t",
        "\r\n",
        "\0",
        '"',
        "'",
        "\\",
        "\\n",
        "\\u12",
        "é",
        "🙂",
        "<",
        ">",
        "</",
        "&lt;",
        "```",
    ),
    *("7", "-0.5", "null", "True", "[1]", '{"a": 1}', "}", "]", ",", "word", "<think>", "</think>"),
)
TAGS = {
    "deepseekv32": (
        '<｜DSML｜invoke name="x">',
        "</｜DSML｜invoke>",
        '<｜DSML｜parameter name="x" string="true">',
        "</｜DSML｜parameter>",
    ),
    # After a word the last would begin a call, and half a call in one value pairs up with a closing tag in a later one.
    "glm": ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "(<arg_key>x</arg_key><arg_value>"),
    "minimax_m2": ('<invoke name="x">', "</invoke>", '<parameter name="x">', "</parameter>"),
    "qwen3_coder": ("<function=x>", "</function>", "<parameter=x>", "</parameter>"),
}
TAGS["deepseekv4"] = TAGS["deepseekv32"]


def write(name, calls, dumps=lambda value: json.dumps(value, ensure_ascii=False)):
    """As each family's template does."""

    def pairs(arguments, pattern):
        return "".join(
            pattern.format(
                key=key,
                value=value if isinstance(value, str) else dumps(value),
                flag=json.dumps(isinstance(value, str)),
            )
            for key, value in arguments.items()
        )

    def one(tool, arguments):
        entry = dumps({"name": tool, "arguments": arguments})
        pair = '<｜DSML｜parameter name="{key}" string="{flag}">{value}</｜DSML｜parameter>\n'
        return {
            "deepseekv3": f"function<｜tool▁sep｜>{tool}\n```json\n{dumps(arguments)}\n```",
            "deepseekv31": f"{tool}<｜tool▁sep｜>{dumps(arguments)}",
            "deepseekv32": f'\n<｜DSML｜invoke name="{tool}">\n{pairs(arguments, pair)}</｜DSML｜invoke>',
            "kimi_k2": f"functions.{tool}:0<|tool_call_argument_begin|>{dumps(arguments)}",
            "glm": tool + pairs(arguments, "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
            "minimax_m2": f'\n<invoke name="{tool}">\n'
            + pairs(arguments, '<parameter name="{key}">{value}</parameter>\n')
            + "</invoke>",
            "qwen": f"\n{entry}\n",
            "qwen3_coder": f"\n<function={tool}>\n"
            + pairs(arguments, "<parameter={key}>\n{value}\n</parameter>\n")
            + "</function>\n",
            "granite": entry,
        }[name.replace("deepseekv4", "deepseekv32")]

    form, written = TOOL_FORMATS[name], [one(*call) for call in calls]
    if name == "granite":
        return f"<|tool_call|>[{', '.join(written)}]"
    if form.closer == "</tool_call>":
        return "\n".join(f"<tool_call>{call}</tool_call>" for call in written)
    if form.pairs:
        return form.openers[0] + "".join(written) + "\n" + form.closer
    between = "\n" if name == "deepseekv3" else ""
    return form.openers[0] + between.join(form.inner + call + form.inner_end for call in written) + form.closer


def tags_of(name):
    form = TOOL_FORMATS[name]
    return [*form.openers, form.closer, *TAGS.get(name, (form.inner, form.inner_end))]


def random_calls(name, rng):
    def text():
        bits = rng.choices(BITS, k=rng.randint(0, 4))
        # Two neighbouring tags can spell the end of one argument and the start of another, so words part them.
        bits += [f"{tag}{rng.choice(('a', ' b', '.'))}" for tag in rng.choices(tags_of(name), k=rng.randint(0, 3))]
        rng.shuffle(bits)
        if rng.random() < 0.15:
            example = write(name, [("save", {"path": "a", "body": "b", "count": 1}), ("now", {})][: rng.randint(1, 2)])
            return rng.choice(BITS) + example + rng.choice(BITS)
        return "".join(bits) + rng.choice(("", "", *tags_of(name)))

    def value(depth=0):
        kind = rng.randrange(5 - 2 * (depth > 1))
        if kind > 2:
            items = [value(depth + 1) for _ in range(rng.randint(0, 2))]
            return items if kind == 3 else {rng.choice(BITS): item for item in items}
        return (text(), rng.choice((0, -1.5e-9, 2**70)), rng.choice((True, False, None)))[kind]

    def arguments():
        options = rng.choice((None, {text(): value()}))
        made = {"path": text(), "body": text(), "count": rng.choice((3, -0.5)), "labels": [value()], "options": options}
        return dict(rng.sample(list(made.items()), rng.randint(1, 3)))

    return [("save", arguments()) if rng.random() < 0.85 else ("now", {}) for _ in range(rng.randint(1, 2))]


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_random_calls_come_back(name):
    rng = random.Random(name)
    for round_number in range(150):
        calls = random_calls(name, rng)
        text, expected = "So. " + write(name, calls), ("", "So.", calls)
        assert parse(name, text, schemas=SCHEMAS) == expected, text  # a character at a time
        for cut in range(len(text) + 1) if round_number < 12 else (0,):
            assert parse(name, [text[:cut], text[cut:]], schemas=SCHEMAS) == expected, (text, cut)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_value_may_hold_the_tags_that_end_a_call(name):
    whole = write(name, [("save", {"body": "MARK"})])
    start, _, end = whole.partition("MARK")
    for body in (end, f"a{end} b", f"a{end}{end}", start, f"{start}x{end}\n{start}y{end}", "".join(tags_of(name))):
        calls = [("save", {"body": body.replace("save", "other"), "path": "p"}), ("save", {"path": "p"})]
        assert parse(name, write(name, calls), schemas=SCHEMAS) == ("", "", calls)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_damaged_markup_never_gives_wrong_arguments(name):
    """One stretch of the markup, not of the values, is left out or garbled."""
    calls = [("save", {"path": "AAA", "body": "BBB", "count": 333}), ("save", {"body": "DDD"})]
    text, rng = write(name, calls), random.Random(0)
    # Without `required`, a value whose key has gone altogether reads as the end of the value before it.
    schemas = {"save": SCHEMAS["save"] | {"required": ["body", "count"]}}
    tags = [(at, text.index(">", at) + 1) for at, sign in enumerate(text) if sign == "<"]
    for start, end in tags:
        for damage in ("", text[start : end - 1] + "/>", text[start : start + 2] + text[start + 3 : end]):
            damaged = text[:start] + damage + text[end:]
            found = parse(name, [damaged], schemas=schemas)
            assert all(("save", arguments) in calls for _, arguments in found[2]), damaged
            cut = rng.randrange(len(damaged))
            assert parse(name, [damaged[:cut], damaged[cut:]], schemas=schemas) == found


@pytest.mark.parametrize("name", BARE_FORMATS)
def test_a_number_never_swallows_the_next_argument(name):
    text = write(name, [("save", {"count": 333, "body": "BBB"})])
    key = TOOL_FORMATS[name].pairs.key.search(text, text.index("333"))
    damaged = text.replace(key[0], "")
    assert parse(name, damaged, schemas=SCHEMAS) == parse(name, [damaged], schemas=SCHEMAS) == ("", damaged, [])


@pytest.mark.parametrize("name", BARE_FORMATS)
def test_space_around_a_declared_key_is_dropped(name):
    text = write(name, [("save", {"path ": "7", " other": "a"})])
    assert parse(name, text, schemas=SCHEMAS)[2] == [("save", {"path": "7", " other": "a"})]


@pytest.mark.parametrize("name", TOOL_FORMATS)
@pytest.mark.parametrize(
    ("written", "labels"),
    [
        ('["a\tb\nc"]', ["a\tb\nc"]),
        ("['a', \"it's\", 'b\\'\\x41', True, None]", ["a", "it's", "b'A", True, None]),
        ('[1, {"a": 2,},]', [1, {"a": 2}]),
        (r'["\d+\.py"]', [r"\d+\.py"]),
        (r'["\ud83d\ude42\u00e9\/"]', ["🙂é/"]),
        (r'["C:\data\new"]', None),
        (r'["\ud83d"]', None),
        ('[{a: 1, b_2 : {c: "d: e"}}]', [{"a": 1, "b_2": {"c": "d: e"}}]),
        ('["a" "b"]', None),
        ("[a, b]", None),
        ("[01]", None),
        ("[NaN]", None),
        pytest.param("[" * 999 + "]" * 999, None, id="deep"),
    ],
)
def test_near_json_is_repaired_only_where_it_has_one_meaning(name, written, labels):
    text = write(name, [("save", {"labels": [0]})]).replace("[0]", written)
    expected = ("", text, []) if labels is None else ("", "", [("save", {"labels": labels})])
    assert parse(name, text, schemas=SCHEMAS) == parse(name, [text], schemas=SCHEMAS) == expected


@pytest.mark.parametrize(
    ("entry", "arguments"),
    [
        ('{"arguments": {"count": 1}, "name": "save"}', {"count": 1}),
        ('{"name": "save", "parameters": {"count": 1}, "id": 3}', {"count": 1}),
        ('{"name": "save", "arguments": "{\\"count\\": 1}"}', {"count": 1}),
        ('{"name": "save"}', {}),
        ('{"name": "save", "count": 1}', None),
        ('{"name": "save", "arguments": {"count": 1}, "path": "a"}', None),
        ('{"name": "save", "arguments": {"count": 1}}, "path": "a"}}', None),
        ('{"name": "save", "arguments": [1]}', None),
    ],
)
def test_the_forms_of_a_json_call(entry, arguments):
    calls = parse("qwen", f"<tool_call>{entry}</tool_call>", schemas=SCHEMAS)[2]
    assert calls == ([] if arguments is None else [("save", arguments)])


@pytest.mark.parametrize("name", BARE_FORMATS)
def test_no_text_is_read_again_and_again(name, monkeypatch):
    start = write(name, [("save", {"body": "MARK"})]).partition("MARK")[0]
    text, searched, search = start * 3000, [], cursor.Cursor.search

    def counting(self, pattern, at):
        match = search(self, pattern, at)
        searched.append((match.end() if match else len(self.text)) - at)
        return match

    monkeypatch.setattr(cursor.Cursor, "search", counting)
    assert parse(name, [text], thinking=True, schemas=SCHEMAS) == (text, "", [])
    assert sum(searched) < 5 * len(text)


@pytest.mark.parametrize("name", BARE_FORMATS)
def test_a_constant_in_capitals_has_the_schemas_type(name):
    schemas = {"save": {"properties": {"flag": {"type": "boolean"}, "text": {"type": ["string", "boolean"]}}}}
    text = write(name, [("save", {"flag": False, "text": "FALSE"})]).replace(">false<", ">FALSE<")
    calls = parse(name, text.replace("\nfalse", "\nFALSE"), schemas=schemas)[2]
    assert calls == [("save", {"flag": False, "text": "FALSE"})]


@pytest.mark.parametrize(
    ("before", "tool", "after", "is_call"),
    [
        ("", "save", "", True),
        ("So.\n", "save", "\n", True),
        ("", "other", "", False),
        ("```\n", "save", "\n```", False),
    ],
)
def test_granites_list_without_its_marker_is_a_call_if_it_ends_the_output(before, tool, after, is_call):
    calls = [(tool, {"path": "a"}), (tool, {})]
    text = before + write("granite", calls).removeprefix("<|tool_call|>") + after
    expected = ("", before.strip(), calls) if is_call else ("", text, [])
    assert parse("granite", text, schemas=SCHEMAS) == parse("granite", [text], schemas=SCHEMAS) == expected
