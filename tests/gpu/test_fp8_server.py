"""An FP8 checkpoint with DeepSeek-V3's dimensions, from disk to HTTP, against transformers on the same values."""

import importlib.util
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import save_file

from moesaic.cli.bench.models import write_config
from tests.checkpoints import EOS, VOCAB_SIZE, _save_tokenizer, edit_config, read_config
from tests.launch.jobs import SERVE, Jobs
from tests.models.agreement import random_tokens

pytestmark = pytest.mark.gpu

# Of the mean error in the log-probabilities of the five likeliest tokens. The engine rounds each GEMM's input to FP8,
# by about 2.7%, as DeepSeek does; the reference rounds nothing.
TOLERANCE = 0.06
PROMPT_LENGTHS = (3, 16, 90, 700, 2500)


def _quantize_in_place(weight):
    rows, columns = weight.shape
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    scale *= 1 + 3 * torch.rand_like(scale)  # unequal headroom makes a neighbour's scale show
    spread = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :columns]
    values = (weight / spread).to(torch.float8_e4m3fn)
    weight.copy_(values.float() * spread)
    return values, scale


def _released_tensors(model):
    """Views of the model's weights, under DeepSeek's names."""
    for name, tensor in model.state_dict().items():
        block, _, stacked = name.rpartition(".")
        if not block.endswith(".experts"):
            yield name, tensor
            continue
        parts = ("gate_proj", "up_proj") if stacked == "gate_up_proj" else ("down_proj",)
        for expert, weights in enumerate(tensor):
            for part, weight in zip(parts, weights.chunk(len(parts)), strict=True):
                yield f"{block}.{expert}.{part}.weight", weight


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = write_config("v3-rank", tmp_path_factory.mktemp("v3"))
    edit_config(folder, num_hidden_layers=3, vocab_size=VOCAB_SIZE, eos_token_id=EOS, n_group=4, topk_group=3)
    _save_tokenizer(folder)
    fields = {name: value for name, value in read_config(folder).items() if name != "quantization_config"}
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**fields)
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, experts_implementation="eager"
        )
    stored = {}
    for name, tensor in _released_tensors(model):
        if "norm" in name:
            tensor.normal_(1, 0.2)
        elif "bias" in name:
            tensor.normal_(0, 0.05)
        else:
            gain = 0.3 if "o_proj" in name or "down_proj" in name else 1
            tensor.normal_(0, 1 if "embed" in name else gain * tensor.shape[1] ** -0.5)
        if "_proj" in name:
            stored[name], stored[name + "_scale_inv"] = _quantize_in_place(tensor)
        else:
            stored[name] = tensor if "bias" in name else tensor.copy_(tensor.bfloat16()).bfloat16()
    save_file({name: tensor.cpu() for name, tensor in stored.items()}, folder / "model.safetensors")
    return folder, model.eval()


def _errors(model, prompt, answer):
    """Mean errors over the prompt and over the output, at the five tokens that the engine found likeliest."""
    meta = answer["meta_info"]
    tokens = prompt + answer["output_ids"]
    with torch.no_grad():
        expected = model(torch.tensor([tokens[:-1]], device="cuda")).logits[0].log_softmax(1).cpu()
    top = torch.tensor(
        [[entry[:2] for entry in each] for each in meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]]
    )
    errors = (top[..., 0] - expected.gather(1, top[..., 1].long())).abs()
    return errors[: len(prompt) - 1].mean().item(), errors[len(prompt) - 1 :].mean().item()


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--tp-size 2 --attn-dp-size 2 --ep-size 2",
        "--tp-size 2",
        "--kv-cache-dtype fp8_e4m3",
        "--moe-runner-backend deep_gemm --attention-backend flashmla",
    ],
)
def test_serves_what_the_reference_computes(checkpoint, tmp_path, flags):
    if "deep_gemm" in flags and not all(map(importlib.util.find_spec, ("deep_gemm", "flash_mla"))):
        pytest.skip("needs DeepGEMM and FlashMLA")
    folder, model = checkpoint
    prompts = [random_tokens(length, seed=length) for length in PROMPT_LENGTHS]
    asked = dict(return_logprob=True, logprob_start_len=0, top_logprobs_num=5)
    asked["sampling_params"] = dict(max_new_tokens=24, temperature=0.8, top_k=50, sampling_seed=1, ignore_eos=True)
    sizes = "--max-total-tokens 8192 --chunked-prefill-size 1024 --max-running-requests 16 --max-restarts 0 --port 0"
    with Jobs(tmp_path) as job:
        job.start(*SERVE, folder, *sizes.split(), *flags.split())
        job.wait_until_ready()
        assert job.ask("/server_info")["capacity"]["graph_buckets"]
        with ThreadPoolExecutor(len(prompts)) as pool:
            answers = list(pool.map(lambda prompt: job.ask("/generate", asked | dict(input_ids=prompt)), prompts))
        # The sampler's other features read and write on the device too.
        shaped = dict(prompt=prompts[2], max_tokens=12, frequency_penalty=2, logit_bias={"97": 100})
        text = job.ask("/v1/completions", shaped | dict(regex="a[b-z]{5}"))["choices"][0]["text"]
    errors = [_errors(model, prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    print(f"\n{flags!r}: mean errors (prompt, output):", [tuple(round(error, 4) for error in pair) for pair in errors])
    assert re.fullmatch("a[b-z]{5}", text)
    assert max(map(max, errors)) < TOLERANCE * (2 if "fp8_e4m3" in flags else 1)

    # The tolerance is tight enough to show a fault in attention, and one in a single layer's experts.
    for owner, name, wrong in (
        (model.config, "rope_interleave", False),
        (model.model.layers[-1].mlp.gate, "routed_scaling_factor", 1.0),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, wrong)
            faulty = _errors(model, prompts[2], answers[2])
        print(f"with a planted fault in {name}:", faulty)
        assert min(faulty) > TOLERANCE
