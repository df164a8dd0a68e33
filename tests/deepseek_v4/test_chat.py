# ruff: noqa: RUF001
"""The chat format that DeepSeek-V4 gets when its checkpoint has no template."""

import json

import pytest
from msgspec.structs import replace

from moesaic.frontend.chat_template import ChatTemplate
from moesaic.frontend.errors import RequestError
from tests.server import test_deepseek_v32 as v32
from tests.server.test_deepseek_v32 import ANSWERED, ASKED, BOS, CALLED, CALLS, EOS, START, TOOLS
from tests.server.test_output_parser import parse

BLOCK = v32.BLOCK.replace("function_calls", "tool_calls")
RESULTS = "<｜User｜><tool_result>found</tool_result>\n\n<tool_result>noon</tool_result>"
OFFER = '\n\nUse <｜DSML｜x>: {"name": "é", "parameters": {}}.'
ENCODER = 'raise SystemExit\nTOOLS_TEMPLATE = "Use <{dsml_token}x>: {tool_schemas}."\n'
PREVIEW = ENCODER + 'REASONING_EFFORT_MAX = ("Hard" ".")'
RELEASE = ENCODER + 'REASONING_EFFORT_PROMPTS: dict = {"low": "", "high": "Hard.", "max": "Harder."}'


def template_of(folder, encoder):
    job = v32.job_of(folder)
    if encoder:
        (folder / "encoding").mkdir()
        (folder / "encoding" / "encoding_dsv4.py").write_text(encoder)
    return ChatTemplate(replace(job, model=replace(job.model, model_type="deepseek_v4")), {})


def test_prompts(tmp_path):
    template, called = template_of(tmp_path, RELEASE), f"Wait.{BLOCK}{EOS}{RESULTS}"
    for messages, tools, thinking, prompt in [
        (ASKED, None, None, f"{START}</think>"),
        (ASKED + ASKED[1:], None, True, f"{BOS}S<｜User｜>Q\n\nQ<｜Assistant｜><think>"),
        (ASKED + ANSWERED, None, True, f"{START}</think>A{EOS}<｜User｜>R<｜Assistant｜><think>"),
        (ASKED + CALLED + ASKED[1:], None, False, f"{START}</think>{called}\n\nQ<｜Assistant｜></think>"),
        (ASKED[1:], TOOLS, False, f"{BOS}{OFFER}<｜User｜>Q<｜Assistant｜></think>"),
        (
            ASKED + CALLED + ANSWERED,
            TOOLS,
            True,
            f"{BOS}S{OFFER}<｜User｜>Q<｜Assistant｜><think>hm</think>{called}"
            f"<｜Assistant｜><think>so</think>A{EOS}<｜User｜>R<｜Assistant｜><think>",
        ),
    ]:
        assert template.render(messages, tools, {"enable_thinking": thinking}) == prompt
    assert template.render(ASKED + ANSWERED[:1], continue_final_message=True) == f"{START}</think>A"


@pytest.mark.parametrize(
    ("encoder", "words"), [(PREVIEW, ["", "", "Hard.", "Hard."]), (RELEASE, ["", "Hard.", "Harder.", "Harder."])]
)
def test_an_effort_gets_the_checkpoints_own_words(tmp_path, encoder, words):
    template = template_of(tmp_path, encoder)
    for effort, preamble in zip(("medium", "high", "xhigh", "max"), words, strict=True):
        prompt = template.render(ASKED, None, dict(thinking=True, reasoning_effort=effort))
        assert prompt == f"{BOS}{preamble}S<｜User｜>Q<｜Assistant｜><think>"
    assert template.render(ASKED, None, dict(thinking=False, reasoning_effort="max")) == f"{START}</think>"


def test_calls_are_read_back_and_missing_words_are_named(tmp_path):
    template = template_of(tmp_path, None)
    calls = [("find", json.loads(CALLS[0]["function"]["arguments"])), ("now", {})]
    assert parse(template.tool_parser, f"hm</think>Wait.{BLOCK}", thinking=True) == ("hm", "Wait.", calls)
    for tools, variables in (TOOLS, {}), (None, dict(thinking=True, reasoning_effort="max")):
        with pytest.raises(RequestError, match=r"encoding_dsv4\.py cannot be read"):
            template.render(ASKED, tools, variables)
