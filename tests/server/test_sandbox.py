"""A grammar that crashes, hangs or grows fails its own request, and holds up no step."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from moesaic.frontend.grammars import build_grammar, json_rule, regex_rule
from moesaic.sandbox import matchers
from moesaic.sandbox.checker import Checker
from moesaic.sandbox.messages import TOO_COSTLY
from tests.server.stand_in import CONFIG, until, write_checkpoint
from tests.server.test_grammars import admit, begin, open_grammars

LETTERS = build_grammar(regex_rule("[a-c]+"))
# llguidance tries to spell out the text that a grammar forces, all 10^12 letters of it.
ENDLESS = "(((a{1000}){1000}){1000}){1000}"


def reference_chain(length):
    """Compiling it overflows llguidance's stack."""
    links = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": links | {f"d{length}": {"type": "null"}}}


@pytest.fixture
def grammars(tmp_path, monkeypatch):
    monkeypatch.setattr("moesaic.worker.sampling.grammar.WAIT_SECONDS", 60)
    return open_grammars(write_checkpoint(tmp_path))


def step(grammars, draws):
    """Draws a token for each row. Returns the text that each row's mask admitted, and the report."""
    logits, places = torch.zeros(len(draws), CONFIG["vocab_size"]), list(enumerate(draws))
    grammars.mask(logits, places)
    grammars.record(torch.tensor([ord(draws[row]) for row in draws]), places, None)
    admitted = ["".join(map(chr, row[:128].isfinite().nonzero()[:, 0].tolist())) for row in logits]
    return admitted, grammars.take_report()


def family(grammars):
    """The vocabulary's process, then each generation of its forks."""
    root = psutil.Process(grammars._matchers._root._process.pid)
    return root, root.children(), [request for grammar in root.children() for request in grammar.children()]


def test_a_crash_in_a_check_is_an_error_and_the_next_check_works():
    checker = Checker()
    assert checker.find_error(build_grammar(json_rule(reference_chain(3000)))) == TOO_COSTLY.error
    assert checker.find_error(LETTERS) is None
    checker._idle[0]._process.kill()
    checker._idle[0]._process.wait()
    error = checker.find_error(build_grammar(json_rule({"type": "array", "uniqueItems": True})))
    assert error.endswith('["uniqueItems"]') and "%json" not in error
    checker.close()


@pytest.mark.parametrize(
    ("rule", "masks"),
    [(json_rule(reference_chain(3000)), []), (regex_rule(ENDLESS), []), (regex_rule(f"[ab]{ENDLESS}"), ["ab", "a"])],
    ids=["in compiling", "in the first mask", "in a later mask"],
)
def test_a_grammar_past_its_limits_fails_alone(grammars, rule, masks):
    admit(grammars, 0, LETTERS)
    admit(grammars, 1, build_grammar(rule))
    steps = [step(grammars, {0: "a", 1: "a"}) for _ in range(len(masks) + 2)]
    assert [admitted for admitted, _ in steps] == [["abc", mask] for mask in (*masks, "", "")]
    assert [report and list(report.errors) for _, report in steps] == [*[None] * len(masks), [1], None]


def test_a_grammars_requests_share_a_limit_on_memory(grammars, monkeypatch):
    monkeypatch.setattr(matchers, "ORDINARY_MIB", -100)  # so that each is over it by 100 MiB and a little
    monkeypatch.setattr(matchers, "GRAMMAR_MIB", 250)
    for row in range(3):
        admit(grammars, row, LETTERS)
    admit(grammars, 3, build_grammar('"a"'))
    admitted, report = step(grammars, dict.fromkeys(range(4), "a"))
    assert (sorted(admitted), len(report.errors)) == (["", "a", "abc", "abc"], 1)
    begin(grammars, released=[0, 1, 2])
    admit(grammars, 0, LETTERS)
    assert step(grammars, {0: "a"}) == (["abc"], None)


def test_a_crash_in_mid_output_spares_the_grammars_other_requests(grammars):
    admit(grammars, 0, LETTERS)
    step(grammars, {0: "a"})
    [doomed] = family(grammars)[2]
    admit(grammars, 1, LETTERS)
    doomed.send_signal(signal.SIGABRT)
    admitted, report = step(grammars, {0: "a", 1: "a"})
    assert admitted == ["", "abc"] and list(report.errors) == [0] and "crashed" in report.errors[0]


@pytest.mark.parametrize(
    ("work", "ending"),
    [("with _time_limit(0.05): sum(range(2**62))", -signal.SIGPROF), ("_limit_memory(8); bytearray(2**24)", 1)],
)
def test_the_limits_hold_inside_native_code(work, ending):
    program = f"from moesaic.sandbox.process import _limit_memory, _time_limit\n{work}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == ending and ("MemoryError" in done.stderr) == (ending == 1)


def test_a_token_outside_the_grammar_is_an_error_that_quotes_no_grammar(grammars):
    admit(grammars, 0, build_grammar('"secret"'), produced=b"B")
    admitted, report = step(grammars, {0: "s"})
    assert admitted == [""] and "secret" not in report.errors[0]


def test_a_late_row_is_barred_until_its_retry_and_then_goes_on(grammars, monkeypatch):
    admit(grammars, 0, build_grammar(regex_rule("[ab][cd][ef]")))
    assert step(grammars, {0: "a"}) == (["ab"], None)
    [frozen] = family(grammars)[2]
    admit(grammars, 1, LETTERS)
    assert step(grammars, {1: "a"}) == (["abc"], None)

    frozen.suspend()
    until(lambda: frozen.status() == "stopped")
    with monkeypatch.context() as patch:
        patch.setattr("moesaic.worker.sampling.grammar.WAIT_SECONDS", 0.01)
        assert step(grammars, {0: "?"})[1].late == [0]
    begin(grammars, retried=[0])
    admitted, report = step(grammars, {0: "?", 1: "a"})  # a step that waited again would take a minute
    assert (admitted, report.late) == (["", "abc"], [0])

    frozen.resume()
    assert grammars._matchers.wait([grammars._rows[0].matcher], 60)
    assert step(grammars, {0: "?"}) == ([""], None)  # planned before the scheduler knew
    begin(grammars, retried=[0])
    assert [step(grammars, {0: letter}) for letter in "ce"] == [(["cd"], None), (["ef"], None)]


def test_a_process_that_stays_silent_fails_its_request(grammars, monkeypatch):
    admit(grammars, 0, LETTERS)
    step(grammars, {0: "a"})
    [frozen] = family(grammars)[2]
    frozen.suspend()
    until(lambda: frozen.status() == "stopped")
    monkeypatch.setattr("moesaic.worker.sampling.grammar.WAIT_SECONDS", 0.01)
    monkeypatch.setattr(matchers, "SILENCE_SECONDS", 0)
    assert list(step(grammars, {0: "a"})[1].errors) == [0]
    frozen.kill()


def test_requests_share_a_compile_and_their_processes_end_with_them(grammars, monkeypatch):
    monkeypatch.setattr(matchers, "KEPT_GRAMMARS", 1)
    rows = range(2 * matchers.PARALLEL_MASKS)
    for row in rows:
        admit(grammars, row, LETTERS if row else build_grammar('"a"'))
    assert step(grammars, dict.fromkeys(rows, "a")) == (["a"] + ["abc"] * (len(rows) - 1), None)
    root, *generations = family(grammars)
    assert list(map(len, generations)) == [2, len(rows)]
    begin(grammars, released=list(rows))
    until(lambda: len(root.children(recursive=True)) == 1)


def test_killed_processes_are_replaced(grammars):
    admit(grammars, 0, LETTERS)
    step(grammars, {0: "a"})
    root, compiled, _ = family(grammars)
    for process in (*compiled, root):
        os.kill(process.pid, signal.SIGKILL)
    until(lambda: not grammars._matchers._root.alive and not grammars._rows[0].matcher.grammar.channel.alive)
    admit(grammars, 1, LETTERS)
    assert step(grammars, {0: "a", 1: "a"}) == (["abc", "abc"], None)


def test_a_grammar_and_an_output_larger_than_a_sockets_buffer(grammars):
    admit(grammars, 0, LETTERS + "\n// " + "x" * 250_000, produced=b"a" * 300_000)
    assert step(grammars, {0: "a"}) == (["abc"], None)
