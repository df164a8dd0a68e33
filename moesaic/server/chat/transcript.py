"""Builds chat messages from the flat items and blocks of the Responses and Messages protocols."""

import base64
import contextlib
from typing import Any

NO_IMAGE = "[An image or a file was left out here: this model reads text only.]"
_SEAL = "moesaic:"


def seal(reasoning: str) -> str:
    """Reasoning as the opaque string that clients hand back. It is encoded, not encrypted."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unseal(sealed: str | None) -> str:
    """Empty for what another provider sealed, earlier in the same conversation."""
    if sealed and sealed.startswith(_SEAL):
        with contextlib.suppress(ValueError):
            return base64.b64decode(sealed.removeprefix(_SEAL)).decode()
    return ""


class Transcript:
    """What the assistant wrote between two other messages is one message, and so are adjacent system messages."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []

    def messages(self) -> list[dict[str, Any]]:
        texts = ("content", "reasoning_content")
        return [one | {key: "\n\n".join(one[key]) for key in texts if key in one} for one in self._messages]

    def add_text(self, role: str, text: str) -> None:
        if role == "user":
            self._messages.append({"role": role, "content": [text]})
        elif text:
            self._open("system" if role == "developer" else role)["content"].append(text)

    def add_reasoning(self, text: str) -> None:
        if text:
            self._open("assistant").setdefault("reasoning_content", []).append(text)

    def add_call(self, call_id: str, name: str, arguments: Any) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._open("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, call_id: str, text: str) -> None:
        """Templates want it right after the call, though an agent may have put a note of its own between."""
        at = len(self._messages)
        while at > max(len(self._messages) - 8, 0) and self._messages[at - 1]["role"] in ("user", "system"):
            at -= 1
        before = self._messages[at - 1] if at else {}
        if not ("tool_calls" in before or "tool_call_id" in before):
            at = len(self._messages)
        self._messages.insert(at, {"role": "tool", "tool_call_id": call_id, "content": [text]})

    def _open(self, role: str) -> dict[str, Any]:
        if not self._messages or self._messages[-1]["role"] != role:
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]
