"""Reading slices of tensors from a folder of safetensors files."""

import re
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moesaic.config.errors import ConfigError
from moesaic.config.files import abridged, shard_paths
from moesaic.config.model import ModelSpec

DTYPES = MappingProxyType(
    {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
)
LFS_POINTER = b"version https://git-lfs"


class Stored(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]


def _read_header(path: Path) -> dict[str, Stored]:
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ConfigError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` there.")
        with safe_open(path, "pt") as shard:
            views = {name: shard.get_slice(name) for name in shard.keys()}  # noqa: SIM118 (a shard is not iterable)
            return {name: Stored(path, view.get_dtype(), tuple(view.get_shape())) for name, view in views.items()}
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from None


class Checkpoint:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._stored: dict[str, Stored] = {}
        for path in shard_paths(self.folder):
            for name, stored in _read_header(path).items():
                if name in self._stored:
                    raise ConfigError(f"{name} is in both {self._stored[name].path} and {path}. Remove the stale file.")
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
                f"{name} in {stored.path} is stored as {stored.dtype}, which is not supported. "
                "Use a BF16, FP32 or block-scaled FP8 checkpoint."
            )
        if stored.shape != shape:
            raise ConfigError(
                f"{name} in {stored.path} has shape {list(stored.shape)}, but config.json calls for {list(shape)}. "
                "Check that config.json belongs to these weights."
            )
        if DTYPES[stored.dtype] == torch.float8_e4m3fn and not quantizable:
            raise ConfigError(
                f"{name} in {stored.path} is FP8, which is supported for attention and MLP weights, with a "
                "quantization_config in config.json. Check that config.json belongs to these weights."
            )
        self._explained.add(name)
        return DTYPES[stored.dtype]

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor:
        # A file stays mapped only as long as the slice lives, so the pages read do not pile up in this process.
        with safe_open(self._stored[name].path, "pt") as shard:
            result: Tensor = shard.get_slice(name)[where]
        return result

    def check_all_explained(self, model: ModelSpec) -> None:
        """Refuse tensors that the model has no use for: ignoring one would compute another model."""

        def harmless(name: str) -> bool:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            # A multi-token prediction module. Any other layer past the last means that config.json counts too few.
            predicts_further_tokens = (
                layer is not None and int(layer[1]) >= model.layers and f"{layer[0]}eh_proj.weight" in self._stored
            )
            tied_copy = model.tied_embeddings and name == "lm_head.weight"
            shared = () if model.indexer is None else model.indexer.shared_layers
            idle_indexer = layer is not None and int(layer[1]) in shared and ".self_attn.indexer." in name
            return predicts_further_tokens or tied_copy or idle_indexer or name.endswith("rotary_emb.inv_freq")

        if extra := [name for name in self._stored if name not in self._explained and not harmless(name)]:
            raise ConfigError(
                f"The checkpoint in {self.folder} holds {abridged(extra)}, which a {model.model_type} model with this "
                "config.json does not use. Check that config.json belongs to these weights."
            )
