"""An FP8 checkpoint on which a fault in attention shows, and faults to hold a tolerance against.

Random weights attend almost evenly, so attention adds little and a wrong one goes unseen. Simply sharpening them makes
the model chaotic, and rounding then hides faults again. So these have what trained models have: outlier channels, one
of them constant, and heads that use it with rope to attend sharply a fixed distance back.
"""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import save_file

from moesaic.cli.bench.models import write_config
from tests.checkpoints import EOS, VOCAB_SIZE, _save_tokenizer, edit_config, read_config
from tests.models.agreement import random_tokens

# Of the mean error in the log-probabilities of the five likeliest tokens. The engine rounds each GEMM's input to FP8,
# by about 2.7%, as DeepSeek does; the reference rounds nothing.
TOLERANCE = 0.08
FAULT_MARGIN = 2.5  # every planted fault must give so many times the tolerance

DISTANCES = (0, 1, 2, 5, 17, 64, 130, 600)  # back to which heads attend: within a page, and across pages and chunks
SHARP_PAIRS, PAIR_LOGITS = 16, 4  # the fastest of rope's pairs, and what each adds to the score at that distance


def released_tensors(model):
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


def _randomise(model):
    for name, tensor in released_tensors(model):
        if "norm" in name:
            tensor.normal_(1, 0.2)
            tensor[0], tensor[200] = 1, 6
        elif "bias" in name:
            tensor.normal_(0, 0.05)
        elif "embed" in name:
            tensor.normal_(0, 1)
            tensor[:, 0] = 0.4 * tensor.shape[1] ** 0.5
            tensor[:, 130::256] *= 8
        else:
            tensor.normal_(0, (0.3 if "down_proj" in name else 1) * tensor.shape[1] ** -0.5)


def _sharpen(attention, normed, frequencies):
    """Give rotary keys a constant part, and each head's queries one that lines up with it at the head's distance."""
    constant, config, size = float(normed[..., 0].mean()), attention.config, (PAIR_LOGITS / attention.scaling) ** 0.5
    keys = attention.kv_a_proj_with_mqa.weight[config.kv_lora_rank :].view(32, 2, -1)[:SHARP_PAIRS]
    keys *= 0.1
    keys[:, 0, 0] = size / constant
    attention.q_a_proj.weight[0] = 0
    attention.q_a_proj.weight[0, 0] = 8 / constant
    latent = float(attention.q_a_layernorm(attention.q_a_proj(normed))[..., 0].mean())
    for head, rows in enumerate(attention.q_b_proj.weight.view(config.num_attention_heads, 192, -1)):
        angles = -DISTANCES[head % len(DISTANCES)] * frequencies[:SHARP_PAIRS]
        queries = rows[128:].view(32, 2, -1)[:SHARP_PAIRS]
        rows *= 0.4
        queries *= 0.25
        queries[..., 0] = torch.stack([angles.cos(), angles.sin()], 1) * size / latent


def spread(scale, shape):
    return scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def _quantize_in_place(weight):
    scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
    scale *= 1 + 3 * torch.rand_like(scale)  # unequal headroom makes a neighbour's scale show
    values = (weight / spread(scale, weight.shape)).to(torch.float8_e4m3fn)
    weight.copy_(values.float() * spread(scale, weight.shape))
    return values, scale


class SharpModel:
    """Three layers with DeepSeek-V3's dimensions unless `sizes` differ, on disk and in transformers in fp32."""

    @torch.no_grad()
    def __init__(self, folder, device, **sizes):
        self.folder, self.device = write_config("v3-rank", folder), device
        edit_config(
            folder, num_hidden_layers=3, vocab_size=VOCAB_SIZE, eos_token_id=EOS, n_group=4, topk_group=3, **sizes
        )
        _save_tokenizer(folder)
        fields = {name: value for name, value in read_config(folder).items() if name != "quantization_config"}
        fields["num_key_value_heads"] = fields["num_attention_heads"]
        torch.manual_seed(0)
        with torch.device(device):
            config = transformers.AutoConfig.for_model(**fields)
            self.model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, experts_implementation="eager"
            ).eval()
        _randomise(self.model)
        with contextlib.ExitStack() as hooks:  # each layer is sharpened for the input that it really gets
            frequencies = self.model.model.rotary_emb.inv_freq
            for layer in self.model.model.layers:
                hooks.enter_context(
                    layer.input_layernorm.register_forward_hook(
                        lambda _, __, normed, layer=layer: _sharpen(layer.self_attn, normed, frequencies)
                    )
                )
            self._logprobs(random_tokens(100, seed=0))
        stored = {}
        for name, tensor in released_tensors(self.model):
            if "_proj" in name:
                stored[name], stored[name + "_scale_inv"] = _quantize_in_place(tensor)
            else:
                stored[name] = tensor if "bias" in name else tensor.copy_(tensor.bfloat16()).bfloat16()
        save_file({name: tensor.cpu() for name, tensor in stored.items()}, folder / "model.safetensors")
        self._scales = {name: tensor for name, tensor in stored.items() if name.endswith("_scale_inv")}

    @torch.no_grad()
    def _logprobs(self, tokens):
        return self.model(torch.tensor([tokens], device=self.device)).logits[0].log_softmax(1).cpu()

    def errors(self, prompt, answer):
        """Mean errors over the prompt and over the output, at the five tokens that the engine found likeliest."""
        meta, expected = answer["meta_info"], self._logprobs((prompt + answer["output_ids"])[:-1])
        tops = meta["input_top_logprobs"][1:] + meta["output_top_logprobs"]
        logprobs, token_ids = torch.tensor([[entry[:2] for entry in top] for top in tops]).unbind(2)
        errors = (logprobs - expected.gather(1, token_ids.long())).abs()
        return errors[: len(prompt) - 1].mean().item(), errors[len(prompt) - 1 :].mean().item()

    def errors_with_faults(self, prompt, answer):
        """By fault, planted in the reference. It would part from the engine as far if the engine had the fault."""
        found = {}
        for fault in FAULTS:
            with contextlib.ExitStack() as undo, torch.no_grad():
                fault(self, undo)
                found[fault.__name__] = self.errors(prompt, answer)
        return found


def _change_output(module, undo, change):
    undo.enter_context(module.register_forward_hook(lambda _, __, output: change(output)))


def _scale_in_place(tensor, undo, factors):
    undo.callback(tensor.copy_, tensor.clone())
    tensor *= factors


def half_written_queries(sharp, undo):
    def change(queries):
        queries[..., queries.shape[-1] // 2 :] = 0

    _change_output(sharp.model.model.layers[1].self_attn.q_b_proj, undo, change)


def heads_read_their_neighbours_queries(sharp, undo):
    _change_output(sharp.model.model.layers[2].self_attn.q_b_proj, undo, lambda queries: queries.roll(192, -1))


def rope_pairs_halves(sharp, undo):
    undo.enter_context(pytest.MonkeyPatch.context()).setattr(sharp.model.config, "rope_interleave", False)


def rope_turns_a_tenth_too_fast(sharp, undo):
    _scale_in_place(sharp.model.model.rotary_emb.inv_freq, undo, 1.1)


def kv_is_one_slot_off(sharp, undo):
    _change_output(sharp.model.model.layers[2].self_attn.kv_a_layernorm, undo, lambda latents: latents.roll(1, -2))


def kv_pages_are_swapped(sharp, undo):
    def change(latents):
        whole = latents[..., : latents.shape[-2] // 128 * 128, :]
        whole.copy_(whole.unflatten(-2, (-1, 2, 64)).flip(-3).flatten(-4, -2))

    _change_output(sharp.model.model.layers[1].self_attn.kv_a_layernorm, undo, change)


def _take_neighbouring_scales(sharp, undo, wanted):
    for name, weight in released_tensors(sharp.model):
        if wanted in name and "_proj" in name:
            scale = sharp._scales[name + "_scale_inv"]
            _scale_in_place(weight, undo, spread(scale.roll(1, 1) / scale, weight.shape))


def attention_scales_are_a_block_off(sharp, undo):
    _take_neighbouring_scales(sharp, undo, "layers.1.self_attn.o_proj")


def expert_scales_are_a_block_off(sharp, undo):
    _take_neighbouring_scales(sharp, undo, ".mlp.")


FAULTS = (
    half_written_queries,
    heads_read_their_neighbours_queries,
    rope_pairs_halves,
    rope_turns_a_tenth_too_fast,
    kv_is_one_slot_off,
    kv_pages_are_swapped,
    attention_scales_are_a_block_off,
    expert_scales_are_a_block_off,
)


def generate_with_logprobs(job, prompts):
    asked = dict(return_logprob=True, logprob_start_len=0, top_logprobs_num=5)
    asked["sampling_params"] = dict(max_new_tokens=24, temperature=0.8, top_k=50, sampling_seed=1, ignore_eos=True)
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda prompt: job.ask("/generate", asked | dict(input_ids=prompt)), prompts))


def assert_right_and_faults_would_show(sharp, prompts, answers, tolerance=TOLERANCE):
    """Faults are tried on the first prompt, whose output should end on a pair of pages."""
    errors = [sharp.errors(prompt, answer) for prompt, answer in zip(prompts, answers, strict=True)]
    faulty = sharp.errors_with_faults(prompts[0], answers[0])
    for name, (in_prompt, in_output) in [
        *zip((f"{len(p)} tokens" for p in prompts), errors, strict=True),
        *faulty.items(),
    ]:
        print(f"{name}: mean error {in_prompt:.3f} in the prompt, {in_output:.3f} in the output")
    assert max(map(max, errors)) < tolerance
    assert min(map(min, faulty.values())) > FAULT_MARGIN * TOLERANCE
