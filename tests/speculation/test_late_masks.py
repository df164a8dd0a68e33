"""A request whose masks come late gets the same tokens, with drafts in flight and through preemption."""

import random

import pytest

from moesaic import SamplingParams
from moesaic.frontend.grammars import build_grammar, regex_rule
from moesaic.worker.sampling import grammar
from tests.speculation.in_process import Engine
from tests.speculation.mtp import pattern

SHAPE = build_grammar(regex_rule(r"[\x00-\x04]{9}ab[\x00-\x04]{12}"))
REQUESTS = [
    (pattern(seed, 1, 12), SamplingParams(max_tokens=30, temperature=0.5, seed=seed, grammar=SHAPE if seed else None))
    for seed in range(5)
]


@pytest.fixture(scope="module")
def punctual(trained):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grammar, "WAIT_SECONDS", 60)
        engine = Engine(trained)
        tokens = engine.generate(REQUESTS)
    assert engine.counters["late_grammar_masks"] == 0
    assert all(bytes(each[9:11]) == b"ab" and len(each) == 24 for each in tokens[1:])
    return tokens


@pytest.mark.parametrize("algorithm", [None, "NEXTN", "NGRAM"])
def test_late_equals_punctual(trained, punctual, monkeypatch, algorithm):
    rng, take = random.Random(0), grammar.Grammars._take

    def take_late_at_times(self, row, words):
        matcher = self._rows[row].matcher
        self._matchers.wait([matcher], 60)
        result, matcher.result = matcher.result, None if rng.random() < 0.45 else matcher.result
        take(self, row, words)
        matcher.result = result

    monkeypatch.setattr(grammar.Grammars, "_take", take_late_at_times)
    drafts = dict(speculative_algorithm=algorithm, speculative_num_steps=3) if algorithm else {}
    engine = Engine(trained, max_total_tokens=112, page_size=4, **drafts)
    assert engine.generate(REQUESTS) == punctual
    assert engine.counters["late_grammar_masks"] > 10 and engine.counters["preemptions"]
    assert not algorithm or engine.counters["speculative_accepted_tokens"] > 5
