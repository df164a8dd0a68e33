"""What a checkpoint says of its number formats, in terms that every quantiser shares."""

import re
from typing import Literal, TypeAlias

import msgspec

WHOLE = 0  # as a block's size: the whole axis
FP8_BLOCK = 128  # that of the fast kernels, which FP8 weights with coarser scales are given in memory
TEXT_PREFIX = "language_model."  # of the names in a checkpoint that also has a vision tower

# Which tensors a module has, and what their bits mean. weights/stored.py has the details.
Storage: TypeAlias = Literal[
    "fp8", "ct_int4", "ct_mxfp4", "ct_nvfp4", "modelopt_nvfp4", "deepseek_mxfp4", "w4afp8", "awq", "gptq", "gptq_v2"
]


class Fp8Spec(msgspec.Struct, frozen=True, kw_only=True):
    """FP8 weights in memory."""

    block: tuple[int, int]  # output rows and input columns that share a scale
    power_of_two_scales: bool = False  # those of the activations


class Scheme(msgspec.Struct, frozen=True):
    storage: Storage
    block: tuple[int, int]  # output rows and input columns that share a scale in the checkpoint
    zero_points: bool = False
    power_of_two_scales: bool = False

    @property
    def name(self) -> str:
        kind = self.storage.rpartition("_")[2]
        return kind.upper() if kind in ("fp8", "mxfp4", "nvfp4") else "INT4"

    @property
    def wants_fp8_inputs(self) -> bool:
        return self.storage in ("fp8", "deepseek_mxfp4", "w4afp8")

    @property
    def fp8(self) -> Fp8Spec | None:
        if self.storage != "fp8":
            return None
        block = self.block[0] or FP8_BLOCK, self.block[1] or FP8_BLOCK
        return Fp8Spec(block=block, power_of_two_scales=self.power_of_two_scales)


class Rule(msgspec.Struct, frozen=True):
    modules: str  # a regular expression for their whole names
    scheme: Scheme | None  # None leaves them unquantised


class Quantization(msgspec.Struct, frozen=True):
    """With no rules, nothing is quantised."""

    rules: tuple[Rule, ...] = ()  # the first that matches a module holds
    names: tuple[str, ...] = ()  # what --quantization may call it
    notes: tuple[str, ...] = ()  # where we compute otherwise than the checkpoint intends

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme is not None))

    @property
    def summary(self) -> str:
        return " and ".join(dict.fromkeys(scheme.name for scheme in self.schemes))

    def scheme_of(self, module: str) -> Scheme | None:
        """By the description alone. Where there are weights to look at, their tensors decide."""
        for rule in self.rules:
            if re.fullmatch(rule.modules, module) or re.fullmatch(rule.modules, TEXT_PREFIX + module):
                return rule.scheme
        return None
