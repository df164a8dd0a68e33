"""A trained checkpoint with its experts rounded to INT4, beside transformers in fp32 on those same values.

    python -m benchmarks.four_bit_accuracy ibm-granite/granite-3.1-1b-a400m-instruct

Prefill scores passages of Python's language reference. Decode samples on from each, and transformers scores that too.
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from moesaic import LLM, SamplingParams
from moesaic.config.settings import Settings
from moesaic.launch.prepare import prepare_job
from tests.checkpoints import copy_with_tensors, edit_config, read_tensors

GROUP = 32
SCHEME = dict(targets=["re:.*put_linear"], weights=dict(type="int", num_bits=4, strategy="group", group_size=GROUP))
DESCRIPTION = dict(quant_method="compressed-tensors", format="pack-quantized", config_groups=dict(experts=SCHEME))


def rounded(weight):
    """compressed-tensors' words and scales, and the values that they stand for."""
    groups = weight.float().unflatten(-1, (-1, GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).clamp(min=1e-8).bfloat16()
    codes = (groups / scales).round().clamp(-8, 7)
    nibbles = (codes.flatten(-2) + 8).to(torch.uint8)
    words = (nibbles[..., ::2] | nibbles[..., 1::2] << 4).view(torch.int32)
    return words, scales[..., 0], (codes * scales).flatten(-2)


def write(source, folder, device):
    tensors = read_tensors(source)
    for name in [name for name in tensors if name.endswith("put_linear.weight")]:
        words, scales, _ = rounded(tensors.pop(name).to(device))
        tensors |= {f"{name}_packed": words.cpu(), f"{name}_scale": scales.cpu()}
    edit_config(copy_with_tensors(source, folder, tensors), quantization_config=DESCRIPTION)


@torch.inference_mode()
def reference_logprobs(model, sequences):
    scores = []
    for tokens in torch.tensor(sequences, device=model.device):
        logprobs = model(tokens[None, :-1], use_cache=False).logits[0].log_softmax(1)
        scores.append(logprobs.gather(1, tokens[1:, None])[:, 0].cpu())
    return torch.stack(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Granite MoE checkpoint")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=512)
    parser.add_argument("--decode-tokens", type=int, default=64)
    args = parser.parse_args()
    source, length = Path(prepare_job(Settings(model=args.model)).model_dir), args.length
    text = transformers.AutoTokenizer.from_pretrained(source).encode("\n".join(topics[name] for name in sorted(topics)))
    passages = [text[start : start + length] for start in range(0, len(text), len(text) // args.passages)]
    limits = dict(max_total_tokens=8192, chunked_prefill_size=512, max_running_requests=8, cuda_graph_max_bs=8)
    params = SamplingParams(max_tokens=args.decode_tokens, seed=0, ignore_eos=True, logprobs=0, prompt_logprobs=0)
    with tempfile.TemporaryDirectory() as folder:
        write(source, folder, args.device)
        with LLM(folder, device=args.device, skip_tokenizer_init=True, context_length=1024, **limits) as llm:
            answers = llm.generate(passages[: args.passages], params)
    ours = torch.tensor([[score.logprob for score in each.prompt_logprobs + each.logprobs] for each in answers])

    sequences = [each.prompt_token_ids + each.token_ids for each in answers]
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(args.device)
    original = reference_logprobs(model, sequences)
    for weight in model.parameters():
        if weight.ndim == 3:
            weight.data = rounded(weight.data)[2]
    exact = reference_logprobs(model, sequences)
    print("| perplexity | Moesaic, INT4 | transformers, the same values | ratio | transformers, unquantised |")
    for name, part in (("prefill", slice(length - 1)), ("decode", slice(length - 1, None))):
        first, second, third = (float(-each[:, part].mean()) for each in (ours, exact, original))
        figures = torch.tensor([first, second, first - second, third]).exp()
        print(f"| {name} | " + " | ".join(f"{figure:.4f}" for figure in figures) + " |")


if __name__ == "__main__":
    main()
