"""Reading slices of tensors from a folder of safetensors files."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moesaic.config.errors import ConfigError
from moesaic.config.model import ModelSpec
from moesaic.models.families.fields import read_json

INDEX = "model.safetensors.index.json"


class Stored(NamedTuple):
    path: Path
    dtype: torch.dtype
    shape: tuple[int, ...]


def _shard_paths(folder: Path) -> list[Path]:
    if not (folder / INDEX).exists():
        paths = sorted(folder.glob("*.safetensors"))
        if not paths:
            raise ConfigError(f"{folder} holds no .safetensors file. Download the weights, or convert them.")
        return paths
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ConfigError(f"{folder / INDEX} has no weight_map. Download it again.")
    paths = [folder / name for name in sorted(set(weight_map.values()))]
    if missing := [path.name for path in paths if not path.exists()]:
        raise ConfigError(f"{folder} lacks {_some(missing)}, which {INDEX} names. Finish the download.")
    return paths


def _read_header(path: Path) -> dict[str, Stored]:
    dtypes = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": torch.float8_e4m3fn}
    found = {}
    try:
        with safe_open(path, "pt") as shard:
            for name in shard.keys():  # noqa: SIM118 (a shard is not iterable)
                view = shard.get_slice(name)
                if view.get_dtype() not in dtypes:
                    raise ConfigError(
                        f"{name} in {path} is stored as {view.get_dtype()}, which is not supported. "
                        "Use a BF16, FP32 or block-scaled FP8 checkpoint."
                    )
                found[name] = Stored(path, dtypes[view.get_dtype()], tuple(view.get_shape()))
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    return found


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


class Checkpoint:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self._stored: dict[str, Stored] = {}
        for path in _shard_paths(self.folder):
            for name, stored in _read_header(path).items():
                if name in self._stored:
                    raise ConfigError(f"{name} is in both {self._stored[name].path} and {path}. Remove the stale file.")
                self._stored[name] = stored
        self._explained: set[str] = set()

    def expect(self, name: str, shape: tuple[int, ...], quantizable: bool) -> torch.dtype:
        if name not in self._stored:
            raise ConfigError(
                f"The checkpoint in {self.folder} lacks the tensor {name}. "
                "Check that config.json belongs to these weights and that the download is whole."
            )
        stored = self._stored[name]
        if stored.shape != shape:
            raise ConfigError(
                f"{name} in {stored.path} has shape {list(stored.shape)}, but config.json calls for {list(shape)}. "
                "Check that config.json belongs to these weights."
            )
        if stored.dtype == torch.float8_e4m3fn and not quantizable:
            raise ConfigError(
                f"{name} in {stored.path} is FP8, which is supported for attention and MLP weights, with a "
                "quantization_config in config.json. Check that config.json belongs to these weights."
            )
        self._explained.add(name)
        return stored.dtype

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor:
        # A file stays mapped only as long as the slice lives, so the pages read do not pile up in this process.
        with safe_open(self._stored[name].path, "pt") as shard:
            result: Tensor = shard.get_slice(name)[where]
        return result

    def check_all_explained(self, model: ModelSpec) -> None:
        """Refuse tensors that the model has no use for: ignoring one would compute another model."""

        def harmless(name: str) -> bool:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            predicts_further_tokens = layer is not None and int(layer[1]) >= model.layers
            tied_copy = model.tied_embeddings and name == "lm_head.weight"
            return predicts_further_tokens or tied_copy or name.endswith("rotary_emb.inv_freq")

        if extra := [name for name in self._stored if name not in self._explained and not harmless(name)]:
            raise ConfigError(
                f"The checkpoint in {self.folder} holds {_some(extra)}, which a {model.model_type} model with this "
                "config.json does not use. Check that config.json belongs to these weights."
            )
