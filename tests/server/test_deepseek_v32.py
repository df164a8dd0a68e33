# ruff: noqa: RUF001
"""The chat format that DeepSeek-V3.2 gets when its checkpoint has no template."""

import json

import pytest
from msgspec.structs import replace

from moesaic.frontend.chat_template import ChatTemplate, Prompt
from moesaic.frontend.errors import RequestError
from moesaic.frontend.input_processor import InputProcessor
from tests.server.stand_in import ADDED, make_job, write_checkpoint
from tests.server.test_output_parser import parse

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
TOOLS = [{"type": "function", "function": {"name": "é", "parameters": {}}}]
CALLS = [
    {"id": "1", "function": {"name": "find", "arguments": '{"items": ["é", null], "zip": "7", "days": 7}'}},
    {"id": "2", "function": {"name": "now", "arguments": ""}},
]
BLOCK = (
    '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="find">\n'
    '<｜DSML｜parameter name="items" string="false">["é", null]</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="zip" string="true">7</｜DSML｜parameter>\n'
    '<｜DSML｜parameter name="days" string="false">7</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="now">\n\n</｜DSML｜invoke>\n</｜DSML｜function_calls>'
)
RESULTS = "\n\n<function_results>\n<result>found</result>\n<result>noon</result>\n</function_results>\n\n"
ASKED = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
CALLED = [
    {"role": "assistant", "content": "Wait.", "reasoning": "hm", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "2", "content": "noon"},  # out of order, and the format has no ids
    {"role": "tool", "tool_call_id": "1", "content": "found"},
]
ANSWERED = [{"role": "assistant", "content": "A", "reasoning_content": "so"}, {"role": "user", "content": "R"}]
START = f"{BOS}S<｜User｜>Q<｜Assistant｜>"


def job_of(folder, template=None):
    job = make_job(write_checkpoint(folder, template, (*ADDED, "｜DSML｜")))
    return replace(job, model=replace(job.model, model_type="deepseek_v32"))


@pytest.fixture(scope="module")
def input_processor(tmp_path_factory):
    return InputProcessor(job_of(tmp_path_factory.mktemp("v32")))


@pytest.mark.parametrize(
    ("messages", "thinking", "prompt"),
    [
        (ASKED, None, f"{START}</think>"),
        (ASKED, True, f"{START}<think>"),
        (ASKED + CALLED, False, f"{START}</think>Wait.{BLOCK}{EOS}{RESULTS}</think>"),
        (ASKED + CALLED, True, f"{START}<think>hm</think>Wait.{BLOCK}{EOS}{RESULTS}<think>"),
        (
            ASKED + CALLED + ANSWERED,
            True,
            f"{START}</think>Wait.{BLOCK}{EOS}{RESULTS}</think>A{EOS}<｜User｜>R<｜Assistant｜><think>",
        ),
        (ASKED + ASKED[:1], True, f"{BOS}S<｜User｜>QS<｜Assistant｜><think>"),
        (ASKED[:1], False, f"{BOS}S<｜Assistant｜></think>"),
        (ASKED + ANSWERED[:1] + ASKED[:1], False, f"{START}</think>A{EOS}S<｜Assistant｜></think>"),
    ],
)
def test_prompts(input_processor, messages, thinking, prompt):
    template = input_processor.chat_template
    assert template.prompt(messages, variables={"enable_thinking": thinking}) == Prompt(prompt, bool(thinking))


def test_tools_are_offered_in_the_checkpoints_words_and_its_program_never_runs(tmp_path):
    template, encoder = ChatTemplate(job_of(tmp_path), {}), tmp_path / "encoding" / "encoding_dsv32.py"
    with pytest.raises(RequestError, match=r"encoding_dsv32.py cannot be read \(No such file"):
        template.render(ASKED, TOOLS)
    encoder.parent.mkdir()
    for broken, cause in ("def (", "cannot be read"), ("TOOLS_SYSTEM_TEMPLATE = other()", "has no TOOLS_SYSTEM"):
        encoder.write_text(broken)
        with pytest.raises(RequestError, match=cause):
            template.render(ASKED, TOOLS)
    words = "Use <{dsml_token}x> {thinking_start_token}{thinking_end_token}\r\n{tool_schemas}\r\nend\r\n"
    encoder.write_bytes(f'\ufeffraise SystemExit\r\nTOOLS_SYSTEM_TEMPLATE = """{words}"""'.encode())
    offer = "Use <｜DSML｜x> <think></think>\n" + '{"name": "é", "parameters": {}}\n' * 2 + "end\n"
    prompt = template.render(ASKED, TOOLS * 2)
    assert prompt == f"{BOS}S\n\n{offer}<｜User｜>Q<｜Assistant｜></think>"
    assert template.render(ASKED[1:], TOOLS * 2) == prompt.replace(f"{BOS}S", BOS)


def test_what_the_format_writes_is_read_back(input_processor):
    assert input_processor.parsers == {"tool_call_parser": "deepseekv32", "reasoning_parser": "think"}
    assert input_processor.markup_ids[1] == {input_processor.tokenizer.added_ids["｜DSML｜"]}
    calls = [("find", json.loads(CALLS[0]["function"]["arguments"])), ("now", {})]
    assert parse("deepseekv32", f"hm</think>Wait.{BLOCK}", thinking=True) == ("hm", "Wait.", calls)


def test_an_answer_can_be_continued_and_a_result_needs_a_call(input_processor):
    assert (
        input_processor.chat_template.render(ASKED + ANSWERED[:1], continue_final_message=True) == f"{START}</think>A"
    )
    with pytest.raises(RequestError, match="must follow an assistant message"):
        input_processor.chat_template.render(ASKED + CALLED[1:])


def test_a_checkpoints_own_template_wins(tmp_path):
    assert ChatTemplate(job_of(tmp_path, "own"), {}).render(ASKED) == "own"
