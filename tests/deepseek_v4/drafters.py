"""A tiny DeepSeek-V4 with both of its drafters, which transformers lacks, built from transformers' own layers.

The MTP layer is wired as in SGLang's `deepseek_v4_nextn.py`, and DSpark as in vLLM's `dspark.py`.
"""

import copy
import random
import re
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from tests.checkpoints import VOCAB_SIZE, copy_with_tensors, edit_config, read_config, read_tensors
from tests.deepseek_v4.checkpoints import SMALL, random_model, released_name, save
from tests.speculation.mtp import SYMBOLS, pattern

LAYERS, STAGES, BLOCK, NOISE, RANK, HIDDEN = 2, 2, 4, 200, 8, 32
DSPARK = dict(dspark_block_size=BLOCK, dspark_noise_token_id=NOISE, dspark_markov_rank=RANK, n_mtp_layers=STAGES)
DSPARK |= dict(dspark_target_layer_ids=[0, 1])
SIZES = dict(hidden_size=HIDDEN, n_routed_experts=2, num_experts_per_tok=2, moe_intermediate_size=32, head_dim=32)


class WithDrafters(nn.Module):
    """Of a deeper model's layers, the one after `LAYERS` becomes the MTP layer, and the rest DSpark's stages."""

    def __init__(self):
        super().__init__()
        ratios = [128, 4] + [0] * (1 + STAGES)
        self.whole = random_model(**SMALL, **SIZES, num_hidden_layers=len(ratios), compress_ratios=ratios)
        stack, generator = self.whole.model, torch.Generator().manual_seed(1)
        self.main = copy.copy(stack)
        self.main._modules = stack._modules | dict(layers=stack.layers[:LAYERS])

        def parts(norms, **shapes):
            own = {name: copy.deepcopy(stack.norm) for name in norms} | dict(hc_head=copy.deepcopy(stack.hc_head))
            return nn.ModuleDict(own | {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

        self.mtp = parts(("enorm", "hnorm", "norm"), e_proj=(HIDDEN, HIDDEN), h_proj=(HIDDEN, HIDDEN))
        markov = dict.fromkeys(("markov_w1", "markov_w2"), (RANK, VOCAB_SIZE))
        self.dspark = parts(("main_norm", "norm"), main_proj=(LAYERS * HIDDEN, HIDDEN), **markov)
        for weight in (*self.mtp.parameters(), *self.dspark.parameters()):
            noise = torch.randn(weight.shape, generator=generator)
            weight.data = 1 + 0.3 * noise if weight.ndim == 1 else noise * weight.shape[1] ** -0.5

    def outputs(self, text):
        """The model's logits, and each layer's streams."""
        streams = []
        hooks = [
            layer.register_forward_hook(lambda _, __, output: streams.append(output)) for layer in self.main.layers
        ]
        logits = self.whole.lm_head(self.main(text, use_cache=False).last_hidden_state)
        for hook in hooks:
            hook.remove()
        return logits, streams

    def _layer(self, index, streams, context, positions, sees):
        """`context` stands before the tokens in attention alone. `sees` is [both, both]."""
        layer, positions = self.whole.model.layers[index], positions[None]
        angles = dict(main=self.main.rotary_emb(streams, position_ids=positions, layer_type="main"))
        mask = torch.zeros(sees.shape).masked_fill(~sees, -torch.inf)[None, None]
        if "dict" in str(layer.self_attn.forward.__annotations__["attention_mask"]):  # since some release after 5.17
            mask = dict(sliding_attention=mask)

        def attend(x):
            return layer.self_attn(torch.cat([context, x], 1), angles, positions, mask)[0][:, context.shape[1] :]

        halves = (
            (layer.attn_hc, layer.input_layernorm, attend),
            (layer.ffn_hc, layer.post_attention_layernorm, layer.mlp),
        )
        for gates, norm, block in halves:
            post, comb, x = gates(streams)
            streams = post[..., None] * block(norm(x))[..., None, :] + comb.mT @ streams
        return streams

    def _logits(self, own, streams):
        return self.whole.lm_head(own.norm(own.hc_head(streams)))

    def predict(self, streams, following):
        """The MTP layer's logits and streams."""
        own, positions = self.mtp, torch.arange(following.shape[1])
        joined = own.h_proj(own.hnorm(streams)) + own.e_proj(own.enorm(self.main.embed_tokens(following)))[:, :, None]
        back = positions[:, None] - positions
        streams = self._layer(
            LAYERS, joined, joined[:, :0, 0], positions, (back >= 0) & (back < SMALL["sliding_window"])
        )
        return self._logits(own, streams), streams

    def blocks(self, streams, text, anchors):
        """DSpark's logits, [texts, anchors, BLOCK, vocabulary], where the drafts before each are those of `text`."""
        own, length = self.dspark, streams[0].shape[1]
        context = own.main_norm(own.main_proj(torch.cat([each.mean(2) for each in streams], -1)))
        places = anchors[:, None] + torch.arange(BLOCK)
        tokens = text[:, places].where(torch.arange(BLOCK) == 0, NOISE).flatten(1)
        of_token = anchors.repeat_interleave(BLOCK)[:, None]
        back = of_token - torch.arange(length)
        sees = torch.cat([(back > 0) & (back <= SMALL["sliding_window"]), of_token == of_token.T], 1)
        sees, positions = functional.pad(sees, (0, 0, length, 0)), torch.cat([torch.arange(length), places.flatten()])
        x = self.main.embed_tokens(tokens)[:, :, None].repeat(1, 1, 4, 1)
        for stage in range(STAGES):
            x = self._layer(LAYERS + 1 + stage, x, context, positions, sees)
        return self._logits(own, x).unflatten(1, (-1, BLOCK)) + own.markov_w2(own.markov_w1.weight[text[:, places]])

    @torch.no_grad()
    def draft_logits(self, algorithm, tokens, drafts):
        """For the draft that follows `tokens` and then `drafts`."""
        text, newest = torch.tensor([tokens + drafts]), len(tokens) - 1
        streams = self.outputs(text[:, :newest])[1]
        if algorithm == "DSPARK":
            return self.blocks(streams, functional.pad(text, (0, BLOCK)), torch.tensor([newest]))[0, 0, len(drafts)]
        states = streams[-1]
        while states.shape[1] < text.shape[1]:
            logits, predicted = self.predict(states, text[:, 1 : states.shape[1] + 1])
            states = torch.cat([states, predicted[:, -1:]], 1)
        return logits[0, -1]

    def learn_pattern(self, steps):
        rng, optimizer = random.Random(0), torch.optim.Adam(self.parameters(), 1e-2, fused=True)
        for step in range(steps):
            text = torch.tensor([pattern(rng.randrange(SYMBOLS), rng.randrange(1, SYMBOLS), 20) for _ in range(6)])
            logits, streams = self.outputs(text[:, :-1])
            anchors = torch.tensor([3, 7, 12]) + step % 4
            blocks = self.blocks(streams, text, anchors).flatten(1, 2)
            logits = torch.cat([logits, self.predict(streams[-1][:, :-1], text[:, 1:-1])[0], blocks], 1)
            drafted = text[:, (anchors[:, None] + 1 + torch.arange(BLOCK)).flatten()]
            functional.cross_entropy(logits.mT, torch.cat([text[:, 1:], text[:, 2:], drafted], 1)).backward()
            optimizer.step()
            optimizer.zero_grad()

    def save(self, folder) -> dict[str, Path]:
        """A checkpoint for each algorithm."""
        source, folders = save(self.whole, folder / "whole"), {}
        for algorithm, own, first, count in ("NEXTN", self.mtp, LAYERS, 1), ("DSPARK", self.dspark, LAYERS + 1, STAGES):
            tensors = {f"mtp.{count - 1}.confidence_head.proj.weight": torch.ones(1)}
            for name, tensor in read_tensors(source).items():
                layer = re.match(r"layers\.(\d+)", name := released_name(name))
                if not layer or int(layer[1]) < LAYERS:
                    tensors[name] = tensor
                elif 0 <= int(layer[1]) - first < count:
                    tensors[name.replace(layer[0], f"mtp.{int(layer[1]) - first}")] = tensor
            for name, tensor in own.state_dict().items():
                stage = 0 if name.startswith("main_") else count - 1
                tensors[f"mtp.{stage}.{released_name(name).replace('markov_', 'markov_head.markov_')}"] = tensor
            folders[algorithm] = copy_with_tensors(source, folder / algorithm, tensors)
            by_layer = {key: value[:LAYERS] for key, value in read_config(source).items() if key.endswith("_types")}
            edit_config(folders[algorithm], num_hidden_layers=LAYERS, **by_layer, **DSPARK if count > 1 else {})
        return folders | dict(NGRAM=folders["NEXTN"])
