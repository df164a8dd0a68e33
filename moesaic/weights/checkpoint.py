"""Reading slices of tensors from a folder of safetensors files."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from moesaic.config.errors import ConfigError
from moesaic.config.files import abridged, shard_paths
from moesaic.config.model import ModelSpec
from moesaic.config.quantization import TEXT_PREFIX, Quantization
from moesaic.weights.shard_file import DTYPES, Header, ShardFile, Stored, read_header, spans
from moesaic.weights.source import Piece
from moesaic.weights.stored import FLOATS, Expected, StoredModule, StoredTensor, expected_tensors

# What quantisers store that changes no weight: shapes, scales for activations and the KV cache, and zero points where
# the description says that there are none to apply.
SIDE_TENSORS = "weight_shape", "input_scale", "input_global_scale", "activation_scale", "k_scale", "v_scale", "qzeros"


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


class Checkpoint:
    """By default the folder's shards. A tensor in one of the `overrides` hides any in the files before it."""

    def __init__(
        self,
        folder: str | Path,
        quantization: Quantization,
        shards: Sequence[Path] | None = None,
        overrides: Sequence[Path] = (),
        renames: Sequence[tuple[str, str]] = (),  # see `Names`
        headers: Sequence[Header] | None = None,  # those of an equal checkpoint, so that no file is opened
    ) -> None:
        self.folder, self.checked = Path(folder), headers is not None
        self._schemes = quantization.schemes
        self._stored: dict[str, Stored] = {}
        if headers is None:
            headers = list(map(read_header, [*(shard_paths(self.folder) if shards is None else shards), *overrides]))
        self.headers, self.paths = headers, [Path(header.path) for header in headers]
        patterns = [(re.compile(old), new) for old, new in renames]
        for path, header in zip(self.paths, headers, strict=True):
            for full_name, stored in ShardFile(header).tensors.items():
                name = full_name.replace(TEXT_PREFIX, "", 1)
                for old, new in patterns:
                    name = old.sub(new, name)
                if name in self._stored and path not in overrides:
                    raise ConfigError(
                        f"{name} is in both {self._stored[name].file.path} and {path}. Remove the stale file."
                    )
                self._stored[name] = stored
        self._explained: set[str] = set()
        self._found: dict[tuple[str, tuple[int, ...], bool, bool], StoredModule] = {}
        self._modules = {name.rpartition(".")[0] for name in self._stored}

    def file_of(self, name: str) -> Path:
        return self._stored[name].file.path

    def holds(self, module: str) -> bool:
        return module in self._modules or module in self._stored

    def expect(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        self._check(name, shape, (torch.int64, torch.int32) if integers else FLOATS)

    def module(self, piece: Piece, quantizable: bool = True) -> StoredModule:
        """A start asks this some ten times for each of many thousand modules."""
        if (key := (piece.module, piece.shape, piece.bare, quantizable)) not in self._found:
            self._found[key] = self._identify(piece, quantizable)
        return self._found[key]

    def _identify(self, piece: Piece, quantizable: bool) -> StoredModule:
        """The tensors decide among the described schemes, since quantisers spell lists of modules in many ways."""
        stack, (rows, columns) = piece.shape[:-2], piece.shape[-2:]
        choices = [(scheme, expected_tensors(scheme, rows, columns)) for scheme in (None, *self._schemes)]
        choices = [choice for choice in choices if self._find(piece, choice[1]["values"])] or choices[:1]
        scheme, expected = max(choices, key=lambda choice: sum(self._fits(piece, each) for each in choice[1].values()))
        if scheme is not None and not quantizable:
            raise ConfigError(
                f"{piece.module} is {scheme.name} in {self.folder}, but only attention and MLP weights may be "
                "quantised. Use a checkpoint that leaves the routers, the embedding and the LM head as they are."
            )
        tensors = {}
        for role, each in expected.items():
            name = self._find(piece, each)
            if name is not None or role != "groups":
                tensors[role] = self._check(name or piece.name(each.names[0]), (*stack, *each.shape), each.dtypes)
        return StoredModule(scheme, tensors)

    def _find(self, piece: Piece, expected: Expected) -> str | None:
        present = (name for name in map(piece.name, expected.names) if name in self._stored)
        return next((name for name in present if DTYPES.get(self._stored[name].dtype) in expected.dtypes), None)

    def _fits(self, piece: Piece, expected: Expected) -> bool:
        name, shape = self._find(piece, expected), (*piece.shape[:-2], *expected.shape)
        return name is not None and _squeezed(self._stored[name].shape) == _squeezed(shape)

    def _check(self, name: str, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> StoredTensor:
        """Axes of one are no difference: a lone scale may be a scalar, a vector or a matrix."""
        if name not in self._stored and name.endswith((".eh_proj.weight", ".e_proj.weight")):
            raise ConfigError(
                f"--speculative-algorithm NEXTN needs an MTP layer, but the checkpoint in {self.folder} lacks {name}. "
                "transformers drops that layer when it saves a model. Use the released weights, or NGRAM."
            )
        if name not in self._stored and name.endswith(".main_proj.weight"):
            raise ConfigError(
                f"--speculative-algorithm DSPARK needs DSpark's stages, but the checkpoint in {self.folder} lacks "
                f"{name}. transformers drops them when it saves a model. Use the released weights, or NGRAM."
            )
        if name not in self._stored and name.endswith(".weight"):
            for packed in (name + "_packed", name.removesuffix("weight") + "qweight"):
                if packed in self._stored:
                    raise ConfigError(
                        f"The checkpoint in {self.folder} holds the quantised {packed}, in a format that config.json "
                        "does not describe. Copy the quantiser's settings into its quantization_config."
                    )
        if name not in self._stored:
            raise ConfigError(
                f"The checkpoint in {self.folder} lacks the tensor {name}. "
                "Check that config.json belongs to these weights and that the download is whole."
            )
        stored = self._stored[name]
        if DTYPES.get(stored.dtype) not in dtypes:
            wanted = " or ".join(label for label, dtype in DTYPES.items() if dtype in dtypes)
            raise ConfigError(
                f"{name} in {stored.file.path} is stored as {stored.dtype}, but config.json calls for {wanted}. "
                "Quantised weights must come with a quantization_config that describes them."
            )
        if _squeezed(stored.shape) != _squeezed(shape):
            raise ConfigError(
                f"{name} in {stored.file.path} has shape {list(stored.shape)}, but config.json calls for "
                f"{list(shape)}. Check that config.json belongs to these weights."
            )
        self._explained.add(name)
        return StoredTensor(name, shape, DTYPES[stored.dtype])

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor:
        stored = self._stored[name]
        part = torch.empty([len(span) for span in spans(shape, where)], dtype=DTYPES[stored.dtype])
        self.read_into(name, shape, where, part)
        return part

    def read_into(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...], target: Tensor) -> None:
        stored = self._stored[name]
        stored.file.read_into(stored._replace(shape=shape), where, target)

    def _is_empty_bias(self, name: str) -> bool:
        """AutoGPTQ gives every module a bias, of zeros where the model has none."""
        packed = name.endswith(".bias") and name.removesuffix("bias") + "qweight" in self._explained
        stored = self._stored[name]
        return packed and stored.dtype in DTYPES and not self.read(name, stored.shape, ()).any()

    def check_all_explained(self, model: ModelSpec) -> None:
        """Refuse tensors that the model has no use for: ignoring one would compute another model."""

        reusing = [index for index, layer in enumerate(model.layers) if layer.indexer and layer.indexer.reuses_topk]

        def harmless(name: str) -> bool:
            layer = re.match(r"model\.layers\.(\d+)\.", name)
            # A multi-token prediction module. Any other layer past the last means that config.json counts too few.
            predicts_further_tokens = (
                layer is not None and int(layer[1]) >= len(model.layers) and f"{layer[0]}eh_proj.weight" in self._stored
            )
            tied_copy = model.tied_embeddings and name == f"{model.names.lm_head}.weight"
            idle_indexer = layer is not None and int(layer[1]) in reusing and ".self_attn.indexer." in name
            if model.names.draft_layer and name.startswith("mtp."):  # a drafter; DSpark's confidence is never used
                return model.all_layers == model.layers or name.split(".")[2] in ("confidence_head", "emb", "head")
            if model.model_type == "kimi_k25" and re.match(r"(model\.)?(vision_tower|mm_projector)\.", name):
                return True
            if self._schemes and (name.rpartition(".")[2] in SIDE_TENSORS or self._is_empty_bias(name)):
                return True
            return predicts_further_tokens or tied_copy or idle_indexer or name.endswith("rotary_emb.inv_freq")

        if extra := [name for name in self._stored if name not in self._explained and not harmless(name)]:
            raise ConfigError(
                f"The checkpoint in {self.folder} holds {abridged(extra)}, which a {model.model_type} model with this "
                "config.json does not use. Check that config.json belongs to these weights."
            )
