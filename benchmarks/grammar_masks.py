"""The processor time that grammars' masks take, in their sandbox processes and in the worker. It needs no GPU.

python -m benchmarks.grammar_masks FOLDER_WITH_TOKENIZER
"""

import sys
import time

import numpy as np
import psutil

from benchmarks.grammar_cost import SCHEMA
from moesaic.config.vocabulary import load_vocabulary
from moesaic.frontend.call_grammars import constrain_calls
from moesaic.frontend.formats import TOOL_FORMATS
from moesaic.frontend.grammars import build_grammar, json_rule, regex_rule
from moesaic.sandbox.matchers import Matchers
from moesaic.sandbox.messages import Advance, Vocabulary

SEQUENCES, TOKENS, END = 32, 100, 1


def grammars():
    schema = json_rule(SCHEMA["structured_outputs"]["json"])
    fields = {f"field{n}": {"type": "string" if n else "integer"} for n in range(5)}
    tools = {f"tool{n}": {"type": "object", "properties": fields, "required": ["field0"]} for n in range(128)}
    calls = constrain_calls(TOOL_FORMATS["deepseekv32"], tools, several=True)
    yield "reasoning before a schema", build_grammar(schema, thinking=True)
    yield "a list of objects", build_grammar(schema)
    yield "calls of 128 tools", build_grammar(calls=calls.rules, openers=calls.form.openers, must_call=True)
    yield "a pattern", build_grammar(regex_rule(r"(\w{1,20} ){1,300}\w+@\w+\.com"))


def step(matchers, tokens):
    """The results, and the worker's processor time."""
    start = time.thread_time()
    for matcher, consumed in tokens.items():
        matchers.advance(matcher, Advance(consumed))
    assert matchers.wait(tokens, 60) and not any(matcher.result.error for matcher in tokens)
    return [matcher.result for matcher in tokens], time.thread_time() - start


def draw(rng, result):
    allowed = np.flatnonzero(np.unpackbits(np.frombuffer(result.masks, np.uint8), bitorder="little"))
    return [int(rng.choice(allowed[allowed != END]))] if len(allowed) > 1 or allowed[0] != END else []


def main():
    matchers = Matchers(sys.argv[1], Vocabulary(load_vocabulary(sys.argv[1]).get_vocab_size(), (END,)))
    rng = np.random.default_rng(0)
    for name, grammar in grammars():
        sequences = [matchers.open(grammar) for _ in range(SEQUENCES)]
        results, _ = step(matchers, {matcher: [] for matcher in sequences})
        masks, worker = [], 0.0
        for _ in range(TOKENS):
            results, seconds = step(matchers, {one: draw(rng, one.result) for one in sequences})
            masks += [result.seconds for result in results]
            worker += seconds
        forks = [one for one in psutil.Process().children(recursive=True) if not one.children()]
        private = np.median([one.memory_full_info().uss for one in forks])
        print(
            f"{name}: a mask takes {np.mean(masks) * 1000:.2f} ms, at most {max(masks) * 1000:.1f}, and "
            f"{worker / len(masks) * 1000:.3f} ms in the worker; {private / 2**20:.1f} MiB a sequence"
        )
        for matcher in sequences:
            matchers.close(matcher)


if __name__ == "__main__":
    main()
