"""Integer rounding, for Python integers, numpy arrays and tensors alike."""

from typing import Any, TypeVar

Integral = TypeVar("Integral", bound=Any)


def ceil_div(count: Integral, size: Any) -> Integral:
    return -(-count // size)


def round_up(count: Integral, multiple: Any) -> Integral:
    return ceil_div(count, multiple) * multiple


def power_of_two(count: int, least: int = 1) -> int:
    """Rounds up. For Python integers alone."""
    return max(1 << (count - 1).bit_length(), least) if count else least
