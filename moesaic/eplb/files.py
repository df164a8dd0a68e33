"""Reading and writing the `.json` and `.pt` files that hold loads and placements."""

import io
import json
import os
import uuid
from pathlib import Path
from typing import Any

import numpy as np

from moesaic.config.errors import ConfigError

_TORCH_MAGIC = (b"PK", b"\x80")  # a zip archive, or the pickle stream of old releases


def read_fields(path: str | Path) -> dict[str, Any]:
    """The file's top-level mapping. Its content decides the format, not its name."""
    try:
        content = Path(os.path.expanduser(path)).read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    return parse_fields(content, path)


def parse_fields(content: bytes, path: str | Path) -> dict[str, Any]:
    try:
        fields = _load_tensors(content) if content.startswith(_TORCH_MAGIC) else json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is neither valid JSON nor a complete .pt file of plain tensors: {error}.") from None
    if not isinstance(fields, dict):
        raise ConfigError(f"{path} should hold a mapping from names to tables, not a {type(fields).__name__}.")
    return fields


def _load_tensors(content: bytes) -> Any:
    import torch

    try:
        fields = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except Exception:  # a damaged file can raise anything, and torch's message advises loading it unsafely
        raise ValueError("it is damaged, or holds objects that would run code when loaded") from None
    if not isinstance(fields, dict):
        return fields
    return {
        name: value.detach().to_dense().double().numpy() if isinstance(value, torch.Tensor) else value
        for name, value in fields.items()
    }


def tensor_bytes(fields: dict[str, Any]) -> bytes:
    """A `.pt` file of `fields`, with its arrays as tensors."""
    import torch

    file = io.BytesIO()
    torch.save({name: torch.tensor(v) if isinstance(v, np.ndarray) else v for name, v in fields.items()}, file)
    return file.getvalue()


def as_counts(value: Any, what: str, axes: tuple[str, ...]) -> np.ndarray:
    """`value` as finite floats of at least zero, along `axes` or, where there are three, along the last two."""
    try:
        array = np.asarray(value)
    except ValueError:
        raise ConfigError(f"{what} has rows of different lengths.") from None
    if not 2 <= array.ndim <= len(axes) or not array.size:
        wanted = " or ".join(f"[{', '.join(f'{axis}s' for axis in axes[-n:])}]" for n in range(2, len(axes) + 1))
        raise ConfigError(f"{what} has shape {list(array.shape)}, but should be {wanted}.")
    if array.dtype.kind not in "iuf":
        array = np.asarray(value, dtype=object)
        wrong = np.vectorize(lambda item: type(item) not in (int, float) or not 0 <= item < 2**63)(array)
    else:
        wrong = ~((array >= 0) & (array < 2**63))
    for index in np.argwhere(wrong)[:1]:
        where = ", ".join(f"{axis} {n}" for axis, n in zip(axes[-array.ndim :], index, strict=True))
        raise ConfigError(f"{what} has {array.item(*index)!r} at {where}. It must be a finite number, zero or more.")
    return array.astype(np.float64)


def write_atomically(path: str | Path, content: bytes) -> None:
    """A reader sees the old file or the new one, never a part."""
    path = Path(path)
    draft = path.parent / f".{uuid.uuid4().hex}.tmp"
    try:
        with draft.open("wb") as file:
            try:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
