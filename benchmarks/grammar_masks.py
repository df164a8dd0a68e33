"""The processor time that grammars add to a step. It needs no GPU.

python -m benchmarks.grammar_masks FOLDER_WITH_TOKENIZER
"""

import sys
import time

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from benchmarks.grammar_cost import SCHEMA
from moesaic.config.vocabulary import Pieces, load_vocabulary
from moesaic.frontend.call_grammars import constrain_calls
from moesaic.frontend.formats import TOOL_FORMATS
from moesaic.frontend.grammars import build_grammar, json_rule, regex_rule

TOKENS, END = 1000, 1


class Vocabulary:
    bos_token_id, eos_token_id, special_token_ids = None, END, (END,)

    def __init__(self, folder):
        self._tokenizer = load_vocabulary(folder)
        self.tokens = list(map(Pieces(self._tokenizer).__getitem__, range(self._tokenizer.get_vocab_size())))

    def __call__(self, text):
        return self._tokenizer.encode(text, add_special_tokens=False).ids


def grammars():
    schema = json_rule(SCHEMA["structured_outputs"]["json"])
    fields = {f"field{n}": {"type": "string" if n else "integer"} for n in range(5)}
    tools = {f"tool{n}": {"type": "object", "properties": fields, "required": ["field0"]} for n in range(128)}
    calls = constrain_calls(TOOL_FORMATS["deepseekv32"], tools, several=True)
    yield "reasoning before a schema", build_grammar(schema, thinking=True)
    yield "a list of objects", build_grammar(schema)
    yield "calls of 128 tools", build_grammar(calls=calls.rules, openers=calls.form.openers, must_call=True)
    yield "a pattern", build_grammar(regex_rule(r"(\w{1,20} ){1,30}\w+@\w+\.com"))


def main():
    vocabulary, rng = LLTokenizer(TokenizerWrapper(Vocabulary(sys.argv[1]))), np.random.default_rng(0)
    for name, grammar in grammars():
        start = time.thread_time()
        matcher = LLMatcher(vocabulary, grammar)
        compiling, seconds = time.thread_time() - start, []
        for _ in range(TOKENS):
            start = time.thread_time()
            mask = matcher.compute_bitmask()
            assert not matcher.is_error(), matcher.get_error()
            seconds.append(time.thread_time() - start)
            token = int(rng.choice(np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))))
            start = time.thread_time()
            assert matcher.consume_token(token), matcher.get_error()
            seconds[-1] += time.thread_time() - start
            if token == END:
                matcher = LLMatcher(vocabulary, grammar)
        mean, worst = np.mean(seconds) * 1000, max(seconds) * 1000
        print(f"{name}: compiled in {compiling * 1000:.0f} ms; a token takes {mean:.2f} ms, and at most {worst:.1f}")


if __name__ == "__main__":
    main()
