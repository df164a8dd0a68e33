"""A built-in model at full depth beside transformers in fp32, which gets the same random weights a layer at a time.

    python -m benchmarks.full_depth qwen3-30b

`moesaic verify` judges each layer from the engine's own input to it. This shows what the layers' errors add up to.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers

from moesaic import LLM, SamplingParams
from moesaic.arithmetic import ceil_div
from moesaic.cli.bench.models import BUILT_IN, write_config
from moesaic.config.settings import Settings
from moesaic.kernels.reference import Kernels
from moesaic.launch.prepare import prepare_job
from moesaic.worker.startup.loading import memory_needs, open_source
from tests.checkpoints import read_config
from tests.models.sharp import released_tensors, spread

LIMITS = dict(max_total_tokens=16384, chunked_prefill_size=4096, max_running_requests=4, cuda_graph_max_bs=1)


def fill(module, prefix, source):
    for name, tensor in released_tensors(module):
        name, shape, whole = prefix + name, tuple(tensor.shape), (slice(None),)
        values = source.read(name, shape, whole)
        if values.itemsize == 1:
            scale = source.read(f"{name}_scale_inv", tuple(ceil_div(size, 128) for size in shape), whole)
            tensor.copy_(values.float() * spread(scale, shape))
        else:
            tensor.copy_(values if "bias" in name else values.bfloat16())


@torch.no_grad()
def reference_logprobs(folder, tokens, device):
    fields = read_config(folder)
    fields.pop("quantization_config", None)
    fields.setdefault("num_key_value_heads", fields["num_attention_heads"])
    config = transformers.AutoConfig.for_model(**fields)
    job = prepare_job(Settings(model=str(folder), load_format="dummy", skip_tokenizer_init=True))
    source = open_source(job, device)
    memory_needs(job, 0, Kernels(torch.bfloat16, torch.device("meta")), source)  # tells it which tensors are FP8
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        ).eval()
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)
    for name, module in model.named_modules():
        if name in ("model.embed_tokens", "model.norm", "lm_head") or module in set(model.model.layers):
            module.register_forward_pre_hook(
                lambda own, _, name=name: fill(own.to_empty(device=device), f"{name}.", source)
            )
            module.register_forward_hook(lambda own, *_: own.to_empty(device="meta") and None)
    return model(torch.tensor([tokens], device=device), use_cache=False).logits[0].log_softmax(1)


def compare(model, args):
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_config(model, Path(scratch)) if model in BUILT_IN else Path(model)
        torch.manual_seed(0)
        prompt = torch.randint(read_config(folder)["vocab_size"], (args.prompt_tokens,)).tolist()
        with LLM(folder, load_format="dummy", skip_tokenizer_init=True, device=args.device, **LIMITS) as llm:
            params = SamplingParams(
                max_tokens=args.output_tokens, seed=0, ignore_eos=True, logprobs=1, prompt_logprobs=1
            )
            (answer,) = llm.generate([prompt], params)
        exact = reference_logprobs(folder, prompt + answer.token_ids[:-1], torch.device(args.device))
    for part, entries, expected in (
        ("prefill", answer.prompt_logprobs, exact[: len(prompt) - 1]),
        ("decode", answer.logprobs, exact[len(prompt) - 1 :]),
    ):
        likeliest = torch.tensor([entry.top_ids for entry in entries], device=args.device)
        errors = (torch.tensor([entry.top_logprobs for entry in entries]) - expected.gather(1, likeliest).cpu()).abs()
        print(f"{model}, {len(entries)} tokens of {part}: the likeliest token's log-probability is off by", end=" ")
        print(f"{errors.mean():.3f} on average and {errors.max():.2f} at worst", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", help="built-in ones, or folders with a config.json")
    parser.add_argument("--prompt-tokens", type=int, default=4096)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    for name in arguments.models:
        compare(name, arguments)
