"""Reading slices of tensors from a folder of safetensors files."""

import re
from pathlib import Path

import torch
from torch import Tensor

from moesaic.config.errors import ConfigError
from moesaic.config.files import abridged, shard_paths
from moesaic.config.model import ModelSpec
from moesaic.weights.shard_file import DTYPES, ShardFile, Stored, spans


class Checkpoint:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._stored: dict[str, Stored] = {}
        for path in shard_paths(self.folder):
            for name, stored in ShardFile(path).tensors.items():
                if name in self._stored:
                    raise ConfigError(
                        f"{name} is in both {self._stored[name].file.path} and {path}. Remove the stale file."
                    )
                self._stored[name] = stored
        self._explained: set[str] = set()

    def expect(self, name: str, shape: tuple[int, ...], quantizable: bool) -> torch.dtype:
        if name not in self._stored and name.endswith(".eh_proj.weight"):
            raise ConfigError(
                f"--speculative-algorithm NEXTN needs an MTP layer, but the checkpoint in {self.folder} lacks {name}. "
                "transformers drops that layer when it saves a model. Use the released weights, or NGRAM."
            )
        if name not in self._stored:
            raise ConfigError(
                f"The checkpoint in {self.folder} lacks the tensor {name}. "
                "Check that config.json belongs to these weights and that the download is whole."
            )
        stored = self._stored[name]
        if stored.dtype not in DTYPES:
            raise ConfigError(
                f"{name} in {stored.file.path} is stored as {stored.dtype}, which is not supported. "
                "Use a BF16, FP32 or block-scaled FP8 checkpoint."
            )
        if stored.shape != shape:
            raise ConfigError(
                f"{name} in {stored.file.path} has shape {list(stored.shape)}, but config.json calls for "
                f"{list(shape)}. Check that config.json belongs to these weights."
            )
        if DTYPES[stored.dtype] == torch.float8_e4m3fn and not quantizable:
            raise ConfigError(
                f"{name} in {stored.file.path} is FP8, which is supported for attention and MLP weights, with a "
                "quantization_config in config.json. Check that config.json belongs to these weights."
            )
        self._explained.add(name)
        return DTYPES[stored.dtype]

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor:
        stored = self._stored[name]
        part = torch.empty([len(span) for span in spans(shape, where)], dtype=DTYPES[stored.dtype])
        self.read_into(name, shape, where, part)
        return part

    def read_into(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...], target: Tensor) -> None:
        stored = self._stored[name]
        stored.file.read_into(stored, where, target)

    def check_all_explained(self, model: ModelSpec) -> None:
        """Refuse tensors that the model has no use for: ignoring one would compute another model."""

        reusing = [index for index, layer in enumerate(model.layers) if layer.indexer and layer.indexer.reuses_topk]

        def harmless(name: str) -> bool:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            # A multi-token prediction module. Any other layer past the last means that config.json counts too few.
            predicts_further_tokens = (
                layer is not None and int(layer[1]) >= len(model.layers) and f"{layer[0]}eh_proj.weight" in self._stored
            )
            tied_copy = model.tied_embeddings and name == "lm_head.weight"
            idle_indexer = layer is not None and int(layer[1]) in reusing and ".self_attn.indexer." in name
            return predicts_further_tokens or tied_copy or idle_indexer or name.endswith("rotary_emb.inv_freq")

        if extra := [name for name in self._stored if name not in self._explained and not harmless(name)]:
            raise ConfigError(
                f"The checkpoint in {self.folder} holds {abridged(extra)}, which a {model.model_type} model with this "
                "config.json does not use. Check that config.json belongs to these weights."
            )
