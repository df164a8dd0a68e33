"""The files of a checkpoint's folder."""

import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from moesaic.config.errors import ConfigError

INDEX = "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}. Name a folder that holds a checkpoint.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} should hold a JSON object. Download it again.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def abridged(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first} and {len(others)} more" if others else first


def shard_paths(folder: Path) -> list[Path]:
    """The files that hold the weights. Any other .safetensors file in the folder is never read."""
    if not (folder / INDEX).exists():
        paths = sorted(folder.glob("[!.]*.safetensors"))  # macOS leaves a "._" file beside each file that it copies
        if not paths:
            raise ConfigError(
                f"{folder} has no .safetensors files, and no other format is read. "
                "Use a safetensors checkpoint, or --load-format dummy for random weights."
            )
        return paths
    weight_map = read_json(folder / INDEX).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(name, str) for name in weight_map.values()):
        raise ConfigError(f"{folder / INDEX} has no weight_map from tensors to files. Download it again.")
    paths = [folder / name for name in sorted(set(weight_map.values()))]
    if missing := [path.name for path in paths if not path.exists()]:
        raise ConfigError(f"{folder} lacks {abridged(missing)}, which {INDEX} names. Finish the download.")
    return paths


def sample_digest(paths: Iterable[Path]) -> str:
    """Tells checkpoints apart by each file's name and size and a few samples of it."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as shard:
            for eighth in range(8):
                digest.update(os.pread(shard.fileno(), 4096, size * eighth // 8))
    return digest.hexdigest()


def times_digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(str([path.stat().st_mtime_ns for path in paths]).encode()).hexdigest()
