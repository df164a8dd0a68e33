"""Decode speed on a CPU in fp32: one Moesaic rank against transformers, taking turns in one run.

    python benchmarks/cpu_decode.py

Both decode greedily from the same prompts. The rate is that of the tokens between a short and a long generation, so
the prefill cancels out.
"""

import argparse
import statistics
import time

import torch
import transformers

from moesaic import LLM, SamplingParams

SHORT = 2
TOPICS = ("tides", "bread", "chess", "glaciers", "violins", "bees", "bridges", "comets")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def with_transformers(prompts, tokens):
        ids = torch.tensor(prompts)
        output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=tokens)
        return output[:, ids.shape[1] :].tolist()

    with LLM(args.model, device="cpu", dtype="float32", disable_radix_cache=True, max_total_tokens=8192) as llm:

        def with_moesaic(prompts, tokens):
            params = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False)
            return [completion.token_ids for completion in llm.generate(prompts, params)]

        print(f"{torch.get_num_threads()} threads, transformers {transformers.__version__}; tokens/s")
        print("| batch | Moesaic | transformers | ratio | same tokens |\n|---|---|---|---|---|")
        for batch in args.batches:
            texts = [f"{n + 1}. On {TOPICS[n % len(TOPICS)]}, and what a beginner should know" for n in range(batch)]
            prompts = [tokenizer.encode(text)[:10] for text in texts]
            rates, outputs = {with_moesaic: [], with_transformers: []}, {}
            for generate in rates:
                generate(prompts, SHORT)
            for _ in range(args.repeats):
                for generate, measured in rates.items():
                    start = time.perf_counter()
                    generate(prompts, SHORT)
                    middle = time.perf_counter()
                    outputs[generate] = generate(prompts, SHORT + args.tokens)
                    measured.append(batch * args.tokens / (time.perf_counter() - middle - (middle - start)))
            ours, theirs = map(statistics.median, rates.values())
            same = sum(left == right for left, right in zip(*outputs.values(), strict=True))
            print(f"| {batch} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {same} of {batch} |")


if __name__ == "__main__":
    main()
