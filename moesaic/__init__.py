"""An inference engine for DeepSeek-style mixture-of-experts models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moesaic.llm import LLM, Completion
    from moesaic.protocol.sampling import SamplingParams

__version__ = "0.1.0"
__all__ = ["LLM", "Completion", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Every process of a job imports this package, so the exports load on first use.
    if name not in __all__:
        raise AttributeError(f"module 'moesaic' has no attribute {name!r}")
    module = "moesaic.protocol.sampling" if name == "SamplingParams" else "moesaic.llm"
    return getattr(importlib.import_module(module), name)
