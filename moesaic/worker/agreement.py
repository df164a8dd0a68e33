"""All ranks coming to one view of a command. Each call is a collective, and waits for the device."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from safetensors import SafetensorError

from moesaic.config.errors import ConfigError
from moesaic.parallel.groups import Group
from moesaic.worker.commands import CommandError

SHARED_BYTES = 2048  # of a text that a rank tells the others


class Agreement(NamedTuple):
    world: Group
    device: torch.device

    def share(self, text: bytes) -> list[bytes]:
        padded = torch.frombuffer(bytearray(text[:SHARED_BYTES].ljust(SHARED_BYTES, b"\0")), dtype=torch.uint8)
        texts = self.world.all_gather(padded[None].to(self.device), "agreement").wait().cpu().numpy()
        return [row.tobytes().rstrip(b"\0") for row in texts]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Raises CommandError on all ranks if the body fails on any."""
        failure = ""
        try:
            yield
        except ConfigError as error:
            failure = str(error)
        except (OSError, SafetensorError, ValueError) as error:
            failure = f"The weights' files cannot be read or written: {error}."
        for rank, text in enumerate(self.share(failure.encode(errors="replace"))):
            if text:
                raise CommandError(f"Rank {rank}: " * (rank > 0) + text.decode(errors="replace"))
