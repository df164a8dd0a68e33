"""The tensors that an update of a model must bring, and the other names under which a trainer may send them."""

import re
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from moesaic.config.errors import ConfigError
from moesaic.config.model import ModelSpec, MoeNames, MoeSpec
from moesaic.config.quantization import TEXT_PREFIX
from moesaic.weights.checkpoint import SIDE_TENSORS
from moesaic.weights.moe_names import moe_names
from moesaic.weights.source import Piece, Source
from moesaic.weights.store import WeightStore
from moesaic.weights.stored import FLOATS, StoredModule, StoredTensor

Index: TypeAlias = tuple[int | slice, ...]


class _Sent(NamedTuple):
    shape: tuple[int, ...]
    parts: dict[str, Index]  # the checkpoint's tensors that it holds


class _Recorder:
    """A source that notes what is asked of it."""

    checked = False

    def __init__(self, source: Source) -> None:
        self.tensors: dict[str, StoredTensor] = {}
        self._source = source

    def holds(self, module: str) -> bool:
        return self._source.holds(module)

    def expect(self, name: str, shape: tuple[int, ...], integers: bool = False) -> None:
        self.tensors[name] = StoredTensor(name, shape, torch.int64 if integers else FLOATS[0])

    def module(self, piece: Piece, quantizable: bool = True) -> StoredModule:
        module = self._source.module(piece, quantizable)
        self.tensors |= {tensor.name: tensor for tensor in module.tensors.values()}
        return module

    def read(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...]) -> Tensor:
        return self._source.read(name, shape, where)

    def read_into(self, name: str, shape: tuple[int, ...], where: tuple[slice, ...], target: Tensor) -> None:
        self._source.read_into(name, shape, where, target)


class Manifest:
    def __init__(self, weights: WeightStore, model: ModelSpec) -> None:
        weights.check(recorder := _Recorder(weights.catalog))
        self.tensors, self._model = recorder.tensors, model
        self._sent = {name: _Sent(tensor.shape, {name: ()}) for name, tensor in self.tensors.items()}
        # Trainers often leave out the MTP layer, and the routers' biases and hash tables, which are not parameters.
        self.optional = {name for name in self.tensors if self._is_mtp(name) or self.tensors[name].dtype == torch.int64}
        for index, layer in enumerate(model.all_layers):
            if isinstance(layer.mlp, MoeSpec):
                own = moe_names(weights.catalog, model.layer_name(index), layer.mlp)
                self.optional |= {own.bias} & self.tensors.keys()
                for other in layer.mlp.namings:
                    self._add_naming(other.under(f"{model.layer_name(index)}."), own, layer.mlp)

    def parts(self, name: str, dtype: torch.dtype, shape: list[int]) -> dict[str, Index]:
        """The checkpoint's tensors within a trainer's. Raises ConfigError if it does not fit the model."""
        renamed = name.replace(TEXT_PREFIX, "", 1)
        for old, new in self._model.names.renames:
            renamed = re.sub(old, new, renamed)
        if (sent := self._sent.get(renamed)) is None:
            if self._is_idle(renamed):
                return {}
            raise ConfigError(f"The model has no tensor {name}. Send the names that its checkpoint has.")
        if [size for size in shape if size != 1] != [size for size in sent.shape if size != 1]:
            raise ConfigError(f"{name} has shape {shape}, but the model's has {list(sent.shape)}.")
        stored = self.tensors[next(iter(sent.parts))].dtype
        if (
            dtype != stored
            and not (dtype in FLOATS and stored in FLOATS)
            and (dtype, stored) != (torch.int32, torch.int64)
        ):
            raise ConfigError(f"{name} is {dtype}, but the model's is {stored}. Send it as the checkpoint stores it.")
        return sent.parts

    def _add_naming(self, other: MoeNames, own: MoeNames, spec: MoeSpec) -> None:
        """transformers holds a layer's experts as two stacks, however the checkpoint has them."""
        aliases = {f"{other.router}.weight": f"{own.router}.weight", other.bias: own.bias}
        if other.stacked and own.stacked:
            aliases |= zip(_stack_tensors(other), _stack_tensors(own), strict=True)
        self._sent |= {alias: self._sent[name] for alias, name in aliases.items() if name in self._sent}
        if own.stacked or not other.stacked:
            return
        gates, ups, downs = ([f"{name.format(one)}.weight" for one in range(spec.experts)] for name in own.experts)
        if self.tensors.keys() >= {*gates, *ups, *downs}:
            (gate_up, down), hidden = _stack_tensors(other), self._model.hidden_size
            halves: dict[str, Index] = {name: (one, slice(spec.width)) for one, name in enumerate(gates)}
            halves |= {name: (one, slice(spec.width, None)) for one, name in enumerate(ups)}
            self._sent[gate_up] = _Sent((spec.experts, 2 * spec.width, hidden), halves)
            wholes: dict[str, Index] = {name: (one,) for one, name in enumerate(downs)}
            self._sent[down] = _Sent((spec.experts, hidden, spec.width), wholes)

    def _is_mtp(self, name: str) -> bool:
        return name.startswith((f"{self._model.layer_name(len(self._model.layers))}.", "mtp."))

    def _is_idle(self, name: str) -> bool:
        """Whether a checkpoint may hold it although this job does not read it."""
        tied_copy = self._model.tied_embeddings and name == f"{self._model.names.lm_head}.weight"
        unread = any(part in name for part in (".embed_tokens.", ".head.", ".confidence_head."))
        unused_mtp = self._is_mtp(name) and (self._model.all_layers == self._model.layers or unread)
        return tied_copy or unused_mtp or name.rpartition(".")[2] in (*SIDE_TENSORS, "inv_freq")


def _stack_tensors(names: MoeNames) -> list[str]:
    return [name if names.bare else f"{name}.weight" for name in names.experts]
