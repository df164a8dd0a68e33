"""The words in which DeepSeek-V3.2 was trained to be offered tools. Its checkpoint has them only inside a program."""

import ast
from pathlib import Path

ENCODER = "encoding/encoding_dsv32.py"
_NAME = "TOOLS_SYSTEM_TEMPLATE"
_MARKUP = {"dsml_token": "\uff5cDSML\uff5c", "thinking_start_token": "<think>", "thinking_end_token": "</think>"}


def read_tool_preamble(model_dir: str) -> tuple[str, str]:
    """The text before the tools' schemas, and that after. The program is parsed, never run. Raises ValueError."""
    path = Path(model_dir, ENCODER)
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError) as error:
        raise ValueError(f"{ENCODER} cannot be read ({getattr(error, 'strerror', None) or error})") from None
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))) | ast.AnnAssign(
                ast.Name(name), _, ast.Constant(str(text))
            ) if name == _NAME and "{tool_schemas}" in text:
                for field, markup in _MARKUP.items():
                    text = text.replace(f"{{{field}}}", markup)
                before, _, after = text.partition("{tool_schemas}")
                return before, after
    raise ValueError(f"{ENCODER} has no {_NAME} with a place for the tools")
