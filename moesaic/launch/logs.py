"""Logging for the processes that Moesaic starts. A program that imports `LLM` keeps its own set-up."""

import io
import logging
import sys
from typing import Any


class _LossyFile(io.FileIO):
    """Drops what it cannot write. A closed pipe or a full disk must not stop a job, or its recovery."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)  # None from a full pipe that does not block
        except OSError:
            return len(data)


def set_up_logging(level: str = "info", process: str = "") -> None:
    if (original := sys.__stderr__) is not None and sys.stderr is original:
        file = io.BufferedWriter(_LossyFile(original.fileno(), "w", closefd=False))
        sys.stderr = io.TextIOWrapper(file, original.encoding, "backslashreplace", line_buffering=True)
    handler = logging.StreamHandler()
    source = f" {process}" if process else ""
    handler.setFormatter(logging.Formatter(f"[%(asctime)s{source}] %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("moesaic")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level.upper())
