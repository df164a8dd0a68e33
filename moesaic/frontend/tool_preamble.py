"""The words in which DeepSeek-V3.2 and V4 were trained to be offered tools, and to be asked for more reasoning.

Their checkpoints have them only inside a program, which is parsed and never run. Each function raises ValueError.
"""

import ast
import contextlib
from pathlib import Path
from types import MappingProxyType
from typing import Any

ENCODERS = MappingProxyType({"deepseek_v32": "encoding/encoding_dsv32.py", "deepseek_v4": "encoding/encoding_dsv4.py"})
_MARKUP = {"dsml_token": "\uff5cDSML\uff5c", "thinking_start_token": "<think>", "thinking_end_token": "</think>"}


def _constants(model_dir: str, model_type: str) -> dict[str, Any]:
    encoder = ENCODERS[model_type]
    try:
        statements = ast.parse(Path(model_dir, encoder).read_bytes()).body
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{encoder} cannot be read ({getattr(error, 'strerror', None) or error})") from None
    found = {}
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError):  # it is not a constant
                    found[name] = ast.literal_eval(value)
    return found


def read_tool_preamble(model_dir: str, model_type: str) -> tuple[str, str]:
    """The text before the tools' schemas, and that after."""
    name = "TOOLS_TEMPLATE" if model_type == "deepseek_v4" else "TOOLS_SYSTEM_TEMPLATE"
    text = _constants(model_dir, model_type).get(name)
    if not isinstance(text, str) or "{tool_schemas}" not in text:
        raise ValueError(f"{ENCODERS[model_type]} has no {name} with a place for the tools")
    for field, markup in _MARKUP.items():
        text = text.replace(f"{{{field}}}", markup)
    before, _, after = text.partition("{tool_schemas}")
    return before, after


def read_effort_preambles(model_dir: str) -> dict[str, str]:
    """DeepSeek-V4's, by effort. The previews have one for "max" alone, which later releases use for "high"."""
    constants = _constants(model_dir, "deepseek_v4")
    texts = constants.get("REASONING_EFFORT_PROMPTS") or {"max": constants.get("REASONING_EFFORT_MAX")}
    if not isinstance(texts, dict) or not all(isinstance(text, str) for text in texts.values()):
        raise ValueError(f"{ENCODERS['deepseek_v4']} has no REASONING_EFFORT_PROMPTS or REASONING_EFFORT_MAX")
    return texts
