"""A small model with DeepSeek-V3's head sizes and an MTP layer, trained on the source of Python's standard library.

    python -m benchmarks.trained_mla train FOLDER
    python -m benchmarks.accuracy FOLDER/saved --text FOLDER/held-out.txt --layouts "" "--tp-size 2"
    python -m benchmarks.trained_mla drafts FOLDER

No released MLA checkpoint is small enough to check often. This one has learnt attention and drafts that mean something.
"""

import argparse
import contextlib
import math
import sysconfig
import time
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch.nn import functional

from moesaic import LLM, SamplingParams
from moesaic.frontend.tokenizer import Tokenizer as ServedTokenizer
from tests.checkpoints import copy_with_tensors, edit_config, read_tensors
from tests.speculation.mtp import WithMtp

VOCABULARY, LENGTH, END = 8192, 1024, "<|end|>"
COUNTERS = "speculative_drafted_tokens", "speculative_accepted_tokens"
SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=512,
    intermediate_size=1536,
    num_attention_heads=8,
    q_lora_rank=384,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    n_routed_experts=4,
    num_experts_per_tok=2,
    n_group=1,
    topk_group=1,
    moe_intermediate_size=512,
    routed_scaling_factor=1.0,
    bos_token_id=0,
    eos_token_id=0,
)


def read_sources():
    """The files to train on, and every fiftieth for the checks."""
    root = Path(sysconfig.get_path("stdlib"))
    paths = [path for path in sorted(root.rglob("*.py")) if not any("-packages" in part for part in path.parts)]
    texts = [path.read_text("utf-8", errors="replace") for path in paths]
    return [text for index, text in enumerate(texts) if index % 50], texts[::50]


def train_tokenizer(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def train(args):
    texts, held_out = read_sources()
    tokenizer = train_tokenizer(texts)
    tokens = torch.tensor(
        [token for each in tokenizer.encode_batch(texts) for token in (*each.ids, 0)], device=args.device
    )
    model = WithMtp("deepseek_v3", args.folder, args.layers, **SIZES)
    model.whole.set_attn_implementation("sdpa")
    for name, weight in model.named_parameters():
        if "o_proj" in name or "down_proj" in name or "lm_head" in name:
            weight.data *= 0.1
    model.to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    torch.manual_seed(0)
    began, steps = time.perf_counter(), 0
    while (spent := (time.perf_counter() - began) / args.seconds) < 1 or steps == 1:
        if steps == 1:  # the first step loads the libraries' kernels
            began, spent = time.perf_counter(), 0
        steps += 1
        optimizer.param_groups[0]["lr"] = 2e-3 * min(steps / 40, 1) * math.cos(spent * math.pi / 2)
        starts = torch.randint(len(tokens) - LENGTH - 1, (args.batch, 1), device=args.device)
        text = tokens[starts + torch.arange(LENGTH + 1, device=args.device)]
        with torch.autocast(args.device, torch.bfloat16):
            states = model.states(text[:, :-1])
            predicted = model.predict(states[:, :-1], text[:, 1:-1])
            loss, mtp_loss = (
                functional.cross_entropy(model.whole.lm_head(each).flatten(0, 1), text[:, ahead:].flatten())
                for ahead, each in ((1, states), (2, predicted))
            )
        (loss + 0.5 * mtp_loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    print(f"{steps} steps of {args.batch * LENGTH} tokens, from {len(tokens):,}: loss {loss:.2f}, MTP {mtp_loss:.2f}")
    saved = model.cpu().save()
    copy_with_tensors(
        args.folder / "whole", saved, {name: each.bfloat16() for name, each in read_tensors(saved).items()}
    )
    edit_config(saved, num_hidden_layers=args.layers, num_nextn_predict_layers=1)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END).save_pretrained(saved)
    (args.folder / "held-out.txt").write_text("\n".join(held_out), "utf-8")


def measure_drafts(llms, prompts, tokens):
    print("drafts  temperature  batch  accepted  tokens/s  speed-up")
    plain = {}
    for steps, llm in llms.items():
        llm.generate(prompts, SamplingParams(max_tokens=1))  # so that they are in the prefix cache
        for temperature in (0, 0.8):
            params = SamplingParams(
                max_tokens=tokens, temperature=temperature, seed=0, ignore_eos=True, detokenize=False
            )
            for size, batches in ((1, [[prompt] for prompt in prompts[:8]]), (16, [prompts] * 3)):
                before, began = llm.server_info()["counters"], time.perf_counter()
                for batch in batches:
                    llm.generate(batch, params)
                rate = len(batches) * size * tokens / (time.perf_counter() - began)
                after = llm.server_info()["counters"]
                drafted, accepted = (after[name] - before[name] for name in COUNTERS)
                gain = rate / plain.setdefault((temperature, size), rate)
                print(f"{steps:6}{temperature:13}{size:7}{accepted / max(drafted, 1):10.1%}{rate:10,.0f}{gain:10.2f}")


def drafts(args):
    tokens = ServedTokenizer(args.folder / "saved").encode((args.folder / "held-out.txt").read_text("utf-8"))
    prompts = [tokens[start:][:512] for start in range(0, len(tokens) - 512, (len(tokens) - 512) // 16)][:16]
    limits = dict(max_total_tokens=16384, chunked_prefill_size=1024, max_running_requests=16, log_level="warning")
    with contextlib.ExitStack() as stack:
        llms = {}
        for steps in (0, 1, 3):
            speculation = dict(speculative_algorithm="NEXTN", speculative_num_steps=steps) if steps else {}
            llms[steps] = stack.enter_context(LLM(args.folder / "saved", device=args.device, **limits, **speculation))
        measure_drafts(llms, prompts, args.tokens)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=("train", "drafts"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=60, help="of training")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--batch", type=int, default=16, help="sequences in a step of training")
    parser.add_argument("--tokens", type=int, default=256, help="generated for each prompt")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    {"train": train, "drafts": drafts}[arguments.command](arguments)
