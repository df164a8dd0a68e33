"""Logging for the processes that Moesaic starts. A program that imports `LLM` keeps its own set-up."""

import logging


def set_up_logging(level: str = "info", process: str = "") -> None:
    handler = logging.StreamHandler()
    source = f" {process}" if process else ""
    handler.setFormatter(logging.Formatter(f"[%(asctime)s{source}] %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("moesaic")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level.upper())
