"""The residual stream: the one home of its adds, its RMSNorms and the tensor-parallel collectives around them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

from torch import Tensor

from moesaic.kernels.operands import Activations, Norm, PartialSum, Quant, Weight
from moesaic.kernels.reference import Kernels
from moesaic.parallel.groups import Group


@dataclass
class Residual:
    """One micro-batch's. An update is added by the norm that next reads the stream, in one kernel.

    Attention sees all of its group's tokens and a share of the heads. Between attentions each rank keeps a share of the
    tokens (sequence parallelism), so the MLP gets distinct tokens on every rank of the job.
    """

    kernels: Kernels
    group: Group
    stream: Tensor  # [this rank's tokens, hidden size]
    update_scale: float
    observe: Callable[[Tensor], None] | None = None  # is shown the stream each time that a norm reads it
    _update: PartialSum | None = None

    def attention_input(self, norm: Norm, quant: Quant | None) -> Activations:
        """All of the group's tokens."""
        if self.group.size == 1:
            return self._normed(norm, quant, wants_plain=False)[1]
        plain, _ = self._normed(norm, None)
        return Activations(self.group.all_gather(plain).wait())

    def add_projection(self, x: Activations, weight: Weight, bias: Tensor | None) -> None:
        """Attention's output. Where it is a whole and plain update, a large GEMM adds it, which saves a round trip."""
        plain = self.group.size == 1 and self.update_scale == 1 and self.stream.ndim == 2 and bias is None
        if plain and self.kernels.pays_to_add(len(x.data), weight):
            self.kernels.add_linear(x, weight, self.stream)
        else:
            plus = None if bias is None else bias.expand(len(x.data), -1)
            self.add_attention(PartialSum(self.kernels.linear_split_k(x, weight), plus=plus))

    def add_attention(self, update: PartialSum) -> None:
        """`update` is this rank's term for all of the group's tokens."""
        group = self.group
        if group.size > 1:
            term = self.kernels.reduce(update)
            if self.kernels.invariant:  # a reduce-scatter adds in an order that depends on where the token stands
                shares = [len(term) // group.size] * group.size
                update = PartialSum(group.all_to_all(term, shares, shares).wait().unflatten(0, (group.size, -1)))
            else:
                update = PartialSum(group.reduce_scatter(term).wait()[None])
        self._update = update

    def mlp_input(self, norm: Norm, quant: Quant | None) -> tuple[Tensor, Activations]:
        """This rank's tokens, plain and in the form that `quant` names."""
        return self._normed(norm, quant)

    def add_mlp(self, update: PartialSum) -> None:
        self._update = update

    def output(self, norm: Norm) -> Tensor:
        """The final hidden states of all of the group's tokens."""
        hidden = self._final(norm)
        return self.group.all_gather(hidden).wait() if len(hidden) else hidden

    def _final(self, norm: Norm) -> Tensor:
        return self._normed(norm, None)[0]

    def _normed(self, norm: Norm, quant: Quant | None, wants_plain: bool = True) -> tuple[Tensor, Activations]:
        update, self._update = self._update, None
        normed = self._add_rms_norm(update, norm, quant, wants_plain)
        if self.observe is not None:
            self.observe(self.stream)
        return normed

    def _add_rms_norm(
        self, update: PartialSum | None, norm: Norm, quant: Quant | None, wants_plain: bool
    ) -> tuple[Tensor, Activations]:
        return self.kernels.fused_add_rms_norm(self.stream, update, self.update_scale, norm, quant, wants_plain)


class ReplicatedResidual(Residual):
    """For plain TP. Every rank has all tokens and one term of each update, so a layer takes two all-reduces."""

    def attention_input(self, norm: Norm, quant: Quant | None) -> Activations:
        return self._normed(norm, quant, wants_plain=False)[1]

    def add_attention(self, update: PartialSum) -> None:
        self._update = update

    def output(self, norm: Norm) -> Tensor:
        return self._final(norm)

    def _add_rms_norm(
        self, update: PartialSum | None, norm: Norm, quant: Quant | None, wants_plain: bool
    ) -> tuple[Tensor, Activations]:
        if update is not None:
            update = PartialSum(self.group.all_reduce(self.kernels.reduce(update), "residual").wait()[None])
        return super()._add_rms_norm(update, norm, quant, wants_plain)


class FusedAllReduce(Protocol):
    shots: int

    def __call__(
        self, residual: Tensor, update: PartialSum, update_scale: float, norm: Norm, quant: Quant | None
    ) -> tuple[Tensor, Activations]:
        """As `Kernels.fused_add_rms_norm`, of the sum of all ranks' updates."""


FusedAllReduces: TypeAlias = Mapping[int, FusedAllReduce]  # by tokens, rounded up to a power of two


@dataclass
class SymmetricResidual(ReplicatedResidual):
    """For plain TP in one node: at the sizes that have one, the all-reduce is part of the norm's kernel."""

    all_reduces: FusedAllReduces = field(default_factory=dict)

    def _add_rms_norm(
        self, update: PartialSum | None, norm: Norm, quant: Quant | None, wants_plain: bool
    ) -> tuple[Tensor, Activations]:
        fused = self.all_reduces.get(1 << (len(self.stream) - 1).bit_length())
        if update is None or fused is None:
            return super()._add_rms_norm(update, norm, quant, wants_plain)
        with self.group.fused_all_reduce("residual", self.stream.nbytes, fused.shots):
            return fused(self.stream, update, self.update_scale, norm, quant)
