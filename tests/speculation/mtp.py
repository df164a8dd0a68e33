"""Tiny models with an MTP layer, built from transformers' own layers and saved in DeepSeek's layout.

The wiring is equations 21 to 23 of the DeepSeek-V3 report. Where those are silent or differ from the released weights,
it follows SGLang's `deepseek_nextn.py`: states are taken after the final norm, and the embedding is joined first.
"""

import copy
import random
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from tests.checkpoints import (
    copy_with_tensors,
    edit_config,
    read_config,
    read_tensors,
    reference_model,
    tiny_checkpoint,
)

SYMBOLS = 5


def pattern(first, second, length):
    """Each token follows from the two before it, so the MTP layer needs both of its inputs."""
    tokens = [first, second]
    while len(tokens) < length:
        tokens.append((tokens[-1] + tokens[-2]) % SYMBOLS)
    return tokens[:length]


def _part(stack, layers, norm):
    part = copy.copy(stack)
    part._modules = stack._modules | dict(layers=layers, norm=norm)
    return part


class WithMtp(nn.Module):
    """The last of a model's layers becomes its MTP layer."""

    def __init__(self, family, folder, layers=2, **config):
        super().__init__()
        self.folder = Path(folder)
        self.whole = copy.deepcopy(
            reference_model(tiny_checkpoint(family, self.folder / "whole", num_hidden_layers=layers + 1, **config))
        )
        stack, size, generator = self.whole.model, self.whole.config.hidden_size, torch.Generator().manual_seed(1)
        self.own = nn.ModuleDict({name: copy.deepcopy(stack.norm) for name in ("enorm", "hnorm", "norm")})
        self.own["eh_proj"] = nn.Linear(2 * size, size, bias=False)
        for weight in self.own.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = 1 + 0.3 * noise if weight.ndim == 1 else noise * (2 * size) ** -0.5
        self.main = _part(stack, stack.layers[:-1], stack.norm)
        self.mtp = _part(stack, stack.layers[-1:], self.own["norm"])

    def states(self, tokens):
        return self.main(tokens, use_cache=False).last_hidden_state

    def predict(self, states, following):
        joined = torch.cat([self.own["enorm"](self.main.embed_tokens(following)), self.own["hnorm"](states)], -1)
        return self.mtp(inputs_embeds=self.own["eh_proj"](joined), use_cache=False).last_hidden_state

    @torch.no_grad()
    def draft_logits(self, tokens, drafts):
        """For the draft that follows `tokens` and then `drafts`."""
        text = torch.tensor([tokens + drafts])
        states = self.states(text[:, : len(tokens) - 1])
        while states.shape[1] < text.shape[1]:
            predicted = self.predict(states, text[:, 1 : states.shape[1] + 1])
            states = torch.cat([states, predicted[:, -1:]], 1)
        return self.whole.lm_head(states[0, -1])

    def learn_pattern(self, steps):
        rng, optimizer = random.Random(0), torch.optim.Adam(self.parameters(), 6e-3, fused=True)
        for _ in range(steps):
            text = torch.tensor([pattern(rng.randrange(SYMBOLS), rng.randrange(1, SYMBOLS), 24) for _ in range(8)])
            states = self.states(text[:, :-1])
            logits = self.whole.lm_head(torch.cat([states, self.predict(states[:, :-1], text[:, 1:-1])], 1))
            functional.cross_entropy(logits.mT, torch.cat([text[:, 1:], text[:, 2:]], 1)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def save(self) -> Path:
        source, layers = self.folder / "whole", len(self.main.layers)
        self.whole.save_pretrained(source)
        tensors, name = read_tensors(source), f"model.layers.{layers}"
        for module, own in self.own.items():
            tensors[f"{name}.{'shared_head.norm' if module == 'norm' else module}.weight"] = own.weight.detach()
        tensors[f"{name}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[f"{name}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
        folder = copy_with_tensors(source, self.folder / "saved", tensors)
        by_layer = {key: value[:-1] for key, value in read_config(folder).items() if key.endswith("_types") and value}
        edit_config(folder, num_hidden_layers=layers, num_nextn_predict_layers=1, **by_layer)
        return folder


def trained_checkpoint(folder) -> Path:
    model = WithMtp("deepseek_v3", folder, n_routed_experts=4, n_group=1, topk_group=1, num_experts_per_tok=2)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # more would only wait for each other
    model.learn_pattern(steps=120)
    torch.set_num_threads(threads)
    return model.save()
