"""A trained checkpoint served over HTTP, beside transformers in fp32 and in bf16 on the same weights.

    python -m benchmarks.accuracy ibm-granite/granite-3.1-1b-a400m-instruct --layouts "" "--tp-size 2"

The checkpoint is served as it is and quantised to block FP8. Prefill scores passages of real text, by default Python's
language reference. Decode samples on from the start of each passage, and transformers then scores those tokens.
"""

import argparse
import json
import re
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers

from moesaic.config.settings import Settings
from moesaic.frontend.tokenizer import Tokenizer
from moesaic.launch.prepare import prepare_job
from tests.checkpoints import copy_with_tensors, edit_config, read_tensors
from tests.launch.jobs import SERVE, Jobs

QUANTISED = ("_proj.weight", "_mqa.weight", "_linear.weight")
FP8_GEMMS = r"_proj|_linear"  # as transformers names them in memory
LIMITS = "--port 0 --max-restarts 0 --max-total-tokens 16384 --chunked-prefill-size 1024 --max-running-requests 8"
QUESTION = {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "max_tokens": 40, "temperature": 0}


class Scores(NamedTuple):
    """Of each token after the first."""

    logprobs: torch.Tensor
    likeliest: torch.Tensor


def quantise(source, folder, device):
    """Writes the checkpoint in block FP8, and those same values in fp32."""
    fp8 = read_tensors(source)
    exact = dict(fp8)
    for name, weight in exact.items():
        if name.endswith(QUANTISED) and "eh_proj" not in name:
            weight, (rows, columns) = weight.to(device).float(), weight.shape[-2:]
            scale = torch.nn.functional.max_pool2d(weight.abs().view(-1, rows, columns), 128, ceil_mode=True) / 448
            scale = scale.view(*weight.shape[:-2], *scale.shape[1:])
            spread = scale.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns]
            values = (weight / spread).to(torch.float8_e4m3fn)
            fp8[name], fp8[name + "_scale_inv"] = values.cpu(), scale.cpu()
            exact[name] = (values.float() * spread).cpu()
    quantised = copy_with_tensors(source, folder / "fp8", fp8)
    edit_config(quantised, quantization_config=dict(quant_method="fp8", weight_block_size=[128, 128]))
    return quantised, copy_with_tensors(source, folder / "exact", exact)


class Fp8Inputs(torch.overrides.TorchFunctionMode):
    """Within it, the inputs of a model's quantised GEMMs are rounded to FP8 in groups of 128, as a server's are."""

    def __init__(self, model):
        super().__init__()
        named = model.named_parameters()
        self._weights = {each.untyped_storage().data_ptr() for name, each in named if re.search(FP8_GEMMS, name)}

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.nn.functional.linear and arguments[1].untyped_storage().data_ptr() in self._weights:
            groups = arguments[0].split(128, -1)
            scales = [group.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448 for group in groups]
            rounded = [
                (x / scale).to(torch.float8_e4m3fn).float() * scale for x, scale in zip(groups, scales, strict=True)
            ]
            arguments = torch.cat(rounded, -1), *arguments[1:]
        return function(*arguments, **options or {})


@torch.inference_mode()
def reference_scores(model, sequences, first=1):
    tokens = torch.tensor(sequences, device=model.device)
    logprobs = model(tokens[:, :-1], use_cache=False).logits[:, first - 1 :].float().log_softmax(2)
    return Scores(logprobs.gather(2, tokens[:, first:, None]).flatten().cpu(), logprobs.argmax(2).flatten().cpu())


def served_scores(answers, part):
    skipped = int(part == "input")  # the first token has no log-probability
    own = [entry[0] for answer in answers for entry in answer["meta_info"][f"{part}_token_logprobs"][skipped:]]
    tops = [top[0][1] for answer in answers for top in answer["meta_info"][f"{part}_top_logprobs"][skipped:]]
    return Scores(torch.tensor(own), torch.tensor(tops))


def ask_server(job, passages, args):
    """Returns prefill's scores, the sampled sequences with decode's scores, and the answer to a question."""

    def generate(prompts, tokens, **asked):
        params = dict(max_new_tokens=tokens, temperature=0.8, sampling_seed=0, ignore_eos=True)
        asked |= dict(input_ids=prompts, return_logprob=True, top_logprobs_num=1, sampling_params=params)
        return job.ask("/generate", asked)

    job.wait_until_ready()
    if args.device == "cuda":
        assert job.ask("/server_info")["capacity"]["graph_buckets"], "the job has no CUDA graphs"
    prefill = served_scores(generate(passages, 1, logprob_start_len=0), "input")
    starts = [passage[: -args.decode_tokens] for passage in passages]
    answers = generate(starts, args.decode_tokens)
    sampled = [start + answer["output_ids"] for start, answer in zip(starts, answers, strict=True)]
    text = (
        job.ask("/v1/chat/completions", QUESTION)["choices"][0]["message"]["content"]
        if args.chat
        else answers[0]["text"][:160]
    )
    return prefill, sampled, served_scores(answers, "output"), text


def distance(scores, exact):
    agreement = (scores.likeliest == exact.likeliest).float().mean()
    return f"{agreement:9.2%}{(scores.logprobs - exact.logprobs).abs().mean():9.4f}"


def report(name, exact_folder, passages, served, args):
    fp32, bf16 = (
        transformers.AutoModelForCausalLM.from_pretrained(exact_folder, dtype=dtype, experts_implementation="eager").to(
            args.device
        )
        for dtype in (torch.float32, torch.bfloat16)
    )
    exact = reference_scores(fp32, passages)
    print(f"\n{name}: {len(exact.logprobs)} tokens in prefill, {len(passages) * args.decode_tokens} in decode")
    decode_heading = f"{'decode top-1':>15}{'error':>9}{'bf16 top-1':>13}{'error':>9}"
    print(f"{'':36}{'perplexity':>11}{'top-1':>9}{'error':>9}{decode_heading}")

    def row(label, scores, rest=""):
        print(f"{label:36}{(-scores.logprobs.mean()).exp():11.4f}{distance(scores, exact)}{rest}", flush=True)

    row("transformers, fp32", exact)
    row("transformers, bf16", reference_scores(bf16, passages))
    if name == "fp8":
        with Fp8Inputs(fp32):
            row("transformers, fp32 with FP8 inputs", reference_scores(fp32, passages))
    for layout, (prefill, sampled, decode, _) in served.items():
        exactly, rounded = (reference_scores(each, sampled, args.length - args.decode_tokens) for each in (fp32, bf16))
        row(f"Moesaic {layout}", prefill, f"{'':6}{distance(decode, exactly)}{'':4}{distance(rounded, exactly)}")
    for layout, (*_, text) in served.items():
        print(f"{layout or 'one rank'}: {json.dumps(text)}")


def main(args, scratch):
    source = Path(prepare_job(Settings(model=args.model)).model_dir)
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    tokens = Tokenizer(source).encode(text)
    stride = len(tokens) // args.passages
    assert stride >= args.length, "the text is too short"
    passages = [tokens[index * stride :][: args.length] for index in range(args.passages)]
    forms = {name: quantise(source, scratch, args.device) if name == "fp8" else (source, source) for name in args.forms}
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        asked = {name: {} for name in forms}
        for name, (folder, _) in forms.items():
            for layout in args.layouts:
                job = stack.enter_context(Jobs(Path(tempfile.mkdtemp(dir=scratch))))
                job.start(*SERVE, folder, "--device", args.device, *LIMITS.split(), *layout.split())
                asked[name][layout] = pool.submit(ask_server, job, passages, args)
        served = {name: {layout: each.result() for layout, each in own.items()} for name, own in asked.items()}
    for name, (_, exact_folder) in forms.items():
        report(name, exact_folder, passages, served[name], args)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a BF16 checkpoint")
    parser.add_argument("--layouts", nargs="+", default=[""], metavar="FLAGS", help="of each server")
    parser.add_argument("--forms", nargs="+", choices=["bf16", "fp8"], default=["bf16", "fp8"], help="of the weights")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--passages", type=int, default=8)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a passage")
    parser.add_argument("--decode-tokens", type=int, default=24, help="of each passage")
    parser.add_argument("--chat", action="store_true", help="show a chat answer, not a passage's continuation")
    parser.add_argument("--device", default="cuda")
    transformers.logging.set_verbosity_error()  # it would list the MTP layer's tensors
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
