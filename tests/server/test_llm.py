"""`LLM` on a tiny DeepSeek-V3 with two DP groups, each with a cache small enough to run out."""

import json
import os
import re
import signal
import subprocess
import sys
import threading

import jsonschema
import numpy as np
import pytest

from moesaic import LLM, SamplingParams
from tests.checkpoints import BOS, CHAT_TEMPLATE, reference_logprobs, tiny_checkpoint
from tests.server.stand_in import until
from tests.server.test_grammars import POINT

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint("deepseek_v3", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def llm(folder, tmp_path_factory):
    sizes = {"max_total_tokens": 192, "page_size": 4, "max_restarts": 0}
    template = tmp_path_factory.mktemp("template") / "thinks.jinja"
    template.write_text(CHAT_TEMPLATE + "{{ '<think>' if thinking }}")
    sizes["chat_template"] = str(template)
    with LLM(folder, tp_size=2, attn_dp_size=2, ep_size=2, device="cpu", dtype="float32", **sizes) as llm:
        yield llm


def test_prompts_in_every_form_give_the_references_tokens(llm, folder):
    token_ids = [BOS, *b"Hello"]
    scored = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    [first] = llm.generate("Hello", scored)
    assert (first.prompt_token_ids, first.finish_reason) == (token_ids, "length")
    whole = token_ids + first.token_ids
    expected = reference_logprobs(folder, whole)[:-1]
    assert first.token_ids == expected[len(token_ids) - 1 :].argmax(1).tolist()
    got = [entry.logprob for entry in first.prompt_logprobs + first.logprobs]
    assert got == pytest.approx(expected[range(len(expected)), whole[1:]].tolist(), abs=1e-3)
    assert first.text == bytes(token for token in first.token_ids if token < 256).decode(errors="replace")

    others = llm.generate(token_ids, GREEDY) + llm.generate(["Hello", np.array(token_ids)], [GREEDY] * 2)
    assert [(other.text, other.logprobs) for other in others] == [(first.text, None)] * 3
    assert llm.generate([]) == []


def test_chat_and_a_stop_string(llm):
    only = SamplingParams(max_tokens=100, logit_bias={ord("a"): 100}, stop="aaa", min_tokens=5)
    [answer] = llm.chat([{"role": "user", "content": "Hi"}], only)
    assert answer.prompt_token_ids == [BOS, 259, *b"Hi", 260]
    assert (answer.text, len(answer.token_ids), answer.finish_reason) == ("aa", 5, "stop")


def test_a_pattern_begins_after_the_reasoning(llm):
    question, options = [{"role": "user", "content": "Hi"}], {"chat_template_kwargs": {"thinking": True}}
    [musing] = llm.chat(question, SamplingParams(max_tokens=3, logit_bias={ord("a"): 100}, regex="[0-9]"), **options)
    assert (musing.reasoning, musing.text) == ("aaa", "")
    [answer] = llm.chat(question, SamplingParams(grammar='start: "hm</think>7"'), **options)
    assert (answer.reasoning, answer.text) == ("hm", "7")


def test_each_group_has_its_own_cache_until_it_is_flushed(llm):
    def cached(rank):
        return llm.generate(list(range(10)), GREEDY, dp_rank=rank)[0].cached_tokens

    assert [cached(0), cached(1), cached(0)] == [0, 0, 8]
    llm.flush_cache()
    assert cached(0) == 0


def test_structured_output_holds_through_preemption_and_leaves_others_alone(llm):
    preemptions = llm.server_info()["counters"]["preemptions"]
    [alone] = llm.generate("plain", GREEDY)
    params = [SamplingParams(json_schema=POINT, max_tokens=150, seed=seed) for seed in range(4)]
    params += [SamplingParams(regex="[a-z]{60}é", max_tokens=100, seed=seed) for seed in range(10)]
    *shaped, plain = llm.generate([f"prompt {n}" for n in range(14)] + ["plain"], [*params, GREEDY])
    for completion in shaped[:4]:
        jsonschema.validate(json.loads(completion.text), POINT)
    assert all(re.fullmatch("[a-z]{60}é", completion.text) for completion in shaped[4:])
    assert {completion.finish_reason for completion in shaped} == {"stop"}
    assert plain.token_ids == alone.token_ids
    assert llm.server_info()["counters"]["preemptions"] > preemptions


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        ([1, 263], {}, "0 to 262"),
        ([1.5], {}, "integers"),
        ([[]], {}, "empty"),
        ([1] * 190, {}, "maximum context length"),
        (["a", "b"], {"params": [GREEDY]}, "2 prompts but 1 params"),
        ("a", {"dp_rank": 2}, "from 0 to 1"),
        ("a", {"params": SamplingParams(json_schema={"type": "nonsense"})}, "cannot be enforced"),
    ],
)
def test_bad_input_is_told_why(llm, prompts, options, words):
    with pytest.raises(ValueError, match=words):
        llm.generate(prompts, **options)


def test_ctrl_c_aborts_and_the_engine_goes_on(llm):
    before = llm.server_info()["counters"]["generated_tokens"]
    threading.Timer(0.3, signal.pthread_kill, (threading.main_thread().ident, signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 400, SamplingParams(max_tokens=180, ignore_eos=True))
    until(
        lambda: not any(load["running"] + load["waiting"] + load["used_pages"] for load in llm.server_info()["loads"])
    )
    assert llm.server_info()["counters"]["generated_tokens"] - before < 400 * 180
    assert len(llm.generate("a", GREEDY)[0].token_ids) == 8


def test_a_forked_child_is_refused_and_leaves_the_job_alone(llm):
    if not (child := os.fork()):
        try:
            with llm, pytest.raises(RuntimeError, match="forked child"):
                llm.generate("a", GREEDY)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(llm.generate("a", GREEDY)[0].token_ids) == 8


def test_a_dead_job_raises_with_its_cause(llm):
    """It comes after every other use of `llm`."""
    os.kill(llm.server_info()["ranks"][1]["pid"], signal.SIGKILL)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"(?i)rank 1"):
            llm.generate("a", GREEDY)


def test_a_script_imports_no_web_framework(folder):
    script = """
import sys, moesaic
assert "msgspec" not in sys.modules
with moesaic.LLM(sys.argv[1], device="cpu", skip_tokenizer_init=True, max_total_tokens=256) as llm:
    [done] = llm.generate([1, 2, 3], moesaic.SamplingParams(max_tokens=4, ignore_eos=True))
print(len(done.token_ids), {"starlette", "uvicorn", "aiohttp", "transformers", "llguidance"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "4 set()\n"
