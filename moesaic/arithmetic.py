"""Integer rounding, for Python integers, numpy arrays and tensors alike."""

from typing import Any, TypeVar

Integral = TypeVar("Integral", bound=Any)


def ceil_div(count: Integral, size: Any) -> Integral:
    return -(-count // size)


def round_up(count: Integral, multiple: Any) -> Integral:
    return ceil_div(count, multiple) * multiple
