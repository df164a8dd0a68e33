"""The API's grammars, enforced by the worker's masks."""

import json
import re

import jsonschema
import pytest
import torch

from moesaic.frontend.call_grammars import constrain_calls
from moesaic.frontend.formats import TOOL_FORMATS
from moesaic.frontend.grammars import build_grammar, choice_rule, json_rule, regex_rule
from moesaic.models.families import read_model_spec
from moesaic.parallel.groups import Group
from moesaic.protocol.sampling import SamplingParams
from moesaic.protocol.steps import Admission, GroupPlan, StepHeader, StepPlan, pack
from moesaic.worker.sampling.grammar import Grammars
from tests.server.stand_in import ADDED, CONFIG, EOS, byte_tokenizer, write_checkpoint
from tests.server.test_call_grammars import FIND, NOTHING
from tests.server.test_output_parser import each_format

POINT = {
    "type": "object",
    "properties": {
        "x": {"$ref": "#/$defs/small"},
        "tags": {"type": "array", "items": {"enum": ["é", None]}, "maxItems": 3},
    },
    "required": ["x"],
    "additionalProperties": False,
    "$defs": {"small": {"type": "integer", "minimum": -5, "maximum": 20}},
}
SCHEMAS = {"plot": POINT, 'a"b': {"type": "object"}}
TOOLS = {"calls": constrain_calls(None, SCHEMAS, True).rules, "openers": ["<tool_call>", "CALL:"]}
PLOT = '{"name": "plot", "arguments": {"x": 1}}'


def open_grammars(folder):
    return Grammars(str(folder), read_model_spec(folder), Group())


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    return open_grammars(write_checkpoint(tmp_path_factory.mktemp("grammar")))


@pytest.fixture(autouse=True)
def patient_steps(monkeypatch):
    monkeypatch.setattr("moesaic.worker.sampling.grammar.WAIT_SECONDS", 60)


def begin(grammars, **fields):
    grammars.begin(StepPlan(StepHeader(step=0, group_tokens=pack([9])), GroupPlan(**fields)))


def admit(grammars, row, grammar, produced=()):
    token_ids, sampling = pack([1, *produced]), SamplingParams(grammar=grammar)
    admission = Admission(row=row, token_ids=token_ids, prompt_length=1, sampling=sampling, stop_token_ids=[EOS])
    begin(grammars, admitted=[admission])


def admits(grammars, grammar, text, added=ADDED):
    admit(grammars, 0, grammar)
    for token in [*byte_tokenizer(added).encode(text).ids, EOS]:
        logits = torch.zeros(1, CONFIG["vocab_size"])
        grammars.mask(logits, [(0, 0)])
        assert grammars.take_report() is None
        if logits[0, token] < 0:
            return False
        grammars.record(torch.tensor([token]), [(0, 0)], None)
    return True


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        (
            build_grammar(json_rule(POINT)),
            ['{"x":1}', '{\n  "x": 20\n}'],
            ['{"x":21}', '{"x":1', "{" + " " * 40 + '"x":1}'],
        ),
        (build_grammar(regex_rule(r"a/\d+\n")), ["a/12\n"], ["a/\n", "a/1"]),
        (build_grammar(choice_rule(["yes", 'n"é\n'])), ["yes", 'n"é\n'], ["ye", ""]),
        (build_grammar('"A"', thinking=True), ["hm {\n</think>\n\nA", "</think>A"], ["A", "hm</think>B</think>A"]),
        (build_grammar('"A"', may_think=True), ["A", "<think>hm</think>A"], ["hm</think>A", "<think>A"]),
        (
            build_grammar(**TOOLS, must_call=True),
            [f"<tool_call>[{PLOT}]", f'<tool_call>[{PLOT}, {{"name": "a\\"b", "arguments": {{}}}}]'],
            ["Hi", "<tool_call>[]", f"<tool_call>[{PLOT.replace('1', '99')}]"],
        ),
        (
            build_grammar(**TOOLS | {"calls": constrain_calls(None, SCHEMAS, False).rules}, must_call=True),
            [f"<tool_call>[{PLOT}]"],
            [f"<tool_call>[{PLOT}, {PLOT}]"],
        ),
        (build_grammar(**TOOLS), ["Hi", f"Hi CALL:[{PLOT}]", f"<tool_call>[{PLOT}]"], ["Hi CALL: no", "<tool_call>"]),
        (build_grammar(**TOOLS, thinking=True), ["CALL: no</think>Hi", f"</think>CALL:[{PLOT}]"], ["</think>CALL: no"]),
        (build_grammar('"A"', **TOOLS), ["A", f"CALL:[{PLOT}]"], ["B"]),
    ],
    ids=[
        "schema",
        "regex",
        "choice",
        "thinking",
        "may think",
        "required",
        "named",
        "strict",
        "strict thinking",
        "either",
    ],
)
def test_what_a_grammar_admits(grammars, grammar, good, bad):
    assert [text for text in good + bad if admits(grammars, grammar, text)] == good


@pytest.mark.parametrize("seed", range(10))
def test_random_logits_give_valid_text_and_leave_other_rows_alone(grammars, seed):
    generator = torch.Generator().manual_seed(seed)
    rules = {3: build_grammar(json_rule(POINT)), 5: build_grammar(regex_rule("[a-cé]{2,9}!"))}
    made = {3: [], 5: []}
    for step in range(400):
        draws = [(at, row) for at, row in ((2, 3), (0, 5)) if EOS not in made[row]]
        if not draws:
            break
        for _, row in draws if step % 7 == 0 else ():  # as after a preemption
            admit(grammars, row, rules[row], made[row])
        logits = torch.randn(3, CONFIG["vocab_size"], generator=generator)
        grammars.mask(logits, draws)
        assert logits[1].isfinite().all()
        grammars.record(logits.argmax(1), draws, None)
        for at, row in draws:
            made[row].append(int(logits[at].argmax()))
    jsonschema.validate(json.loads(bytes(made[3][:-1])), POINT)
    assert re.fullmatch("[a-cé]{2,9}!", bytes(made[5][:-1]).decode())


@each_format
def test_a_marker_can_be_written_as_its_own_token(tmp_path, name, markup):
    added = (*ADDED, *sorted(set(re.findall(r"</?\W?(?:tool|arg)[^<>]*>|\WDSML\W", markup)) - set(ADDED)))
    folder = write_checkpoint(tmp_path, added=added)
    calls = constrain_calls(TOOL_FORMATS[name], {"find": FIND, "now": NOTHING}, several=True)
    grammar = build_grammar(calls=calls.rules, openers=calls.form.openers, must_call=True)
    assert admits(open_grammars(folder), grammar, markup, added)


def test_thousands_of_choices(grammars):
    assert admits(grammars, build_grammar(choice_rule(["", *(f"a.{n}" for n in range(3000))])), "a.2999")
